package safetensors

import (
	"bytes"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/ir"
)

func file(header, body string) []byte {
	return append(le.AppendUint64(nil, uint64(len(header))), header+body...)
}

func encode(t testing.TB, tensors map[string]*ir.Tensor) []byte {
	t.Helper()
	var out bytes.Buffer
	if err := Write(&out, tensors); err != nil {
		t.Fatal(err)
	}
	return out.Bytes()
}

var assorted = map[string]*ir.Tensor{
	"weight":     ir.TensorOf(ir.TypeOf(ir.F32, 2, 2), 1, -2, 0.5, 4),
	"scalar":     ir.TensorOf(ir.TypeOf(ir.F64), 3),
	"empty":      ir.NewTensor(ir.TypeOf(ir.I32, 0, 3)),
	"a \"mask\"": ir.TensorOf(ir.TypeOf(ir.Bool, 3), 1, 0, 1),
	"größe":      ir.TensorOf(ir.TypeOf(ir.BF16, 1), 2),
}

func TestRoundTrip(t *testing.T) {
	path := filepath.Join(t.TempDir(), "f")
	if err := os.WriteFile(path, encode(t, assorted), 0o666); err != nil {
		t.Fatal(err)
	}
	f, err := Open(path)
	if err != nil {
		t.Fatal(err)
	}
	if !maps.EqualFunc(f.Tensors, assorted, (*ir.Tensor).Equal) {
		t.Errorf("read back %v", f.Tensors)
	}
	if err := f.Close(); err != nil {
		t.Error(err)
	}
}

func TestWrittenBytes(t *testing.T) {
	got := encode(t, map[string]*ir.Tensor{"a": ir.TensorOf(ir.TypeOf(ir.Bool, 1), 1), "b": ir.TensorOf(ir.TypeOf(ir.I32), 7)})
	want := file(`{"__metadata__":{"format":"pt"},"a":{"dtype":"BOOL","shape":[1],"data_offsets":[4,5]},`+
		`"b":{"dtype":"I32","shape":[],"data_offsets":[0,4]}}      `, "\x07\x00\x00\x00\x01")
	if !bytes.Equal(got, want) {
		t.Errorf("wrote %q\n want %q", got, want)
	}
	if err := Write(new(bytes.Buffer), map[string]*ir.Tensor{metadataKey: assorted["scalar"]}); !errors.Is(err, badinput.Err) {
		t.Errorf("a reserved name gave %v", err)
	}
}

func TestWidening(t *testing.T) {
	for kind, want := range map[string][]float64{
		`"U8","shape":[4]`: {1, 0, 254, 255}, `"I8","shape":[4]`: {1, 0, -2, -1},
		`"U16","shape":[2]`: {1, 65534}, `"I16","shape":[2]`: {1, -2}, `"U32","shape":[1]`: {0xfffe0001},
	} {
		tensors, err := Parse("f", file(`{"x":{"dtype":`+kind+`,"data_offsets":[0,4]}}`, "\x01\x00\xfe\xff"))
		if err != nil {
			t.Fatal(err)
		}
		if got := tensors["x"].Floats(); !slices.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", kind, got, want)
		}
	}
}

const oneByte = `{"dtype":"U8","shape":[1],"data_offsets":[0,1]}`

var refusals = map[string][]byte{
	"only 0 bytes":            nil,
	"not a safetensors file":  []byte("PK\x03\x04 and so on"),
	"git lfs pull":            []byte("version https://git-lfs.github.com/spec/v1\n"),
	"over the limit of 1000":  append(le.AppendUint64(nil, 1<<32), '{'),
	"not JSON":                file(`{"x":`, ""),
	`"x" twice`:               file(`{"x":`+oneByte+`,"x":`+oneByte+`}`, "1"),
	`"x" and "y" overlap`:     file(`{"x":`+oneByte+`,"y":`+oneByte+`}`, "1"),
	"last 2 bytes":            file(`{"x":`+oneByte+`}`, "123"),
	`1 bytes before tensor`:   file(`{"x":{"dtype":"U8","shape":[1],"data_offsets":[1,2]}}`, "12"),
	"needs a dtype":           file(`{"x":{"dtype":"U8","data_offsets":[0,1]}}`, "1"),
	`type "C64"`:              file(`{"x":{"dtype":"C64","shape":[0],"data_offsets":[0,0]}}`, ""),
	"negative extent":         file(`{"x":{"dtype":"U8","shape":[-1,-1],"data_offsets":[0,1]}}`, "1"),
	"elements":                file(`{"x":{"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]}}`, ""),
	"F32[1], which is 4":      file(`{"x":{"dtype":"F32","shape":[1],"data_offsets":[0,1]}}`, "1"),
	"from byte -1":            file(`{"x":{"dtype":"U8","shape":[1],"data_offsets":[-1,0]}}`, "1"),
	"which int64 cannot hold": file(`{"x":{"dtype":"U64","shape":[],"data_offsets":[0,8]}}`, strings.Repeat("\xff", 8)),
}

func TestRefusals(t *testing.T) {
	for want, content := range refusals {
		_, err := Parse("f", content)
		if !errors.Is(err, badinput.Err) || !strings.HasPrefix(err.Error(), "f: ") || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want bad input with %q", err, want)
		}
	}
	whole := encode(t, assorted)
	for n := lengthBytes + 1; n < len(whole); n++ {
		if _, err := Parse("f", whole[:n]); err == nil || !strings.Contains(err.Error(), "cut short") {
			t.Fatalf("the first %d bytes gave %v", n, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(encode(f, assorted))
	for _, want := range slices.Sorted(maps.Keys(refusals)) {
		f.Add(refusals[want])
	}
	f.Fuzz(func(t *testing.T, content []byte) {
		tensors, err := Parse("f", content)
		if err != nil {
			if !errors.Is(err, badinput.Err) {
				t.Fatalf("not marked as bad input: %v", err)
			}
			return
		}
		again, err := Parse("f", encode(t, tensors))
		if err != nil || !maps.EqualFunc(tensors, again, (*ir.Tensor).Equal) {
			t.Fatalf("what was read does not round-trip: %v", err)
		}
	})
}
