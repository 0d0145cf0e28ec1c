package data

import (
	"bytes"
	"errors"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/ir"
)

type tensors = map[string]*ir.Tensor

func encode(t *testing.T, content tensors) string {
	t.Helper()
	var out bytes.Buffer
	if err := safetensors.Write(&out, content); err != nil {
		t.Fatal(err)
	}
	return out.String()
}

func bind(t *testing.T, content string, inputs ...program.Tensor) (*Set, error) {
	t.Helper()
	return bindFile(t, "samples", content, Options{}, inputs...)
}

func bindFile(t *testing.T, name, content string, o Options, inputs ...program.Tensor) (*Set, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(content), 0o666); err != nil {
		t.Fatal(err)
	}
	source, err := OpenWith(path, o)
	if err != nil {
		return nil, err
	}
	t.Cleanup(func() { _ = source.Close() })
	return source.Bind(inputs)
}

func input(name string, dtype ir.DType, shape ...int) program.Tensor {
	return program.Tensor{Role: ir.Input, Name: name, Type: ir.TypeOf(dtype, shape...)}
}

func languageModel(vocabulary, length int) []program.Tensor {
	ids, labels := input("ids", ir.I32, 2, length), input("labels", ir.I64, 2, length)
	ids.Limit, labels.Limit, labels.Labels, labels.Default = vocabulary, vocabulary, true, "ids"
	return []program.Tensor{ids, labels}
}

func TestFill(t *testing.T) {
	ids := ir.TensorOf(ir.TypeOf(ir.I64, 2, 2), 1, 2, 3, 4)
	for name, test := range map[string]struct {
		content string
		inputs  []program.Tensor
		want    [][]float64
		unused  []string
	}{
		"text": {content: "abéz", inputs: languageModel(256, 2), want: [][]float64{{97, 98, 0xc3, 0xa9}, {97, 98, 0xc3, 0xa9}}},
		"default labels": {content: encode(t, tensors{"ids": ids, "token_type_ids": ids}), inputs: languageModel(5, 2),
			want: [][]float64{{1, 2, 3, 4}, {1, 2, 3, 4}}, unused: []string{"token_type_ids"}},
		"own labels": {content: encode(t, tensors{"ids": ids, "labels": ir.TensorOf(ir.TypeOf(ir.I32, 2, 2, 1), 0, -100, 4, 3)}),
			inputs: languageModel(5, 2), want: [][]float64{{1, 2, 3, 4}, {0, -100, 4, 3}}},
		"floats": {
			content: encode(t, tensors{"x": ir.TensorOf(ir.TypeOf(ir.F64, 2), 0.1, math.Inf(-1)), "labels": ir.TensorOf(ir.TypeOf(ir.F16, 2), 0.5, 2)}),
			inputs:  []program.Tensor{input("x", ir.F32, 2), input("labels", ir.F32, 2, 1)},
			want:    [][]float64{{float64(float32(0.1)), math.Inf(-1)}, {0.5, 2}},
		},
		"masks": {
			content: encode(t, tensors{"a": ir.TensorOf(ir.TypeOf(ir.Bool, 2), 1, 0), "b": ir.TensorOf(ir.TypeOf(ir.I64, 2), 0, 1)}),
			inputs:  []program.Tensor{input("a", ir.F32, 2), input("b", ir.Bool, 2)}, want: [][]float64{{1, 0}, {0, 1}},
		},
	} {
		t.Run(name, func(t *testing.T) {
			set, err := bind(t, test.content, test.inputs...)
			if err != nil {
				t.Fatal(err)
			}
			loader, err := set.Loader(program.Settings{Ranks: 1, MicroBatch: 2, Accumulation: 1}, 0, Order{})
			if err != nil {
				t.Fatal(err)
			}
			a, b := ir.NewTensor(test.inputs[0].Type), ir.NewTensor(test.inputs[1].Type)
			dst := [][]byte{a.Data, b.Data}
			if allocs := testing.AllocsPerRun(10, func() { fill(t, loader, test.inputs, dst) }); allocs > 0 {
				t.Errorf("Fill allocates %v times", allocs)
			}
			if diff := cmp.Diff(test.want, [][]float64{a.Floats(), b.Floats()}); diff != "" {
				t.Errorf("(-want +got):\n%s", diff)
			}
			if set.Len() != 2 || !slices.Equal(set.Unused(), test.unused) {
				t.Errorf("%d samples, and %q unused", set.Len(), set.Unused())
			}
		})
	}
}

func TestRefusals(t *testing.T) {
	ints := func(values ...int) *ir.Tensor { return ir.TensorOf(ir.TypeOf(ir.I64, len(values)/2, 2), values...) }
	lm, image := languageModel(128, 2), []program.Tensor{input("x", ir.F32, 2, 2, 2)}
	target := input("labels", ir.F32, 2)
	target.LossOnly = true
	whole, noise := encode(t, tensors{"ids": ints(1, 2)}), make([]byte, 4096)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	for _, test := range []struct {
		content string
		inputs  []program.Tensor
		want    string
	}{
		{encode(t, tensors{"tokens": ints(1, 2)}), lm, `no tensor "ids", i32[samples,2]; the file has "tokens"`},
		{encode(t, tensors{"ids": ints(1, 2, 3, 128)}), lm, `tensor "ids", sample 1, position 1 is 128, but input "ids" takes 0 to 127`},
		{encode(t, tensors{"ids": ints(-100, 2)}), lm, "sample 0, position 0 is -100"},
		{encode(t, tensors{"ids": ints(1, 2), "labels": ints(1, -1)}), lm, `is -1, but input "labels" takes 0 to 127, or -100`},
		{encode(t, tensors{"ids": ints(1, 2), "labels": ints(1, 2, 3, 4)}), lm, `"labels" has 2 samples, but tensor "ids" has 1`},
		{encode(t, tensors{"ids": ints()}), lm, "no samples"},
		{encode(t, tensors{"ids": ir.NewTensor(ir.TypeOf(ir.I64))}), lm, `is i64[], but input "ids" needs i32[samples,2]`},
		{encode(t, tensors{"ids": ir.NewTensor(ir.TypeOf(ir.I64, 4, 2, 1))}), lm, "save it in that shape"},
		{encode(t, tensors{"ids": ir.TensorOf(ir.TypeOf(ir.F32, 1, 2), 1, 2.5)}), lm, `is 2.5, but input "ids" takes whole numbers`},
		{encode(t, tensors{"x": ir.TensorOf(ir.TypeOf(ir.I32, 1, 2, 2), 1<<24+1)}), image, "is 16777217, which input"},
		{encode(t, tensors{"n": ints(1, 1<<31)}), []program.Tensor{input("n", ir.I32, 2, 2)}, "is 2147483648"},
		{encode(t, tensors{"n": ints(1, 2)}), []program.Tensor{input("n", ir.Bool, 2, 2)}, "takes 0 to 1"},
		{encode(t, tensors{"x": ir.TensorOf(ir.TypeOf(ir.F32, 1, 2, 2), 0, 0, math.NaN(), 0)}), image, "sample 0, position [1,0] is NaN"},
		{encode(t, tensors{"x": ir.TensorOf(ir.TypeOf(ir.F64, 1, 2, 2), -1e300)}), image, "is -1e+300"},
		{whole[:len(whole)-1], lm, "cut short"},
		{whole[:5], lm, "neither text nor"},
		{"garbage!" + whole[8:], lm, "neither text nor"},
		{strings.ReplaceAll(string(noise), "\x00", "0"), lm, "neither text nor"},
		{"\x93NUMPY\x01\x00", lm, "NumPy"},
		{"PK\x03\x04", lm, "zip"},
		{"PAR1\x15\x04", lm, "Parquet"},
		{"\xff\xfea\x00", lm, "UTF-8"},
		{"", lm, "empty"},
		{"a", languageModel(256, 2), "has 1 bytes, and one sample takes 2"},
		{encode(t, tensors{"labels": ir.TensorOf(ir.TypeOf(ir.F32, 1), math.Inf(-1))}), []program.Tensor{target}, "sample 0 is -Inf"},
		{"some text", image, `this one needs "x" as f32[samples,2,2]`},
		{"some text", []program.Tensor{lm[0], input("labels", ir.I64, 2)}, "text can feed only"},
	} {
		_, err := bind(t, test.content, test.inputs...)
		if !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), "samples: ") || !strings.Contains(err.Error(), test.want) {
			t.Errorf("got %v\nwant bad input with %s", err, test.want)
		}
	}
}

// numbered is a set in which sample i holds i.
func numbered(t *testing.T, n int) *Set {
	t.Helper()
	set, err := bind(t, encode(t, tensors{"i": ir.TensorOf(ir.TypeOf(ir.I64, n), ir.AxisRange(0, n)...)}), input("i", ir.I64, 1))
	if err != nil {
		t.Fatal(err)
	}
	return set
}

// epoch lists the real samples of each step, rank after rank.
func epoch(t *testing.T, set *Set, s program.Settings, o Order, number int) (steps [][]int) {
	t.Helper()
	for rank := range s.Ranks {
		loader, err := set.Loader(s, rank, o)
		if err != nil {
			t.Fatal(err)
		}
		if rank == 0 {
			steps = make([][]int, loader.StepsPerEpoch())
		}
		for step := range steps {
			for micro := range s.Accumulation {
				dst := ir.TensorOf(ir.TypeOf(ir.I64, s.MicroBatch), slices.Repeat([]int{-1}, s.MicroBatch)...)
				batch := loader.Batches(number*len(steps) + step)(micro)
				for row := range fill(t, batch.(*Loader), []program.Tensor{set.feeds[0].in}, [][]byte{dst.Data}) {
					steps[step] = append(steps[step], int(dst.Int(row)))
				}
				if slices.Contains(dst.Floats(), -1) {
					t.Errorf("step %d leaves a row unwritten", step)
				}
			}
		}
	}
	return steps
}

func TestShortLastBatch(t *testing.T) {
	set, s := numbered(t, 11), program.Settings{Ranks: 2, MicroBatch: 2, Accumulation: 2, Padding: true}
	want := [][]int{{0, 1, 2, 3, 4, 5, 6, 7}, {8, 9, 10}}
	if got := epoch(t, set, s, Order{}, 1); !cmp.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	if got := epoch(t, set, s, Order{DropLast: true}, 1); !cmp.Equal(got, want[:1]) {
		t.Errorf("with DropLast: got %v, want %v", got, want[:1])
	}
	if _, err := numbered(t, 7).Loader(s, 0, Order{DropLast: true}); !errors.Is(err, badinput.Err) {
		t.Errorf("an epoch with no step gave %v", err)
	}
	s.Padding = false
	if _, err := set.Loader(s, 0, Order{}); !errors.Is(err, badinput.Err) {
		t.Errorf("a short batch for a program that cannot pad gave %v", err)
	}
}

func TestShuffle(t *testing.T) {
	set, o := numbered(t, 100), Order{Shuffle: true, Seed: 7}
	one := program.Settings{Ranks: 1, MicroBatch: 12, Accumulation: 1, Padding: true}
	three := program.Settings{Ranks: 3, MicroBatch: 2, Accumulation: 2, Padding: true}
	first := epoch(t, set, one, o, 0)
	if !cmp.Equal(first, epoch(t, set, three, o, 0)) {
		t.Error("the order depends on the world size")
	}
	if cmp.Equal(first, epoch(t, set, one, o, 1)) || cmp.Equal(first, epoch(t, set, one, Order{Shuffle: true, Seed: 8}, 0)) {
		t.Error("the order does not depend on the epoch and the seed")
	}
}

func TestPermutationTakesEachSampleOnce(t *testing.T) {
	for _, n := range []int{1, 2, 3, 63, 64, 65, 257, 5000} {
		p, order := newPermutation(n, 1, n), make([]int, n)
		for i := range order {
			order[i] = p.at(i)
		}
		if slices.Sort(order); !slices.Equal(order, ir.AxisRange(0, n)) {
			t.Errorf("%d samples are not permuted", n)
		}
	}
}

func TestPermutationIsUniform(t *testing.T) {
	const orders, each = 24, 500
	counts := map[[4]int]float64{}
	for epoch := range orders * each {
		p := newPermutation(4, 0, epoch)
		counts[[4]int{p.at(0), p.at(1), p.at(2), p.at(3)}]++
	}
	chiSquared := 0.0
	for _, count := range counts {
		chiSquared += (count - each) * (count - each) / each
	}
	// A fair shuffle is past 49.7 once in a thousand seeds.
	if len(counts) != orders || chiSquared > 49.7 {
		t.Errorf("%d orders, with χ² = %.1f", len(counts), chiSquared)
	}
}
