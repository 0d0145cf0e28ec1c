package main

import (
	"bytes"
	"math"
	"testing"

	"github.com/dscc-dev/dscc/ir"
)

func newDigitsFolder(t *testing.T) workspace {
	f := newFolder(t)
	f.write("mlp.onnx", readFile(t, mlp))
	f.write("digits", readFile(t, digits))
	return f
}

const (
	digitsJob = " mlp.onnx --loss cross_entropy --data digits --set train_batch_size=32 "
	digitsSGD = "train" + digitsJob + "--set optimizer.type=SGD --set optimizer.params.lr="
)

func TestADivergedRunFailsAndKeepsWhatWasGood(t *testing.T) {
	f := newDigitsFolder(t)
	const outputs = " --save weights --checkpoint-dir run --checkpoint-every 5 --checkpoint-keep 1 --resume"
	f.run(digitsSGD+"0.1 --steps 10"+outputs, exitOK)
	good := f.read("weights")
	f.run(digitsSGD+"1000 --steps 60 --allow-change schedule"+outputs, exitFailed,
		"diverged", "the last good checkpoint is run/step-00000010", "lower the learning rate")
	f.run(digitsSGD+"1000 --steps 50 --save weights", exitFailed, "diverged")
	f.run(digitsSGD+"1000 --steps 2", exitFailed, "diverged") // too short for a step to be skipped
	f.run(digitsSGD+"1000 --steps 100000 --no-save", exitFailed, "diverged")
	f.wantNames("*s*", "data.safetensors digits weights")
	f.wantNames("run/step-????????", "run/step-00000010")
	if !bytes.Equal(f.read("weights"), good) {
		t.Error("the good weights were replaced")
	}
	f.run(digitsSGD+"0.1 --steps 12"+outputs, exitOK, "after step 10")
	f.run(digitsSGD+"1000 --steps 2 --allow-divergence --save bad", exitOK)
}

func TestWeightsThatHaveOnlyWorsenedKeepTheEarlierFile(t *testing.T) {
	f := newDigitsFolder(t)
	f.run(digitsSGD+"0.3 --steps 200 --save weights", exitOK)
	good := f.read("weights")
	f.run(digitsSGD+"0.01 --steps 5 --weights weights --save better", exitOK)
	f.run(digitsSGD+"0.01 --steps 5 --weights weights --save better", exitOK)
	f.wantNames("better*", "better")
	// A high rate would be chaotic, and end otherwise on each CPU. Weight decay shrinks the weights steadily.
	const decay = digitsSGD + "0.01 --set optimizer.params.weight_decay=5 --weights weights "
	f.run(decay+"--steps 20 --save fresh", exitOK, "has risen")
	f.run(decay+"--steps 6 --save weights", exitOK, "has risen", "kept as weights.1") // by much of itself, and by little of 1
	if !bytes.Equal(f.read("weights.1"), good) {
		t.Error("the earlier weights are lost")
	}
}

func TestARunThatFallsBackToChanceFails(t *testing.T) {
	f := newDigitsFolder(t)
	const outputs = " --save weights --checkpoint-dir run --checkpoint-every 200 --checkpoint-keep 1 --resume"
	f.run(digitsSGD+"0.3 --steps 200"+outputs, exitOK)
	good := f.read("weights")
	const decay = digitsSGD + "0.01 --set optimizer.params.weight_decay=5 --steps 600"
	f.run(decay+" --allow-change schedule,optimizer"+outputs, exitFailed, "diverged", "the last good checkpoint is run/step-00000200")
	f.run(decay+" --weights weights --save weights", exitFailed, "diverged")
	f.wantNames("run/step-????????", "run/step-00000200")
	if !bytes.Equal(f.read("weights"), good) {
		t.Error("the good weights were replaced")
	}
	f.run(decay+" --no-save", exitOK) // it never knew better
}

func TestHardDataIsNoDivergence(t *testing.T) {
	f := newDigitsFolder(t)
	f.write("digits", readFile(t, edited(t, digits, func(d map[string]*ir.Tensor) {
		for i := range 32 * 64 { // the last batch's loss is thousands of times the first's
			d["x"].SetFloat(9*32*64+i, 1e6*d["x"].Float(i))
		}
	})))
	f.run("train"+digitsJob+"--no-shuffle --steps 10 --log log", exitOK)
	if log := readLog(t, f.path("log")); *log[9].Loss < 1000**log[0].Loss {
		t.Errorf("the last loss is only %v", *log[9].Loss)
	}
}

func TestAResultThatIsNoNumberFails(t *testing.T) {
	f := newDigitsFolder(t)
	f.write("weights", readFile(t, edited(t, mlpWeights, func(w map[string]*ir.Tensor) { w["layers.4.bias"].SetFloat(0, math.NaN()) })))
	for _, line := range []string{"eval" + digitsJob, "eval" + digitsJob + "--json", "predict" + digitsJob + "-o out"} {
		if out := f.run(line+" --weights weights", exitFailed, "not finite", `"layers.4.bias"`); out != "" {
			t.Errorf("%s printed %q", line, out)
		}
	}
	f.wantNames("out", "")
	f.write("huge", readFile(t, edited(t, tinyData, func(d map[string]*ir.Tensor) { d["x"].SetFloat(7*3, 1e30) })))
	f.run("eval model.ir --loss mse --data huge", exitFailed, "samples 6 to 7", "not finite")
	f.run(trainTiny+" --eval-data huge", exitOK, "samples 6 to 7", "not finite")
}

func TestWorseCheckpointsDoNotRotateOutTheGoodOne(t *testing.T) {
	f := newDigitsFolder(t)
	const outputs = " --checkpoint-dir run --checkpoint-keep 1 --resume"
	f.run(digitsSGD+"0.3 --steps 200"+outputs, exitOK)
	// The loss grows by much of itself, and by little of the first.
	f.run(digitsSGD+"0.01 --set optimizer.params.weight_decay=5 --steps 208 --checkpoint-every 7 --allow-change schedule,optimizer"+outputs, exitOK, "has risen", "that of step 200")
	f.wantNames("run/*", "run/step-00000200 run/step-00000208")
}
