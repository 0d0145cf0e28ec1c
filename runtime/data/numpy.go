package data

import (
	"archive/zip"
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

const (
	npyMagic = "\x93NUMPY"
	zipMagic = "PK\x03\x04"

	maxNPYHeader = 1 << 16
	maxUnpacked  = 1 << 38 // bytes of one compressed array
)

// A .npy file's header is a Python dict of these three. sbinet/npyio cannot read it for us: it panics on a header
// that is cut short or has its keys in another order, allocates any length that one claims, and refuses version 3.
var (
	npyType  = regexp.MustCompile(`['"]descr['"]: *(?:['"]([<>|=]?)([a-zA-Z])(\d*)[^'"]*['"]|\[)`)
	npyOrder = regexp.MustCompile(`['"]fortran_order['"]: *(True|False)`)
	npyShape = regexp.MustCompile(`['"]shape['"]: *\(([\dL, ]*)\)`)
)

func damagedNPY(format string, args ...any) error {
	return fmt.Errorf("the NumPy file is damaged: "+format+"; copy or save it again", args...)
}

// readNPYHeader returns an array without its data, and how far into a file of some size that starts.
func readNPYHeader(r io.Reader, size int) (a *array, start int, err error) {
	prefix := make([]byte, 12)
	if _, err := io.ReadFull(r, prefix); err != nil || !bytes.HasPrefix(prefix, []byte(npyMagic)) {
		return nil, 0, errors.New("this is not a NumPy array; write one with numpy.save")
	}
	switch version := prefix[6]; version {
	case 1:
		start = 10 + int(le.Uint16(prefix[8:]))
	case 2, 3:
		start = 12 + int(le.Uint32(prefix[8:]))
	default:
		return nil, 0, fmt.Errorf("the NumPy file has format version %d, and dscc reads 1 to 3", version)
	}
	if start < len(prefix) || start > min(size, maxNPYHeader) {
		return nil, 0, damagedNPY("its header claims %d bytes", start)
	}
	header := append(prefix, make([]byte, start-len(prefix))...)
	if _, err := io.ReadFull(r, header[len(prefix):]); err != nil {
		return nil, 0, damagedNPY("%w", err)
	}
	dtype, order, shape := npyType.FindSubmatch(header), npyOrder.FindSubmatch(header), npyShape.FindSubmatch(header)
	if dtype == nil || order == nil || shape == nil {
		return nil, 0, damagedNPY("its header lacks a type, an order or a shape")
	}
	a = &array{columnMajor: string(order[1]) == "True"}
	for _, word := range strings.FieldsFunc(string(shape[1]), func(r rune) bool { return r < '0' || r > '9' }) {
		n, _ := strconv.Atoi(word) // an overflow gives the largest int
		a.shape = append(a.shape, n)
	}
	if err := a.shape.Check(); err != nil {
		return nil, 0, err
	}
	width, _ := strconv.Atoi(string(dtype[3]))
	a.element = element{map[string]kind{"b": boolean, "i": signed, "u": unsigned, "f": float}[string(dtype[2])], width, string(dtype[1]) == ">"}
	if a.kind == "" || !slices.Contains([]int{1, 2, 4, 8}, width) || a.kind == float && width == 1 {
		a.load = func(*array) error {
			return fmt.Errorf("the array has %s, and dscc reads integers, floats and booleans; convert it with astype, padding any ragged rows", dtype[0])
		}
	} else if need := a.shape.Size() * width; size-start != need {
		return nil, 0, damagedNPY("it holds %d bytes, and %v is %d", size-start, a, need)
	}
	return a, start, nil
}

func parseNPY(file []byte) (*array, error) {
	a, start, err := readNPYHeader(bytes.NewReader(file), len(file))
	if err == nil {
		a.parts = [][]byte{file[start:]}
	}
	return a, err
}

func (s *Source) readNPY(file []byte) (content, error) {
	a, err := parseNPY(file)
	if err != nil {
		return nil, err
	}
	return lone{a}, a.ready()
}

// lone is an array with no name.
type lone struct{ *array }

func (l lone) shapes() map[string]ir.Shape { return map[string]ir.Shape{Unnamed: l.shape} }

func (l lone) isStream() bool { return len(l.shape) == 1 && (l.kind == signed || l.kind == unsigned) }

func (l lone) feeds(inputs []program.Tensor) ([]feed, []string, error) {
	feeds, ok := feedOne(inputs, feed{name: "the array", data: l.array})
	switch {
	case l.isStream() && ok && inputs[0].Rank() == 2:
		return stream{array: l.array}.feeds(inputs)
	case !ok || impliesMask(feeds):
		return nil, nil, fmt.Errorf("this is one array, and the model needs %s; save them all with numpy.savez, or as INPUT.npy in a folder", needs(inputs))
	case len(l.shape) > 1 && slices.ContainsFunc(inputs, func(in program.Tensor) bool { return defaultsToTokens(in, inputs) }):
		if pad, found := findPadToken(l.array); found {
			return nil, nil, fmt.Errorf("the array seems to be padded with token %d, which would count as labels; save it with numpy.savez, beside an %q that is 0 on the padding",
				pad, maskInput)
		}
	}
	return feeds, nil, nil
}

// openFolder reads each NAME.npy in a folder as the tensor NAME.
func (s *Source) openFolder() (content, error) {
	entries, err := os.ReadDir(s.path)
	if err != nil {
		return nil, err
	}
	tensors := arrays{}
	for _, entry := range entries {
		if name, ok := strings.CutSuffix(entry.Name(), ".npy"); ok && !strings.HasPrefix(name, ".") {
			file, err := s.mapFile(filepath.Join(s.path, entry.Name()))
			if err != nil {
				return nil, err
			}
			if tensors[name], err = parseNPY(file); err != nil {
				return nil, fmt.Errorf("%s: %w", entry.Name(), err)
			}
		}
	}
	if len(tensors) == 0 {
		return nil, errors.New("this folder has no .npy files; name a file in it, or several with a quoted pattern such as 'train_*.bin' or 'data/*.parquet'")
	}
	return s.name(tensors)
}

// readNPZ reads only the headers. An array is checked and unpacked when an input needs it.
func (s *Source) readNPZ(file []byte) (content, error) {
	archive, err := zip.NewReader(bytes.NewReader(file), int64(len(file)))
	if err != nil {
		return nil, damagedNPY("%w", err)
	}
	tensors := arrays{}
	for _, member := range archive.File {
		name, ok := strings.CutSuffix(member.Name, ".npy")
		switch {
		case member.Name == "xl/workbook.xml" || member.Name == "content.xml":
			return nil, errors.New("this is a spreadsheet's own file; save the sheet as CSV")
		case !ok:
			continue
		case tensors[name] != nil:
			return nil, damagedNPY("it lists %q twice", name)
		}
		if tensors[name], err = s.readMember(file, member); err != nil {
			return nil, fmt.Errorf("tensor %q: %w", name, err)
		}
	}
	if len(tensors) == 0 {
		return nil, errors.New("this is a zip archive with no NumPy arrays, such as torch.save writes; " + convert)
	}
	return s.name(tensors)
}

func (s *Source) readMember(file []byte, member *zip.File) (*array, error) {
	size := member.UncompressedSize64
	if member.Method != zip.Store && size > maxUnpacked {
		return nil, fmt.Errorf("it unpacks to %d bytes, over the limit of %d; save it with numpy.savez, which does not compress", size, maxUnpacked)
	}
	r, err := member.Open()
	if err != nil {
		return nil, damagedNPY("%w", err)
	}
	defer r.Close()
	a, start, err := readNPYHeader(r, int(size))
	if err != nil || a.load != nil {
		return a, err
	}
	a.load = func(a *array) error {
		content, err := s.unpack(file, member)
		if err == nil {
			a.parts = [][]byte{content[start:]}
		}
		return err
	}
	return a, nil
}

// unpack leaves a stored member where it lies. A compressed one goes to a temporary file, so it too may be larger than memory.
func (s *Source) unpack(file []byte, member *zip.File) ([]byte, error) {
	if member.Method == zip.Store {
		at, err := member.DataOffset()
		if err != nil || at > int64(len(file)) || member.UncompressedSize64 > uint64(len(file))-uint64(at) {
			return nil, damagedNPY("it is cut short")
		}
		content := file[at:][:member.UncompressedSize64]
		if crc32.ChecksumIEEE(content) != member.CRC32 {
			return nil, damagedNPY("%w", zip.ErrChecksum)
		}
		return content, nil
	}
	r, err := member.Open()
	if err != nil {
		return nil, damagedNPY("%w", err)
	}
	defer r.Close()
	temp, err := os.CreateTemp("", "dscc-npz-")
	if err != nil {
		return nil, fmt.Errorf("cannot unpack it: %w; set TMPDIR to a folder with room", err)
	}
	defer os.Remove(temp.Name())
	defer temp.Close()
	_, err = io.Copy(temp, r)
	if _, onDisk := errors.AsType[*os.PathError](err); onDisk {
		return nil, fmt.Errorf("cannot unpack it: %w; set TMPDIR to a folder with room", err)
	} else if err != nil {
		return nil, damagedNPY("%w", err)
	}
	mapped, err := mapfile.Open(temp.Name())
	if err != nil {
		return nil, err
	}
	s.scratch = append(s.scratch, mapped)
	return mapped.Bytes, nil
}
