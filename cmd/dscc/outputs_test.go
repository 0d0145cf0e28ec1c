package main

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
)

// workspace is a working folder for commands. It starts with the tiny model, as model.ir, and its data.
type workspace struct {
	*testing.T
	dir string
}

const trainTiny = "train model.ir --loss mse --data data.safetensors --steps 3"

func newFolder(t *testing.T) workspace {
	t.Parallel()
	f := workspace{t, t.TempDir()}
	f.write("model.ir", readFile(t, tinyModel))
	f.write("data.safetensors", readFile(t, tinyData))
	return f
}

func (f workspace) path(name string) string { return filepath.Join(f.dir, name) }
func (f workspace) read(name string) []byte { return readFile(f.T, f.path(name)) }

func (f workspace) write(name string, content []byte) {
	check(f.T, os.MkdirAll(filepath.Dir(f.path(name)), 0o777))
	check(f.T, os.WriteFile(f.path(name), content, 0o666))
}

// command has just the words that it is given.
func (f workspace) command(line ...string) *exec.Cmd {
	c := command(f.T)
	c.Args, c.Dir = append(c.Args, strings.Fields(strings.Join(line, " "))...), f.dir
	return c
}

func (f workspace) run(line string, status int, phrases ...string) string {
	f.Helper()
	return expect(f.T, f.command(line), status, phrases...)
}

// names lists what matches a pattern, hidden files too.
func (f workspace) names(pattern string) string {
	paths, err := filepath.Glob(f.path(pattern))
	check(f.T, err)
	return strings.ReplaceAll(strings.Join(paths, " "), f.dir+"/", "")
}

func (f workspace) wantNames(pattern, want string) {
	f.Helper()
	if got := f.names(pattern); got != want {
		f.Errorf("%s matches %q, want %q", pattern, got, want)
	}
}

func TestWeightsAreSavedByDefaultAndReplaceNothing(t *testing.T) {
	f := newFolder(t)
	f.run(trainTiny+" --save want", exitOK)
	f.run(trainTiny+" --no-save", exitOK)
	f.run(trainTiny+" --checkpoint-dir run", exitOK)
	f.wantNames("*", "data.safetensors model.ir run want")
	for _, c := range [][2]string{{"", "model-trained.safetensors"}, {" --seed 1", "model-trained.1.safetensors"}} {
		if out := f.run(trainTiny+c[0], exitOK); !strings.Contains(out, "the weights are in "+c[1]) {
			t.Errorf("the result is %q", out)
		}
	}
	if !bytes.Equal(f.read("model-trained.safetensors"), f.read("want")) || bytes.Equal(f.read("model-trained.1.safetensors"), f.read("want")) {
		t.Error("each run's weights must be in a file of their own")
	}
	f.run(trainTiny+" --no-save --save want", exitBadInput, "contradict")
}

func TestWeightsThatSaveCannotTakeGoElsewhere(t *testing.T) {
	f := newFolder(t)
	if !exists("/dev/full") {
		t.Skip("this system has no device that is always full")
	}
	f.run(trainTiny+" --save /dev/full", exitFailed, "no space left", "its weights are in model-trained.safetensors")
	f.run("eval model.ir --loss mse --data data.safetensors --weights model-trained.safetensors", exitOK)
}

func TestARunOutlivesTheReaderOfItsMessages(t *testing.T) {
	f := newFolder(t)
	reader, writer, err := os.Pipe()
	check(t, err)
	check(t, reader.Close())
	defer writer.Close()
	c := f.command(trainTiny, "--save weights")
	c.Stderr = writer
	check(t, c.Run())
	f.wantNames("weights", "weights")
}

// message encodes pairs of a protobuf field's number and its value.
func message(fields ...any) (m []byte) {
	for pair := range slices.Chunk(fields, 2) {
		field := protowire.Number(pair[0].(int))
		if number, ok := pair[1].(int); ok {
			m = protowire.AppendVarint(protowire.AppendTag(m, field, protowire.VarintType), uint64(number))
		} else {
			m = protowire.AppendString(protowire.AppendTag(m, field, protowire.BytesType), fmt.Sprintf("%s", pair[1]))
		}
	}
	return m
}

// externalONNX multiplies x by a weight that is in the file w.data.
func externalONNX() []byte {
	matrix := message(1, message(1, 1, 2, message(1, message(1, 2), 1, message(1, 3))))
	return message(1, 8, 8, message(2, 17), 7, message(
		1, message(1, "x", 1, "weight", 2, "y", 4, "MatMul"),
		5, message(1, 3, 1, 3, 2, 1, 8, "weight", 13, message(1, "location", 2, "w.data"), 14, 1),
		11, message(1, "x", 2, matrix), 12, message(1, "y", 2, matrix)))
}

func npyFile(floats []byte) []byte {
	header := fmt.Sprintf("%-117s\n", fmt.Sprintf("{'descr': '<f4', 'fortran_order': False, 'shape': (%d, 3), }", len(floats)/12))
	return slices.Concat([]byte("\x93NUMPY\x01\x00\x76\x00"+header), floats)
}

func TestNoOutputReplacesAnInput(t *testing.T) {
	f := newFolder(t)
	f.write("m.onnx", externalONNX())
	f.write("w.data", make([]byte, 36))
	f.write("ds.json", []byte(`{"train_batch_size": 2}`))
	for name, tensor := range readTensors(t, tinyData) {
		f.write("arrays/"+name+".npy", npyFile(tensor.Data))
	}
	f.write("tokens-0.bin", make([]byte, 512))
	f.write("tokens-1.bin", make([]byte, 512))
	const job = "m.onnx --loss mse --data arrays --config ds.json"
	f.run("train "+job+" --steps 1 --save start --checkpoint-dir run", exitOK)
	f.run("compile "+job+" -o compiled --dump-passes passes", exitOK)
	f.write(f.names("passes/01-*"), f.read("model.ir"))
	f.write("shards/a.safetensors", f.read("start"))
	f.write("shards/model.safetensors.index.json", []byte(`{"weight_map": {"weight": "a.safetensors"}}`))
	check(t, os.Symlink("w.data", f.path("soft")))
	check(t, os.Symlink("arrays", f.path("linked")))
	check(t, os.Link(f.path("ds.json"), f.path("hard")))

	for line, input := range map[string]string{
		"train JOB --save w.data":                                        "MODEL",
		"train JOB --log soft":                                           "MODEL",
		"train JOB --profile linked/x.npy":                               "--data arrays/x.npy",
		"train JOB --save hard":                                          "--config",
		"train JOB --data tokens-*.bin --log tokens-1.bin":               "--data tokens-1.bin",
		"train JOB --eval-data data.safetensors --save data.safetensors": "--eval-data",
		"train JOB --weights start --log start":                          "--weights",
		"train JOB --weights shards --save shards/a.safetensors":         "--weights",
		"train JOB --weights run --save run/step-00000001/manifest.json": "--weights",
		"train JOB --log new --profile ./new":                            "--log",
		"train compiled --data arrays --save compiled/final.ir":          "MODEL",
		"predict JOB -o arrays/labels.npy":                               "--data",
		"predict JOB --weights shards -o shards/a.safetensors":           "--weights",
		"plan JOB --html linked/x.npy":                                   "--data",
		"export m.onnx --weights start -o w.data":                        "the model's",
		"export m.onnx --weights shards -o shards/a.safetensors":         "--weights",
		"compile DUMP --loss mse --dump-passes passes -o other":          "MODEL",
	} {
		f.run(strings.NewReplacer("JOB", job, "DUMP", f.names("passes/01-*")).Replace(line), exitBadInput, "would overwrite "+input)
	}
	f.run("train "+job+" --weights run/step-00000001 --checkpoint-dir run --resume", exitBadInput, "deletes the older checkpoints", "move the later ones away")
}

func TestARerunKeepsTheLogAndTheCurves(t *testing.T) {
	f := newFolder(t)
	const train = trainTiny + " --no-save --log log --set tensorboard.enabled=true --set tensorboard.job_name=board"
	f.run(train, exitOK)
	log, events := f.read("log"), f.names("board/*")
	curves := f.read(events)
	f.run(train+" --steps 2 --checkpoint-dir run", exitOK, "log.1", "board/earlier-1")
	if !bytes.Equal(f.read("log.1"), log) || !bytes.Equal(f.read("board/earlier-1/"+filepath.Base(events)), curves) {
		t.Error("the first run's log or curves have changed")
	}

	// A resumed run goes on in both, and keeps the steps that it takes again.
	f.write("log", log)
	f.run(train+" --steps 4 --checkpoint-dir run --resume", exitOK, "are now in log.abandoned")
	f.wantNames("log*", "log log.1 log.abandoned")
	f.wantNames("board/earlier*", "board/earlier-1")
	if again := readLog(t, f.path("log.abandoned")); len(readLog(t, f.path("log"))) != 4 || len(again) != 1 || again[0].Step != 3 {
		t.Errorf("the log is\n%sand its abandoned steps are\n%s", f.read("log"), f.read("log.abandoned"))
	}
}
