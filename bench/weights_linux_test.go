package bench

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
)

// BenchmarkWeights has four ZeRO-3 ranks load a model of 201 MB, train it for two steps and save it. over-MB is the
// command's peak resident memory less the four ranks' plans.
func BenchmarkWeights(b *testing.B) {
	const ranks, layers, width = 4, 3, 4096
	dir := b.TempDir()
	at := func(name string) string { return filepath.Join(dir, name) }
	command := commandToMeasure(b)
	run := func(args ...string) []byte { return must(exec.CommandContext(b.Context(), command, args...).Output()) }
	writeLinearStack(dir, layers, width)
	job := []string{"--loss", "mse", "--data", at("data"), "--ranks", strconv.Itoa(ranks), "--set", "train_batch_size=4", "--set", "zero_optimization.stage=3"}
	run(slices.Concat([]string{"compile", at("inline.onnx"), "-o", at("folder")}, job)...)
	run(slices.Concat([]string{"train", at("inline.onnx"), "--steps", "1", "--checkpoint-dir", at("run")}, job)...)
	for _, c := range []struct {
		name, model string
		job, train  []string
	}{
		{name: "onnx/inline", model: "inline.onnx"},
		{name: "onnx/external", model: "external.onnx"},
		{name: "folder", model: "folder"},
		{name: "weights/f32", model: "external.onnx", train: []string{"--weights", at("f32")}},
		{name: "weights/bf16", model: "external.onnx", train: []string{"--weights", at("bf16")}},
		{name: "weights/checkpoint", model: "external.onnx", train: []string{"--weights", at("run")}},
		{name: "frozen/bf16", model: "inline.onnx", job: []string{"--freeze", "0.weight", "--freeze", "1.weight", "--set", "bf16.enabled=true"}},
	} {
		b.Run(c.name, func(b *testing.B) {
			var plan dscc.Plan
			must(0, json.Unmarshal(run(slices.Concat([]string{"plan", at(c.model), "--json"}, job, c.job)...), &plan))
			train := slices.Concat([]string{"train", at(c.model), "--steps", "2", "--save", at("trained")}, job, c.job, c.train)
			run(train...) // fills the cache, so that no later run includes LLVM
			for b.Loop() {
				peak, took := measure(b, command, train...)
				b.ReportMetric(float64(ranks*plan.PeakBytes)/1e6, "plan-MB")
				b.ReportMetric(float64(int(peak)-ranks*plan.PeakBytes)/1e6, "over-MB")
				b.ReportMetric(took.Seconds(), "cpu-s")
			}
		})
	}
}

// writeLinearStack writes a model of square linear layers as ONNX, with its weights inline and as external data.
// It also writes those weights as safetensors in two types, and some data.
func writeLinearStack(dir string, layers, width int) {
	random := rand.New(rand.NewPCG(1, 2))
	noise := func(shape ...int) *ir.Tensor {
		t := ir.NewTensor(ir.TypeOf(ir.F32, shape...))
		for i := range t.Size() {
			t.SetFloat(i, (random.Float64()-0.5)/32)
		}
		return t
	}
	write := func(name string, content []byte) { must(0, os.WriteFile(filepath.Join(dir, name), content, 0o666)) }
	must(0, dscc.Weights{"h0": noise(16, width), "labels": noise(16, width)}.Save(filepath.Join(dir, "data")))

	// The numbers are those of onnx.proto's fields.
	nested := func(number protowire.Number, parts ...[]byte) []byte {
		return protowire.AppendBytes(protowire.AppendTag(nil, number, protowire.BytesType), bytes.Join(parts, nil))
	}
	text := func(number protowire.Number, parts ...any) []byte { return nested(number, fmt.Append(nil, parts...)) }
	integer := func(number protowire.Number, x int) []byte {
		return protowire.AppendVarint(protowire.AppendTag(nil, number, protowire.VarintType), uint64(x))
	}
	shape := nested(2, nested(1, text(2, "batch")), nested(1, integer(1, width)))
	graph := slices.Concat(nested(11, text(1, "h0"), nested(2, nested(1, integer(1, 1), shape))), nested(12, text(1, "h", layers)))
	var inline, external, data []byte
	wide, narrow := dscc.Weights{}, dscc.Weights{}
	for i := range layers {
		name, w := fmt.Sprint(i, ".weight"), noise(width, width)
		wide[name], narrow[name] = w, w.Convert(ir.BF16)
		graph = append(graph, nested(1, text(4, "MatMul"), text(1, "h", i), text(1, name), text(2, "h", i+1))...)
		head := slices.Concat(text(8, name), integer(1, width), integer(1, width), integer(2, 1))
		inline = append(inline, nested(5, head, nested(9, w.Data))...)
		external = append(external, nested(5, head, integer(14, 1),
			nested(13, text(1, "location"), text(2, "external.data")), nested(13, text(1, "offset"), text(2, len(data))))...)
		data = append(data, w.Data...)
	}
	write("inline.onnx", append(nested(7, graph, inline), nested(8, integer(2, 18))...))
	write("external.onnx", append(nested(7, graph, external), nested(8, integer(2, 18))...))
	write("external.data", data)
	must(0, cmp.Or(wide.Save(filepath.Join(dir, "f32")), narrow.Save(filepath.Join(dir, "bf16"))))
}
