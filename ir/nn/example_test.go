package nn_test

import (
	"fmt"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
)

func ExampleBuild() {
	m, err := nn.Build(1, func(b *nn.Builder) {
		x := b.Input("x", ir.F32, 8, 64)
		b.In("encoder", func() {
			x = b.GELU(b.Linear("fc", x, 128))
			x = b.Dropout(b.RMSNorm("norm", x), 0.1)
		})
		logits := b.Linear("head", x, 10, nn.NoBias())
		b.Output("loss", b.CrossEntropyLoss(logits, b.Input("labels", ir.I64, 8)))
	})
	if err != nil {
		fmt.Println(err)
		return
	}
	for _, p := range m.WithRole(ir.Param) {
		fmt.Println(p.Name, p.Type)
	}
	// Output:
	// encoder.fc.weight f32[128,64]
	// encoder.fc.bias f32[128]
	// encoder.norm.weight f32[128]
	// head.weight f32[10,128]
}

func ExampleBuild_mistake() {
	_, err := nn.Build(1, func(b *nn.Builder) {
		x := b.Input("x", ir.F32, 8, 16, 64)
		b.In("block", func() { x = b.SelfAttention("attn", x, 5) })
		b.Output("y", x)
	})
	fmt.Println(err)
	// Output: in "block.attn": 5 heads do not divide a width of 64
}

func ExampleGPT() {
	m, err := nn.GPT(nn.GPTConfig{Batch: 4, Context: 32, Vocab: 256, Width: 64, Heads: 4, Layers: 2})
	if err != nil {
		fmt.Println(err)
		return
	}
	parameters := 0
	for _, p := range m.WithRole(ir.Param) {
		parameters += p.Size()
	}
	fmt.Println(parameters, "parameters;", m.Global(ir.Output, "logits").Type)
	// Output: 118528 parameters; f32[4,32,256]
}
