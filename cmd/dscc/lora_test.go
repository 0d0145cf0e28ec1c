package main

import (
	"bytes"
	"encoding/json"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/store/checkpoint"
	"github.com/dscc-dev/dscc/internal/store/weightfile"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
)

// withLlama is a workspace with a tiny Llama in the hub's cache, under the link llama, and PEFT's adapter for it.
func withLlama(t *testing.T) workspace {
	const snapshot = "hub/models--owner--tiny.llama/snapshots/0"
	f := newFolder(t)
	check(t, os.CopyFS(f.path(snapshot), os.DirFS(testdata+"hub/models/llama")))
	check(t, os.CopyFS(f.path("peft"), os.DirFS(testdata+"hub/adapters/llama")))
	check(t, os.Symlink(snapshot, f.path("llama")))
	f.write("llama/chat_template.jinja", []byte("{{ messages }}"))
	f.write("tokens.safetensors", readFile(t, edited(t, opticks, func(tensors map[string]*ir.Tensor) {
		ids := tensors["input_ids"]
		ids.Type = ir.TypeOf(ids.DType, 8, 8)
		ids.Data = ids.Data[:ids.Bytes()]
	})))
	return f
}

func (f workspace) loss(flags string) float64 {
	f.Helper()
	var result struct{ Loss float64 }
	check(f.T, json.Unmarshal([]byte(f.run("eval --json "+flags, exitOK)), &result))
	return result.Loss
}

func (f workspace) wantIn(name string, phrases ...string) {
	f.Helper()
	for _, phrase := range phrases {
		if text := f.read(name); !bytes.Contains(text, []byte(phrase)) {
			f.Errorf("%s lacks %s:\n%s", name, phrase, text)
		}
	}
}

func TestAnAdapterIsSavedResumedAndMerged(t *testing.T) {
	f := withLlama(t)
	const data = " --data tokens.safetensors"
	const train = "train llama --lora 2 --lr 0.01 --set dscc.lora.lora_dropout=0.1" + data
	f.run(train+" --steps 4", exitOK)
	const adapter, weights = "tiny.llama-adapter", "/adapter_model.safetensors"
	f.wantNames(adapter+"/[a-f]*", adapter+"/adapter_config.json "+adapter+weights+" "+adapter+"/chat_template.jinja")
	f.wantIn(adapter+"/adapter_config.json", `"base_model_name_or_path": "owner/tiny.llama"`, `"lora_alpha": 4`, `"CAUSAL_LM"`, `"gate_proj"`)

	f.run(train+" --steps 2 --checkpoint-dir run/steps --log run/log --save run", exitOK)
	saved, err := weightfile.Open(f.path("run/steps"), nil)
	check(t, err)
	for name := range saved.Tensors {
		if !strings.Contains(name, ".lora_") {
			t.Errorf("the checkpoint holds %s", name)
		}
	}
	f.run(train+" --steps 4 --checkpoint-dir run/steps --resume --no-save --set dscc.lora.lora_alpha=5", exitBadInput, "its adapter had r = 2, lora_alpha = 4")
	f.run(train+" --steps 4 --checkpoint-dir run/steps --log run/log --resume --save run", exitOK)
	if steps, _ := checkpoint.List(f.path("run/steps")); len(steps) != 2 || !bytes.Equal(f.read("run"+weights), f.read(adapter+weights)) {
		t.Errorf("a resumed run has the checkpoints %q, or another adapter than an unbroken one", steps)
	}

	f.run("export llama --weights run/steps -o merged", exitOK)
	f.wantIn("merged/config.json", `"dtype": "float32"`)
	base, adapted, merged := *readLog(t, f.path("run/log"))[0].Loss, f.loss("llama --adapter run"+data), f.loss("merged"+data)
	if !(adapted < base-0.01 && math.Abs(merged-adapted) < 1e-5) {
		t.Errorf("the loss is %v for the model, %v with the adapter, and %v merged", base, adapted, merged)
	}
	f.run("export merged --adapter run -o twice", exitBadInput, "trained on other weights")
	f.run("eval merged --adapter run"+data, exitBadInput, "trained on other weights")
}

func TestSavingDestroysNothing(t *testing.T) {
	f := withLlama(t)
	const train = "train llama --data tokens.safetensors --steps 1 --adapter peft --save "
	f.run(train+"llama", exitBadInput, "the model's own folder")
	f.run(train+"llama/new.safetensors", exitBadInput, "the hub's cache")
	f.run(train+"peft", exitBadInput, "dscc did not write")
	f.run(train+"model.ir", exitBadInput, "a file has that name")
	f.run(train+"out --log peft/adapter_config.json", exitBadInput, "would overwrite --adapter")
	f.run(train+"out --lora 3", exitBadInput, "has a rank of 4")
	f.run("export llama --adapter peft -o peft", exitBadInput, "dscc did not write")
}

func TestAnAdapterKeepsAndNamesTheWeightsBeneathIt(t *testing.T) {
	f := withLlama(t)
	f.run("export llama --adapter peft -o merged", exitOK)
	f.run("export llama --adapter peft -o merged.safetensors", exitOK)
	const train = "train llama --data tokens.safetensors --steps 1 --adapter peft "
	f.run(train+"--save merged", exitBadInput, "holds a whole model")
	f.run(train+"--weights merged --save merged", exitBadInput, "the weights that the adapter needs")
	f.run(train+"--weights merged.safetensors --save merged.safetensors", exitBadInput, "the weights that the adapter needs")
	f.run(train+"--weights merged --save second", exitOK)
	f.wantIn("second/adapter_config.json", `/merged"`)
	f.run("export llama -o second", exitBadInput, "holds an adapter")
	f.run("plan second", exitBadInput, "is a LoRA adapter", `/merged"`, "--adapter second")
}

// The model is in bf16 and the base in float32, and they differ only in the last layer.
func TestResumingFindsTheWeightsBeneathAnAdapter(t *testing.T) {
	f := withLlama(t)
	f.write("tuned.safetensors", readFile(t, edited(t, f.path("llama/model.safetensors"), func(tensors map[string]*ir.Tensor) {
		const name = "model.layers.1.mlp.down_proj.weight"
		tensors[name] = tensors[name].Convert(ir.F32)
		tensors[name].SetFloat(0, 1.0001)
	})))
	const job = " llama --data tokens.safetensors "
	const train = "train" + job + "--lora 2 --checkpoint-dir steps --resume --save adapter "
	f.run(train+"--steps 1 --weights tuned.safetensors", exitOK)
	f.run(train+"--steps 2", exitOK)
	f.wantIn("adapter/adapter_config.json", `/tuned.safetensors"`)
	f.run("export llama --adapter adapter --weights tuned.safetensors -o right", exitOK)
	f.run("export llama --adapter adapter -o wrong", exitBadInput, "trained on other weights")
}

func TestExportShardsAndRoundsOnlyWhenAsked(t *testing.T) {
	f := withLlama(t)
	export := func(o driver.ExportOptions) map[string]ir.Source {
		check(t, driver.Export(f.path("out"), f.path("llama"), o, nil))
		file, err := weightfile.Open(f.path("out"), nil)
		check(t, err)
		return file.Tensors
	}
	const name = "model.layers.1.mlp.up_proj.weight"
	sharded := export(driver.ExportOptions{Adapter: f.path("peft"), ShardBytes: 150_000})
	f.wantNames("out/model*", "out/model-00001-of-00002.safetensors out/model-00002-of-00002.safetensors out/model.safetensors.index.json")
	rounded := export(driver.ExportOptions{Adapter: f.path("peft"), DType: ir.BF16})
	f.wantNames("out/model*", "out/model.safetensors")
	f.wantIn("out/config.json", `"dtype": "bfloat16"`)
	exact, _ := ir.ReadAll(sharded[name])
	if got, _ := ir.ReadAll(rounded[name]); len(rounded) != len(sharded) || exact.DType != ir.F32 || !got.Equal(exact.Convert(ir.BF16)) {
		t.Errorf("%s is %v, and rounded it is %v with other values", name, exact.Type, got.Type)
	}
}

// The model is IR text, and has running statistics, which the adapter must keep.
func TestAnAdapterOfAnyModelIsTheSameUnderEveryPlan(t *testing.T) {
	f := newFolder(t)
	write := func(name string, batch int) {
		m, err := nn.Build(1, func(b *nn.Builder) {
			x := b.ReLU(b.Linear("body", b.Input("x", ir.F32, batch, 64), 8))
			if name == "norm.ir" {
				x = b.BatchNorm("norm", x)
			}
			b.Output("logits", b.Linear("head", x, 10))
		})
		check(t, err)
		f.write(name, []byte(m.String()))
	}
	data, _ := filepath.Abs(digits)
	job := " --loss cross_entropy --data " + data
	write("mlp.ir", 4)
	train := "train mlp.ir --lora 2 --steps 2 --batch-size 8 --set dscc.reproducible=true" + job
	f.run(train+" --save one.safetensors", exitOK)
	f.run(train+" --save two.safetensors --ranks 2 --set zero_optimization.stage=3 --set zero_optimization.param_persistence_threshold=0", exitOK)
	if saved := readTensors(t, f.path("one.safetensors")); len(saved) != 4 || saved["base_model.model.head.bias"] == nil || !bytes.Equal(f.read("one.safetensors"), f.read("two.safetensors")) {
		t.Errorf("one rank saves %d tensors, or not what two do", len(saved))
	}

	write("norm.ir", 16)
	f.run("compile norm.ir --lora 2 -o compiled"+job, exitOK)
	f.run("train compiled --steps 5 --save adapter --checkpoint-dir steps"+job, exitOK)
	if got, want := f.loss("compiled --adapter adapter"+job), f.loss("compiled --weights steps"+job); got != want || got == f.loss("compiled"+job) {
		t.Errorf("the loss is %v with the adapter, and %v with the checkpoint", got, want)
	}
}
