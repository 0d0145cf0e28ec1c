package onnx_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/onnx"
)

// external is a model whose output is two floats, at a place given as keys and values.
func external(place ...string) message {
	var entries message
	for pair := range slices.Chunk(place, 2) {
		entries = append(entries, entry(13, pair[0], pair[1])...)
	}
	return model(input("x", ir.F32, 1), nested(5, text(8, "y"), varints(1, 2), varints(2, 1), varints(14, 1), entries))
}

// unaligned has two floats at offset 3.
var unaligned = slices.Concat([]byte{9, 9, 9}, vector(1.5, -2).Data, []byte{9})

func link(t *testing.T, target, path string) string {
	t.Helper()
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.Symlink(target, path); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestExternalData(t *testing.T) {
	m := external("location", "w.data", "offset", "3", "length", "8")
	for name, layOut := range map[string]func(t *testing.T) string{
		"beside the model": func(t *testing.T) string {
			write(t, "w.data", unaligned)
			return write(t, "model.onnx", m)
		},
		"in a subfolder, without a length": func(t *testing.T) string {
			write(t, "a/b..c/w.data", unaligned)
			return write(t, "a/model.onnx", external("location", "./b..c/w.data", "offset", "3"))
		},
		"in a Hugging Face cache": func(t *testing.T) string {
			write(t, "blobs/1", m)
			write(t, "blobs/2", unaligned)
			link(t, "../../blobs/2", "snapshots/main/w.data")
			return link(t, "../../blobs/1", "snapshots/main/model.onnx")
		},
		"beside a link's target": func(t *testing.T) string {
			write(t, "store/w.data", unaligned)
			return link(t, write(t, "store/model.onnx", m), "latest.onnx")
		},
		"in a linked folder": func(t *testing.T) string {
			write(t, "store/w.data", unaligned)
			write(t, "store/model.onnx", m)
			return link(t, "store", "latest") + "/model.onnx"
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			expect(t, run(t, load(t, layOut(t), single), vector(0))[0], vector(1.5, -2))
		})
	}
}

func TestBadExternalData(t *testing.T) {
	root := t.TempDir()
	t.Chdir(root)
	outside := write(t, filepath.Join(root, "outside.data"), unaligned)
	write(t, "model/w.data", unaligned)
	write(t, "model/sub/w.data", unaligned)
	write(t, "model/empty.data", nil)
	link(t, "../outside.data", "model/link.data")
	link(t, root, "model/up")
	if err := unix.Mkfifo("model/pipe", 0o644); err != nil {
		t.Fatal(err)
	}
	for place, phrase := range map[string]string{
		"../outside.data":                   "leaves the model's folder",
		"sub/../w.data":                     "leaves the model's folder",
		"link.data":                         "leaves the model's folder",
		"up/outside.data":                   "leaves the model's folder",
		outside:                             "leaves the model's folder",
		"gone.data":                         `"gone.data" is missing`,
		"sub":                               "not a regular file",
		"pipe":                              "not a regular file",
		"empty.data":                        "cut short",
		"w.data|offset|5":                   "needs 8 bytes at offset 5",
		"w.data|offset|9223372036854775807": "cut short",
		"w.data|offset|-1":                  `offset "-1"`,
		"w.data|length|eight":               `length "eight"`,
		"w.data|length|4":                   "needs 8 bytes, but the file gives 4",
	} {
		path := write(t, "model/model.onnx", external(strings.Split("location|"+place, "|")...))
		refused(t, path, single, `tensor "y"`, phrase)
		if _, err := onnx.Inputs(path); err != nil {
			t.Errorf("Inputs needs no weights, but gives %v", err)
		}
	}
}

func TestFilesThatAreNotModels(t *testing.T) {
	refused(t, filepath.Join(t.TempDir(), "gone.onnx"), single, "no such file")
	refused(t, t.TempDir(), single, "not a regular file")
	for content, phrase := range map[string]string{
		"":                        "not an ONNX model",
		`{"train_batch_size": 8}`: "not an ONNX model",
		"PK\x03\x04archive":       "torch.onnx.export",
		"version https://git-lfs.github.com/spec/v1\n": "git lfs pull",
	} {
		refused(t, save(t, []byte(content)), single, phrase)
	}
}
