package data

import (
	"maps"
	"math"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

func rows(dtype ir.DType, values ...float64) *ir.Tensor {
	return ir.TensorOf(ir.TypeOf(dtype, 2, len(values)/2), values...)
}

// The first sample is padded on the right, and the second on the left.
var (
	paddedTokens = []float64{1, 2, 0, 0, 3, 4}
	paddingMask  = []float64{1, 1, 0, 0, 1, 1}
	unpadded     = []float64{1, 2, -100, -100, 3, 4}
)

func withTokens(t *testing.T, others tensors) string {
	content := tensors{"ids": rows(ir.I64, paddedTokens...)}
	maps.Copy(content, others)
	return encode(t, content)
}

func TestPaddingIsNoLabel(t *testing.T) {
	lm, mask, tokens := languageModel(5, 3), rows(ir.I64, paddingMask...), rows(ir.I32, paddedTokens...)
	taking := func(name string) []program.Tensor { return append(languageModel(5, 3), input(name, ir.I64, 2, 3)) }
	want, wantWithMask := [][]float64{paddedTokens, unpadded}, [][]float64{paddedTokens, unpadded, paddingMask}
	ownLoss, opaque, narrow := languageModel(5, 3), []program.Tensor{lm[0], input("labels", ir.I64, 2, 3)}, languageModel(9, 3)
	ownLoss[1].Default, narrow[1].Limit = "", 5
	chosen := []float64{-100, 2, 4, -100, -100, 4}
	filled := rows(ir.I64, -100, 2, 0, 0, 1, 4)
	files := []file{
		{content: withTokens(t, tensors{maskInput: mask}), inputs: taking(maskInput), want: wantWithMask},
		{content: withTokens(t, tensors{maskInput: mask}), options: Options{Names: map[string]string{"m": maskInput}}, inputs: taking("m"), want: wantWithMask},
		{content: withTokens(t, tensors{"m": mask}), options: Options{Names: map[string]string{maskInput: "m"}}, inputs: taking("m"), want: wantWithMask},
		{content: encode(t, tensors{"a": tokens, "b": mask}), options: Options{Names: map[string]string{"ids": "a", maskInput: "b"}}, inputs: lm, want: want},
		{content: withTokens(t, tensors{maskInput: ir.TensorOf(ir.TypeOf(ir.I64, 2, 1, 1, 3), paddingMask...)}), inputs: lm, want: want},
		{content: withTokens(t, tensors{"ids": rows(ir.I64, 1, 2, 8, 8, 3, 4), maskInput: mask}), inputs: narrow, want: [][]float64{{1, 2, 8, 8, 3, 4}, unpadded}},

		{content: withTokens(t, tensors{maskInput: mask, "labels": tokens}), inputs: lm, want: want, notice: `the 2 labels where "attention_mask" is 0 do not count`},
		{content: withTokens(t, tensors{maskInput: mask, "labels": tokens}), inputs: ownLoss, want: want, notice: "a copy of the tokens"},
		{content: withTokens(t, tensors{maskInput: mask}), options: Options{Labels: []string{"ids"}}, inputs: lm, want: want},
		{content: withTokens(t, tensors{maskInput: mask, "labels": tokens}), inputs: opaque, want: [][]float64{paddedTokens, paddedTokens}, notice: "as they are"},
		{content: withTokens(t, tensors{maskInput: mask, "labels": rows(ir.I64, chosen...)}), inputs: lm, want: [][]float64{paddedTokens, chosen}, notice: "has 1 labels other than -100"},
		{content: withTokens(t, tensors{maskInput: mask, "labels": filled}), inputs: lm, want: [][]float64{paddedTokens, {-100, 2, -100, -100, 1, 4}}, notice: "those 2 are padding"},
		{content: withTokens(t, tensors{maskInput: mask, "labels": rows(ir.I64, 1, 1, 2, 3, 1, 1)}), inputs: lm, want: [][]float64{paddedTokens, {1, 1, 2, 3, 1, 1}}, notice: "as they are"},

		{content: withTokens(t, tensors{maskInput: rows(ir.F32, 0, 0, math.Inf(-1), -1e9, 0, 0)}), inputs: lm, refusal: "it holds -Inf"},
		{content: withTokens(t, tensors{maskInput: ir.NewTensor(ir.TypeOf(ir.Bool, 2, 3, 3))}), inputs: lm, refusal: "it is bool[2,3,3]"},
		{content: withTokens(t, tensors{"mask": mask}), inputs: taking("mask"), refusal: "Options.Names attention_mask=mask"},
		{content: withTokens(t, tensors{decoderTokens: tokens}), inputs: taking(decoderTokens), refusal: `there is no tensor "labels"`},
	}
	for _, dtype := range []ir.DType{ir.Bool, ir.I32, ir.I64, ir.F16, ir.BF16, ir.F32, ir.F64} {
		files = append(files, file{content: withTokens(t, tensors{maskInput: rows(dtype, paddingMask...)}), inputs: lm, want: want})
	}
	for _, f := range files {
		f.name = "a"
		f.check(t)
	}
}

func TestPaddingWithNoMaskIsRefused(t *testing.T) {
	lm := languageModel(5, 6)
	for padded, cases := range map[bool][][]float64{
		true: {
			{1, 2, 3, 1, 4, 4, 2, 1, 4, 4, 4, 4},
			{4, 4, 1, 2, 3, 1, 4, 4, 4, 4, 2, 1},
			{4, 2, 3, 1, 4, 4, 4, 1, 4, 4, 4, 4}, // the pad token also begins a text
		},
		false: {
			{1, 2, 3, 1, 4, 4, 2, 1, 3, 3, 4, 4}, // one ending for all
			{1, 2, 3, 1, 2, 4, 2, 1, 3, 3, 4, 4}, // one run
			{4, 1, 4, 1, 4, 4, 1, 4, 1, 4, 4, 4}, // a common token
			{4, 4, 4, 4, 4, 4, 2, 1, 3, 3, 4, 4},
		},
	} {
		for _, values := range cases {
			named := file{name: "a", content: encode(t, tensors{"ids": rows(ir.I64, values...)}), inputs: lm, want: [][]float64{values, values}}
			lone, asked := named, named
			lone.content, asked.options.Labels = npy("<f8", "False", "(2, 6)", pack(values)), []string{"ids"}
			if padded {
				named.refusal, lone.refusal = `padded with token 4, and there is no "attention_mask"`, "padded with token 4"
			}
			for _, f := range []file{named, lone, asked} {
				f.check(t)
			}
		}
	}
}

func TestAMaskThatOnlyTheLabelsReadShortensAStep(t *testing.T) {
	set, err := bind(t, withTokens(t, tensors{maskInput: rows(ir.Bool, 1, 0, 0, 1, 1, 0)}), languageModel(5, 3)...)
	if err != nil {
		t.Fatal(err)
	}
	loader, err := set.Loader(program.Settings{Ranks: 1, MicroBatch: 1, Accumulation: 1}, 0, Order{})
	if err != nil {
		t.Fatal(err)
	}
	if got := []int{loader.Longest(0, 3), loader.Longest(1, 3)}; !slices.Equal(got, []int{1, 2}) || set.Unused() != nil {
		t.Errorf("the steps have lengths %v, and %q is unused", got, set.Unused())
	}
	dst := [][]byte{make([]byte, 2*4), make([]byte, 2*8)}
	shorter := languageModel(5, 2)
	if allocs := testing.AllocsPerRun(1, func() { loader.Seek(0, 0); fill(t, loader, shorter, dst) }); allocs > 0 || string(dst[1]) != pack([]int64{1, -100}) {
		t.Errorf("at a length of 2 the labels are %v, after %v allocations", dst[1], allocs)
	}
}

func TestATensorThatMayBeTheLabelsIsNotPassedOver(t *testing.T) {
	lm, own, mask := languageModel(5, 3), rows(ir.I64, unpadded...), rows(ir.I64, paddingMask...)
	byDefault := [][]float64{paddedTokens, paddedTokens}
	var files []file
	for _, name := range []string{"label", "Labels", "lables", "target_ids", "y", "answers"} {
		content := withTokens(t, tensors{name: own})
		files = append(files,
			file{content: content, refusal: "add Options.Labels " + name + ", or to predict the tokens themselves, add Options.Labels ids"},
			file{content: content, options: Options{Labels: []string{name}}, want: [][]float64{paddedTokens, unpadded}},
			file{content: content, options: Options{Labels: []string{"ids"}}, want: byDefault})
	}
	files = append(files,
		file{content: withTokens(t, tensors{"targets": rows(ir.I64, 2, 0, 3, 4)}), refusal: "Options.Labels targets"},
		file{content: withTokens(t, tensors{"attn_mask": mask}), refusal: "Options.Names attention_mask=attn_mask"},
		file{content: withTokens(t, tensors{maskInput: mask, "loss_mask": mask}), refusal: "may say which tokens count"},
		file{want: byDefault, content: withTokens(t, tensors{
			"token_type_ids": mask, "position_ids": rows(ir.I64, 0, 1, 2, 0, 1, 2), "special_tokens_mask": mask, "id": rows(ir.I64, 0, 1),
			"lengths": ir.TensorOf(ir.TypeOf(ir.I64, 2), 2, 2), "scores": rows(ir.F32, 0.5, 1, 2, 0, 1, 2), "offsets": rows(ir.I64, 0, 4, 9, 0, 3, 7),
			"original": rows(ir.I32, paddedTokens...),
		})})
	for _, f := range files {
		f.name, f.inputs = "a", lm
		f.check(t)
	}
}
