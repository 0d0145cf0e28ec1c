package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"testing"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/ir"
)

func TestEveryCommandTakesEveryFormOfWeights(t *testing.T) {
	f := newDigitsFolder(t)
	f.run("train"+digitsJob+"--steps 2 --ranks 2 --set zero_optimization.stage=3 --checkpoint-dir run --checkpoint-every 1 --save whole", exitOK)
	check(t, os.Mkdir(f.path("shards"), 0o777))
	index := map[string]string{}
	for name, tensor := range readTensors(t, f.path("whole")) {
		index[name] = fmt.Sprintf("model-%05d-of-00006.safetensors", len(index)+1)
		check(t, driver.Weights{name: tensor}.Save(f.path("shards/"+index[name])))
	}
	text, err := json.Marshal(map[string]any{"weight_map": index})
	check(t, err)
	f.write("shards/model.safetensors.index.json", text)

	for _, c := range []struct{ line, output, weights string }{
		{"train" + digitsJob + "--steps 1 --save next", "next", "run/step-00000002"},
		{"predict" + digitsJob + "-o logits", "logits", "run"},
		{"export mlp.onnx -o out.onnx", "out.onnx", "run"},
		{"export mlp.onnx -o out.onnx", "out.onnx", "shards"},
		{"compile" + digitsJob + "-o compiled", "compiled/weights.safetensors", "shards/model.safetensors.index.json"},
	} {
		f.run(c.line+" --weights whole", exitOK)
		want := f.read(c.output)
		check(t, os.RemoveAll(f.path(c.output)))
		if f.run(c.line+" --weights "+c.weights, exitOK); !bytes.Equal(f.read(c.output), want) {
			t.Errorf("%s gives another result from %s", c.line, c.weights)
		}
	}
	const eval = "eval" + digitsJob + "--json --weights "
	want, earlier := f.run(eval+"whole", exitOK), f.run(eval+"run/step-00000001", exitOK)
	if got := f.run(eval+"run", exitOK, "step-00000002"); got != want || earlier == want {
		t.Errorf("the newest checkpoint gives %s, the one before it %s, and the file %s", got, earlier, want)
	}
	check(t, os.Truncate(f.path("run/step-00000002/part-00001.safetensors"), 100))
	if got := f.run(eval+"run", exitOK, "damaged", "falling back"); got != earlier {
		t.Errorf("got %s, want %s", got, earlier)
	}
	f.run(eval+"run/step-00000002", exitBadInput, "damaged")
	check(t, os.Remove(f.path("shards/"+index["layers.0.bias"])))
	f.run(eval+"shards", exitBadInput, index["layers.0.bias"])
}

func TestExtraWeightsAreRefusedUnlessNamed(t *testing.T) {
	f := newDigitsFolder(t)
	f.write("deeper", readFile(t, edited(t, mlpWeights, func(w map[string]*ir.Tensor) { w["layers.6.bias"] = w["layers.4.bias"] })))
	for _, line := range []string{"eval" + digitsJob, "export mlp.onnx -o out.onnx"} {
		f.run(line+" --weights deeper", exitBadInput, `no place for "layers.6.bias"`, "--allow-mismatch")
		f.run(line+" --weights deeper --allow-mismatch layers.6.*", exitOK, `ignored: "layers.6.bias"`)
	}
}

func TestExportChecksTheWeightsOfAModelThatNeedsFlagsToTrain(t *testing.T) {
	f := newFolder(t)
	matrix, ones := message(1, message(1, 1, 2, message(1, message(1, 2), 1, message(1, 3)))), bytes.Repeat([]byte{0, 0, 0x80, 0x3f}, 9)
	f.write("m.onnx", message(1, 8, 8, message(2, 17), 7, message(
		1, message(1, "x", 1, "weight", 2, "h", 4, "MatMul"), 1, message(1, "h", 1, "gain", 2, "y", 4, "Mul"),
		5, message(1, 3, 1, 3, 2, 1, 8, "weight", 9, ones), 5, message(1, 3, 2, 1, 8, "gain", 9, ones[:12]),
		11, message(1, "x", 2, matrix), 12, message(1, "y", 2, matrix))))
	const train = "train m.onnx --loss mse --data data.safetensors --steps 1 --save weights"
	f.run(train, exitBadInput, "--trainable")
	f.run(train+" --trainable gain", exitOK)
	f.run("export m.onnx --weights weights -o out.onnx", exitOK)
	f.write("more", readFile(t, edited(t, f.path("weights"), func(w map[string]*ir.Tensor) { w["shift"] = w["gain"] })))
	f.run("export m.onnx --weights more -o out.onnx", exitBadInput, `no place for "shift"`)
}

func TestACopyOfAWeightIsATieOnlyInAModuleOfTheModel(t *testing.T) {
	f := newDigitsFolder(t)
	for name, status := range map[string]int{"layers.4.tied": exitOK, "layers.9.weight": exitBadInput} {
		f.write("weights", readFile(t, edited(t, mlpWeights, func(w map[string]*ir.Tensor) { w[name] = w["layers.0.weight"] })))
		f.run("eval"+digitsJob+"--weights weights", status)
	}
}
