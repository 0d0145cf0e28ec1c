package main

import (
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/testing/tinytext"
)

func TestTokenize(t *testing.T) {
	model := tinytext.Decoder(t, tinytext.Template)
	got := expect(t, command(t, "tokenize", model, "--packing", "--data", tempFile(t, "a.csv", "prompt,completion\nA,B\nCC,D\n")), 0, "2 samples")
	if want := `{"input_ids":[1,65,66,2],"labels":[-100,-100,66,2]}` + "\n" + `{"input_ids":[1,67,67,68,2],"labels":[-100,-100,-100,68,2]}` + "\n"; got != want {
		t.Errorf("got %s", got)
	}
	expect(t, command(t, "tokenize", model, "--data", tempFile(t, "a.jsonl", "{\"text\":\"a\"}\n{\"txt\":\"a\"}\n")), 2, "a.jsonl: line 2", "--text COLUMN")
	expect(t, command(t, "eval", testdata+"hub/adapters/llama", "--data", tempFile(t, "a.jsonl", `{"text":"a"}`)), 2, "add --adapter")
	expect(t, command(t, "train", model, "--data", opticks, "--eval-split", "0.1"), 2, "--eval-data FILE")
}

// The run's two days are in time zones that never have the same date.
func TestResumingKeepsTheDateOfAChatTemplate(t *testing.T) {
	model := tinytext.Decoder(t, "{{ strftime_now('%d') }}"+tinytext.Template)
	chats := tempFile(t, "a.jsonl", `{"messages":[{"role":"user","content":"a"},{"role":"assistant","content":"b"}]}`)
	job := []string{model, "--data", chats, "--train-only", "model.norm.*", "--checkpoint-dir", t.TempDir(), "--resume"}
	for steps, zone := range []string{"Etc/GMT+12", "Etc/GMT-14"} {
		run := command(t, "train", job, "--steps", fmt.Sprint(steps+1))
		run.Env = append(run.Environ(), "TZ="+zone)
		expect(t, run, 0)
	}
}

// One step takes the whole file, so the runs must agree in its loss, its gradient, and the held-out loss after it.
func TestPackingChangesNoLoss(t *testing.T) {
	model, random := tinytext.Decoder(t, tinytext.Template), rand.New(rand.NewPCG(1, 1))
	var chats strings.Builder
	for i := range 24 {
		fmt.Fprintf(&chats, `{"messages":[{"role":"user","content":"%d"},{"role":"assistant","content":"%x"}]}`+"\n", i, random.Uint64()>>(2*i))
	}
	file := tempFile(t, "chats.jsonl", chats.String())
	run := func(flags ...string) (step struct {
		Loss     float64
		GradNorm float64 `json:"grad_norm"`
		EvalLoss float64 `json:"eval_loss"`
	},
	) {
		log := filepath.Join(t.TempDir(), "log")
		expect(t, command(t, "train", model, "--data", file, "--steps", "1", "--batch-size", "20", "--set", "train_micro_batch_size_per_gpu=2", "--set", "bf16.enabled=false",
			"--train-only", "model.layers.1.self_attn.*", "--train-on", "all", "--eval-split", "0.25", "--max-length", "96", "--log", log, flags), 0, "6 samples were held out")
		check(t, json.Unmarshal(readFile(t, log), &step))
		return step
	}
	near := func(a, b float64) bool { return a > 0 && math.Abs(a-b) < 1e-5*a }
	if plain, packed := run(), run("--packing"); !near(plain.Loss, packed.Loss) || !near(plain.GradNorm, packed.GradNorm) || !near(plain.EvalLoss, packed.EvalLoss) {
		t.Errorf("unpacked: %+v\npacked:   %+v", plain, packed)
	}
}

// The short lengths must change no sample's result, and the listing must be in the file's order.
func TestAClassifierNamesItsClassesAtAnyLength(t *testing.T) {
	model, dir := tinytext.Encoder(t), t.TempDir()
	table := "id,words,kind\n"
	for i := range 301 {
		table += fmt.Sprintf("%d,%x%s,%s\n", i, i*i*i, strings.Repeat("z", 20*max(i%50-48, 0)), []string{"cat", "dog", "eel"}[i%3])
	}
	job := []string{model, "--data", tempFile(t, "a.csv", table), "--text", "words", "--classes", "eel,dog,cat", "--set", "bf16.enabled=false"}
	expect(t, command(t, "predict", job, "-o", dir+"/logits.safetensors"), 0)
	expect(t, command(t, "predict", job, "-o", dir+"/labels.csv"), 0)
	logits, rows := readTensors(t, dir+"/logits.safetensors")["logits"].Floats(), strings.Fields(string(readFile(t, dir+"/labels.csv")))
	if len(rows) != 302 || rows[0] != "label,probability" {
		t.Fatalf("the listing has %d lines, from %q", len(rows), rows[0])
	}
	loss := 0.0
	for i, row := range rows[1:] {
		odds := map[string]float64{"eel": math.Exp(logits[3*i]), "dog": math.Exp(logits[3*i+1]), "cat": math.Exp(logits[3*i+2])}
		sum, name, probability := odds["eel"]+odds["dog"]+odds["cat"], "", 0.0
		_, err := fmt.Sscanf(row, "%3s,%g", &name, &probability)
		if check(t, err); odds[name] != max(odds["eel"], odds["dog"], odds["cat"]) || math.Abs(probability-odds[name]/sum) > 1e-6 {
			t.Fatalf("row %d is %s, and its odds are %v", i, row, odds)
		}
		loss -= math.Log(odds[[]string{"cat", "dog", "eel"}[i%3]]/sum) / 301
	}
	var result struct {
		Loss    float64
		Samples int
	}
	check(t, json.Unmarshal([]byte(expect(t, command(t, "eval", job, "--label", "kind", "--ranks", "3", "--json"), 0)), &result))
	if math.Abs(result.Loss-loss) > 1e-5 || result.Samples != 301 {
		t.Errorf("eval gives %+v, and the predictions a loss of %v", result, loss)
	}
}
