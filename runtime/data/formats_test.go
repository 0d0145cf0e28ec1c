package data

import (
	"archive/zip"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

func pack(values any) string {
	packed, _ := binary.Append(nil, le, values)
	return string(packed)
}

func npy(dtype, order, shape, data string) string {
	header := fmt.Sprintf("{'descr': '%s', 'fortran_order': %s, 'shape': %s, }\n", dtype, order, shape)
	return npyMagic + "\x01\x00" + pack(uint16(len(header))) + header + data
}

func npz(method uint16, namesAndFiles ...string) string {
	var out bytes.Buffer
	archive := zip.NewWriter(&out)
	for member := range slices.Chunk(namesAndFiles, 2) {
		w, _ := archive.CreateHeader(&zip.FileHeader{Name: member[0], Method: method})
		_, _ = w.Write([]byte(member[1]))
	}
	_ = archive.Close()
	return out.String()
}

func llmc(magic, tokens int32, data string) string {
	return pack([256]int32{magic, 1, tokens}) + data
}

func classifier() []program.Tensor {
	labels := input("labels", ir.I64, 2)
	labels.Labels, labels.Limit = true, 2
	return []program.Tensor{input("x", ir.F32, 2, 2), labels}
}

func fill(t *testing.T, l *Loader, inputs []program.Tensor, dst [][]byte) (samples int) {
	samples, err := l.Fill(inputs, dst)
	if err != nil {
		t.Fatal(err)
	}
	return samples
}

// firstBatch returns the first two samples of each input.
func firstBatch(t *testing.T, set *Set, inputs []program.Tensor) (values [][]float64) {
	t.Helper()
	loader, err := set.Loader(program.Settings{Ranks: 1, MicroBatch: 2, Accumulation: 1, Padding: true}, 0, Order{})
	if err != nil {
		t.Fatal(err)
	}
	var dst [][]byte
	for _, in := range inputs {
		dst = append(dst, make([]byte, in.Bytes()))
	}
	fill(t, loader, inputs, dst)
	for i, in := range inputs {
		values = append(values, (&ir.Tensor{Type: in.Type, Data: dst[i]}).Floats())
	}
	return values
}

type file struct {
	name, content string
	options       Options
	inputs        []program.Tensor
	want          [][]float64 // two samples
	refusal       string
	notice        string // if not empty, the only one
}

func (f file) check(t *testing.T) {
	t.Helper()
	var notices []string
	f.options.Warn = func(message string) { notices = append(notices, message) }
	switch set, err := bindFile(t, f.name, f.content, f.options, f.inputs...); {
	case f.refusal != "":
		if !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), f.refusal) {
			t.Errorf("%s %.60q: got %v\nwant bad input with %s", f.name, f.content, err, f.refusal)
		}
	case err != nil:
		t.Errorf("%s %.60q: %v", f.name, f.content, err)
	case f.notice != "" && (len(notices) != 1 || !strings.Contains(notices[0], f.notice)):
		t.Errorf("%s %.60q: the notices are %q; want %s", f.name, f.content, notices, f.notice)
	default:
		if got := firstBatch(t, set, f.inputs); set.Len() != 2 || !cmp.Equal(got, f.want) {
			t.Errorf("%s %.60q: %d samples that begin %v; want %v", f.name, f.content, set.Len(), got, f.want)
		}
	}
}

func binaryFiles() []file {
	lm, one := languageModel(200000, 2), classifier()[:1]
	masked := append(languageModel(100, 2), input("attention_mask", ir.I64, 2, 2), input("position_ids", ir.I64, 2, 2))
	twice := func(tokens ...float64) [][]float64 { return [][]float64{tokens, tokens} }
	x, y := npy("|u1", "False", "(2, 2)", "\x01\x02\x03\xff"), npy("<f8", "False", "(2,)", pack([]float64{1, 0}))
	xy, stored := [][]float64{{1, 2, 3, 255}, {1, 0}}, npz(zip.Store, "x.npy", x, "labels.npy", y)
	return []file{
		{name: "a.npy", content: npy("<f4", "False", "(2, 2)", pack([]float32{1, 2, 3, 4})), inputs: one, want: [][]float64{{1, 2, 3, 4}}},
		{name: "a.npy", content: npy("<f4", "True", "(2, 2)", pack([]float32{1, 2, 3, 4})), inputs: one, want: [][]float64{{1, 3, 2, 4}}},
		{name: "a.npy", content: npy(">i2", "False", "(2L, 2L)", "\x00\x01\xff\xfe\x01\x00\x00\x00"), inputs: one, want: [][]float64{{1, -2, 256, 0}}},
		{name: "a.npy", content: npy("<u2", "False", "(5,)", pack([]uint16{5, 6, 7, 65535, 9})), inputs: lm, want: twice(5, 6, 7, 65535)},
		{name: "a.npz", content: stored, inputs: classifier(), want: xy, notice: `tensor "x" is bytes`},
		{name: "a.npz", content: stored, options: Options{Format: CSV}, inputs: classifier(), want: xy},
		{name: "a.npy", content: npy("|u1", "False", "(4,)", "\x05\x06\x07\x08"), inputs: lm, want: twice(5, 6, 7, 8)},
		{name: "a.npz", content: npz(zip.Deflate, "arr_0.npy", x, "y.npy", y, "names.npy", npy("|O", "False", "(2,)", "pickle")),
			options: Options{Names: map[string]string{"x": "arr_0"}, Labels: []string{"y"}}, inputs: classifier(), want: xy},
		{name: "a.bin", content: pack([]uint16{50256, 11, 0xfeff, 262}), inputs: lm, want: twice(50256, 11, 0xfeff, 262)},
		{name: "a.bin", content: pack([]uint16{0, 3, 2, 1}), inputs: masked, want: [][]float64{{0, 3, 2, 1}, {0, 3, 2, 1}, {1, 1, 1, 1}, {0, 1, 0, 1}}},
		{name: "a.bin", content: pack([]uint32{128000, 11, 7, 3}), inputs: lm, want: twice(128000, 11, 7, 3)},
		{name: "a.bin", content: pack([]uint32{4, 11, 123, 3}), inputs: lm, want: twice(4, 11, 123, 3)},
		{name: "a.bin", content: pack([]int64{100257, 11, 7, 3}), inputs: lm, want: twice(100257, 11, 7, 3)},
		{name: "a.bin", content: pack([]uint16{4, 0, 7, 0}), options: Options{Format: Uint16}, inputs: lm, want: twice(4, 0, 7, 0)},
		{name: "a.bin", content: llmc(20240520, 4, pack([]uint16{4, 0, 7, 0})), inputs: lm, want: twice(4, 0, 7, 0)},
		{name: "a", content: llmc(20240801, 4, pack([]uint32{128000, 0, 7, 0})), inputs: lm, want: twice(128000, 0, 7, 0)},

		{name: "a.bin", content: llmc(20240520, 5, pack([]uint16{4, 0, 7, 0})), inputs: lm, refusal: "promises 5 uint16 tokens"},
		{name: "a.bin", content: "\x01\x00\x02", inputs: lm, refusal: "no whole number of uint16"},
		{name: "a.bin", content: pack([]uint16{1, 2, 3, 100}), inputs: masked, refusal: "the u16 tokens, sample 1, position 1 is 100"},
		{name: "a.npy", content: x[:len(x)-1], inputs: one, refusal: "it holds 3 bytes, and u8[2,2] is 4"},
		{name: "a.npy", content: x, inputs: classifier(), refusal: "this is one array"},
		{name: "a.npy", content: npy("<U3", "False", "(1,)", "abc"), inputs: one, refusal: "astype"},
		{name: "a.npy", content: npy("<f4", "False", "(1099511627776, 2)", ""), inputs: one, refusal: "over the limit"},
		{name: "a.npy", content: npy("<u8", "False", "(2, 2)", pack([]uint64{1, 2, 3, 1 << 63})), inputs: []program.Tensor{input("n", ir.I64, 2, 2)}, refusal: "is 9.2"},
		{name: "a.npz", content: strings.Replace(stored, "\x03\xff", "\x03\xfe", 1), inputs: classifier(), refusal: "checksum"},
		{name: "a.npy", content: x, inputs: masked, refusal: "this is one array"}, // its rows may be padded
		{name: "a.npz", content: stored, options: Options{Names: map[string]string{"label": "x"}}, inputs: classifier(), refusal: `Options.Names names "label"`},
		{name: "a.xlsx", content: npz(zip.Deflate, "xl/workbook.xml", ""), inputs: one, refusal: "save the sheet as CSV"},
	}
}

func TestFormats(t *testing.T) {
	for _, f := range slices.Concat(binaryFiles(), texts(), tables(), orders()) {
		f.check(t)
	}
}

func TestSeveralFiles(t *testing.T) {
	dir := t.TempDir()
	for name, content := range map[string]string{
		"t_2.bin": llmc(20240520, 2, pack([]uint16{4, 5})), "t_1.bin": llmc(20240520, 3, pack([]uint16{1, 2, 3})),
		"x.npy": npy("<f2", "False", "(2, 2)", pack([]uint16{0x3c00, 0, 0, 0xc000})), "labels.npy": npy("|b1", "False", "(2,)", "\x01\x00"),
	} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o666); err != nil {
			t.Fatal(err)
		}
	}
	members := [][]string{{"t_1.bin", "t_2.bin"}, {"labels.npy", "x.npy"}}
	for i, f := range []file{
		{name: filepath.Join(dir, "t_*.bin"), inputs: languageModel(9, 2), want: [][]float64{{1, 2, 3, 4}, {1, 2, 3, 4}}},
		{name: dir, inputs: classifier(), want: [][]float64{{1, 0, 0, -2}, {1, 0}}},
	} {
		source, err := Open(f.name)
		if err != nil {
			t.Fatal(err)
		}
		defer source.Close()
		set, err := source.Bind(f.inputs)
		if err != nil {
			t.Fatal(err)
		}
		if got := firstBatch(t, set, f.inputs); !cmp.Equal(got, f.want) {
			t.Errorf("%s gives %v; want %v", f.name, got, f.want)
		}
		if want := []string{filepath.Join(dir, members[i][0]), filepath.Join(dir, members[i][1])}; !slices.Equal(source.Files(), want) {
			t.Errorf("%s reads %q; want %q", f.name, source.Files(), want)
		}
	}
}

// FuzzOpen holds every reader to this: a file is refused as bad input, or all that it feeds is legal.
func FuzzOpen(f *testing.F) {
	for _, seed := range slices.Concat(binaryFiles(), texts(), tables(), orders()) {
		f.Add(filepath.Ext(seed.name), []byte(seed.content))
	}
	f.Fuzz(func(t *testing.T, extension string, content []byte) {
		s := &Source{path: "a" + extension}
		defer s.Close()
		var err error
		if s.content, err = s.parse(s.path, content); err != nil {
			return
		}
		s.Shapes()
		s.Layout()
		for _, inputs := range [][]program.Tensor{languageModel(256, 2), classifier(), classifier()[:1]} {
			set, err := s.Bind(inputs)
			if err != nil {
				if !errors.Is(err, badinput.Err) {
					t.Fatal(err)
				}
				continue
			}
			for i, values := range firstBatch(t, set, inputs) {
				in := inputs[i]
				if slices.ContainsFunc(values, func(x float64) bool { return x != x || !in.DType.IsFloat() && !rangeOf(in).has(int64(x)) }) {
					t.Fatalf("input %q gets %v", in.Name, values)
				}
			}
		}
	})
}
