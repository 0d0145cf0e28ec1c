package data

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/ir/program"
)

const (
	convert = "save the samples as safetensors or as plain text"
	unpack  = "unpack it first"
	recode  = "save it as UTF-8"
)

// foreign lists the files that people mistake for data that dscc reads.
var foreign = []struct{ magic, what, fix string }{
	{"\x93NUMPY", "a NumPy array", convert},
	{"PK\x03\x04", "a zip archive, such as .npz or torch.save writes", convert},
	{"PAR1\x15", "a Parquet file", convert},
	{"ARROW1\x00", "an Arrow file", convert},
	{"\x89HDF", "an HDF5 file", convert},
	{"%PDF-", "a PDF", convert},
	{"\x1f\x8b", "compressed by gzip", unpack},
	{"\x28\xb5\x2f\xfd", "compressed by zstd", unpack},
	{"\xfd7zXZ", "compressed by xz", unpack},
	{"\xff\xfe", "UTF-16 text", recode},
	{"\xfe\xff", "UTF-16 text", recode},
	{"version https://git-lfs", "a Git LFS pointer, not the data", "run git lfs pull"},
}

// checkIsText refuses what would train without complaint, and teach a model nothing.
func checkIsText(content []byte) error {
	if len(content) == 0 {
		return errors.New("the file is empty; it needs text, or tensors as safetensors")
	}
	for _, format := range foreign {
		if bytes.HasPrefix(content, []byte(format.magic)) {
			return fmt.Errorf("this is %s; %s", format.what, format.fix)
		}
	}
	head, controls := content[:min(len(content), 8<<10)], 0
	for _, b := range head {
		if b < ' ' && !strings.ContainsRune("\t\n\v\f\r\x1b", rune(b)) {
			controls++
		}
	}
	// A tenth of random bytes are control characters.
	if controls > 1+len(head)/32 || bytes.IndexByte(head, 0) >= 0 {
		return errors.New("this is neither text nor an intact safetensors file; " + convert)
	}
	return nil
}

// bindText cuts the bytes into samples that do not overlap, and drops the few left over.
func (s *Source) bindText(inputs []program.Tensor) (*Set, error) {
	tokens, err := tokenInput(inputs)
	if err != nil {
		return nil, err
	}
	text, length := s.file.Bytes, tokens.Shape[1]
	if len(text) < length {
		return nil, fmt.Errorf("the text has %d bytes, and one sample takes %d; use more text, or a shorter sequence", len(text), length)
	}
	set := &Set{path: s.path, samples: len(text) / length}
	text = text[:set.samples*length]
	for _, in := range inputs {
		if err := checkBytes(text, length, in); err != nil {
			return nil, err
		}
		set.columns = append(set.columns, column{dtype: in.DType, width: length, text: text})
	}
	return set, nil
}

// tokenInput returns the one input that all others take their data from.
func tokenInput(inputs []program.Tensor) (program.Tensor, error) {
	tokens := inputs[max(0, slices.IndexFunc(inputs, func(in program.Tensor) bool { return in.Default == "" }))]
	fits, needs := tokens.Rank() == 2 && tokens.Shape[1] > 0, []string{}
	for _, in := range inputs {
		fits = fits && in.DType.IsInt() && in.Shape.Equal(tokens.Shape) && (in.Name == tokens.Name || in.Default == tokens.Name)
		needs = append(needs, fmt.Sprintf("%q as %s", in.Name, wanted(in)))
	}
	if !fits {
		return tokens, fmt.Errorf("text can feed only a language model with one input of token ids, and this one needs %s; "+
			"save those tensors as safetensors, or use --loss causal_lm if the labels are the next tokens", strings.Join(needs, " and "))
	}
	return tokens, nil
}

func checkBytes(text []byte, length int, in program.Tensor) error {
	if in.Limit <= 0 || in.Limit > 0xff {
		return nil
	}
	i := slices.IndexFunc(text, func(b byte) bool { return int(b) >= in.Limit })
	if i < 0 {
		return nil
	}
	return fmt.Errorf("line %d has byte %d (sample %d, position %d), but input %q takes 0 to %d; "+
		"text is read as bytes, so use a model with a vocabulary of at least 256",
		1+bytes.Count(text[:i], []byte{'\n'}), text[i], i/length, i%length, in.Name, in.Limit-1)
}
