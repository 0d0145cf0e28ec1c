package data

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/safetensors"
)

// Format is a kind of file that does not say what it is.
type Format string

// The formats.
const (
	Text   Format = "text" // each byte is a token, unless there is a tokenizer
	CSV    Format = "csv"
	Uint16 Format = "uint16" // tokens, with no header
	Uint32 Format = "uint32"
)

func (s *Source) open() (content, error) {
	switch info, err := os.Stat(s.path); {
	case err == nil && info.IsDir():
		return s.openFolder()
	case err != nil && strings.Contains(s.path, "*"):
		return s.openShards()
	}
	file, err := s.mapFile(s.path)
	if err != nil {
		return nil, err
	}
	return s.parse(s.path, file)
}

// parse believes a file that says what it is before the options, which may be meant for another file of the run.
func (s *Source) parse(path string, file []byte) (content, error) {
	format, extension := s.options.Format, strings.ToLower(filepath.Ext(path))
	raw := format == Uint16 || format == Uint32 // tokens may begin with any short magic number
	switch isZip := bytes.HasPrefix(file, []byte(zipMagic)); {
	case len(file) == 0:
		return nil, errors.New("the file is empty")
	case format != "" && !slices.Contains([]Format{Text, CSV, Uint16, Uint32}, format):
		return nil, fmt.Errorf("there is no format %q; use %s, %s, %s or %s", format, Text, CSV, Uint16, Uint32)
	case hasTokenHeader(file):
		return readTokenHeader(file)
	case bytes.HasPrefix(file, []byte(npyMagic)) || extension == ".npy" && !isZip:
		return s.readNPY(file)
	case isZip && (!raw || extension == ".npz"):
		return s.readNPZ(file)
	case extension == ".safetensors" || safetensors.Sniff(file) && (extension != ".bin" && !raw || bytes.HasPrefix(file[8:], []byte(`{"`))):
		return s.readSafetensors(path, file)
	case format == Uint16:
		return newStream(file, 2)
	case format == Uint32:
		return newStream(file, 4)
	}
	tokenizes := s.options.Text.Model != ""
	for _, other := range foreign {
		if bytes.HasPrefix(file, []byte(other.magic)) && (!tokenizes || !isParquet(file)) {
			return nil, fmt.Errorf("this is %s; %s", other.what, other.fix)
		}
	}
	switch {
	case format == "" && extension == ".bin" && !isText(file):
		return newStream(file, tokenWidth(file))
	case tokenizes:
		return s.sniffText(path, file, extension)
	case format == Text:
		return newText(file, false), nil
	case format == CSV || extension == ".csv" || extension == ".tsv":
		return s.readTable(file)
	}
	if err := checkPlainText(file, extension); err != nil {
		return nil, err
	}
	return newText(file, true), nil
}

const (
	convert = "save the samples as safetensors, .npz, CSV or plain text"
	unpack  = "unpack it first"
)

// foreign lists the files that people mistake for data that dscc reads.
var foreign = []struct{ magic, what, fix string }{
	{parquetMagic, "a Parquet file", convert + "; only a Hugging Face model reads text from Parquet"},
	{"ARROW1\x00", "an Arrow file", convert},
	{"\x89HDF", "an HDF5 file", convert},
	{"%PDF-", "a PDF", convert},
	{"\x80\x02\x8a\x0a\x6c\xfc", "a file of torch.save", convert},
	{"\xd0\xcf\x11\xe0", "an Excel workbook", "save the sheet as CSV"},
	{"\x1f\x8b\x08", "compressed by gzip", unpack},
	{"\x28\xb5\x2f\xfd", "compressed by zstd", unpack},
	{"\xfd7zXZ", "compressed by xz", unpack},
	{"version https://git-lfs", "a Git LFS pointer, not the data", "run git lfs pull"},
}
