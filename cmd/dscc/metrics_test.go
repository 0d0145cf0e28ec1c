package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math"
	"strings"
	"testing"
)

const threshold = `dscc 1

input @x : f32[4,1]
output @y : f32[4,1]
param @w : f32[1] = [0]

func @model {
  %x = load input @x
  %w = load param @w
  %y = mul %x, %w
  store output @y %y
}
`

// The model grows ever surer that a positive x is spam. One held-out sample in four is not, so that soon costs more than it gains.
func TestABinaryClassifierStopsAtItsBest(t *testing.T) {
	f := newFolder(t)
	f.write("model.ir", []byte(threshold))
	f.write("train.csv", []byte("x,label\n"+strings.Repeat("1,spam\n-1,ham\n", 4)))
	f.write("held.csv", []byte("x,label\n1,spam\n-1,ham\n1,spam\n1,ham\n"))
	f.write("ds.json", []byte(`{"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 1, "optimizer": {"type": "SGD"},
		"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.001, "warmup_num_steps": 2}}}`))
	const job = "model.ir --loss bce --config ds.json --lr 1 --batch-size 8 "
	out := f.run("train "+job+"--data train.csv --eval-data held.csv --epochs 50 --patience 2 --save best --log log", exitOK,
		"before training: held-out loss 0.6931 (accuracy 50.00%)", "accuracy 100.00%")

	type line struct {
		Step           int
		Loss, Accuracy float64
		Perplexity     *float64
		EvalLoss       float64 `json:"eval_loss"`
		EvalAccuracy   float64 `json:"eval_accuracy"`
	}
	best, last, evaluated := line{EvalLoss: math.Inf(1)}, line{}, line{}
	for text := range bytes.Lines(f.read("log")) {
		if check(t, json.Unmarshal(text, &last)); last.EvalLoss < best.EvalLoss {
			best = last
		}
	}
	if last.Step != best.Step+2 || last.Accuracy != 1 || last.EvalAccuracy != 0.75 || last.Perplexity != nil {
		t.Errorf("the best step is %+v, and the last %+v", best, last)
	}
	for _, want := range []string{
		fmt.Sprintf("best (step %d)", best.Step), "stopped early", fmt.Sprintf("the best weights, those of step %d, are in best", best.Step),
	} {
		if !strings.Contains(out, want) {
			t.Errorf("the summary lacks %q:\n%s", want, out)
		}
	}
	check(t, json.Unmarshal([]byte(f.run("eval "+job+"--data held.csv --weights best --json", exitOK)), &evaluated))
	if evaluated.Loss != best.EvalLoss || evaluated.Accuracy != 0.75 {
		t.Errorf("the saved weights give %+v, and the best step gave %+v", evaluated, best)
	}

	f.write("signs.csv", []byte("x,label\n1,1\n-1,-1\n"))
	f.run("train "+job+"--data signs.csv", exitBadInput, "line 3", "takes 0 to 1")
	f.run("train "+job+"--data train.csv --patience 2", exitBadInput, "--patience needs", "--eval-data")
	f.run("train "+job+"--data train.csv --eval-data held.csv --checkpoint-dir run --save run/best", exitBadInput, "link to the best checkpoint")
}
