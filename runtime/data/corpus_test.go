package data

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/testing/tinytext"
	"github.com/dscc-dev/dscc/ir"
)

func decoderInputs(batch, length int, names ...string) (inputs []program.Tensor) {
	for _, name := range append([]string{"input_ids", "labels"}, names...) {
		inputs = append(inputs, input(name, ir.I64, batch, length))
	}
	return inputs
}

func TestPackedSamplesHaveTheirOwnPositionsAndLabels(t *testing.T) {
	inputs := decoderInputs(2, 8, "position_ids")
	o := Options{Text: TextOptions{Model: tinytext.Decoder(t, ""), MaxLength: 8, Packing: true}}
	content := `{"text":"A"} {"text":"BBBB"} {"text":"CC"}`
	set, err := bindFile(t, "samples", content, o, inputs...)
	if err != nil {
		t.Fatal(err)
	}
	want := [][]float64{
		{1, 'A', 2, 1, 'C', 'C', 2, 0, 1, 'B', 'B', 'B', 'B', 2, 0, 0},
		{-100, 'A', 2, -100, 'C', 'C', 2, -100, -100, 'B', 'B', 'B', 'B', 2, -100, -100},
		{0, 1, 2, 0, 1, 2, 3, 0, 0, 1, 2, 3, 4, 5, 0, 0},
	}
	if got := firstBatch(t, set, inputs); !slices.EqualFunc(got, want, slices.Equal) || set.Samples(set.Len()) != 3 {
		t.Errorf("%d samples give %v", set.Samples(set.Len()), got)
	}
	small := decoderInputs(2, 8, "position_ids")
	small[0].Limit = 'C'
	for phrase, inputs := range map[string][]program.Tensor{
		"see each other": inputs[:2], "compiled for 6": decoderInputs(2, 6, "position_ids"), "own tokenizer": small,
		"cannot feed": decoderInputs(2, 8, "position_ids", "pixels"),
	} {
		if _, err := bindFile(t, "samples", content, o, inputs...); !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), phrase) {
			t.Errorf("got %v, want %q", err, phrase)
		}
	}
}

func TestStepsHaveSamplesOfLikeLengthOnAnyRanks(t *testing.T) {
	const samples, batch = 1203, 8
	dir, random := t.TempDir(), rand.New(rand.NewPCG(5, 6))
	var shards [2]string
	for i := range samples {
		shards[2*i/samples] += fmt.Sprintf(`{"text":"%04d%s"}`+"\n", i, strings.Repeat(".", min(int(30*random.ExpFloat64()), 240)))
	}
	for i, shard := range shards {
		if err := os.WriteFile(filepath.Join(dir, fmt.Sprint(i, ".jsonl")), []byte(shard), 0o666); err != nil {
			t.Fatal(err)
		}
	}
	source, err := OpenWith(filepath.Join(dir, "*.jsonl"), Options{Text: TextOptions{Model: tinytext.Decoder(t, "")}})
	if err != nil {
		t.Fatal(err)
	}
	defer source.Close()
	lengths := source.Lengths()
	// take returns the numbers that a step's texts begin with.
	take := func(ranks, micro int, o Order) (loader *Loader, take func(step int) []string) {
		inputs, loaders := decoderInputs(micro, slices.Max(lengths)), make([]*Loader, ranks)
		set, err := source.Bind(inputs)
		for rank := 0; rank < ranks && err == nil; rank++ {
			loaders[rank], err = set.Loader(program.Settings{Ranks: ranks, MicroBatch: micro, Accumulation: batch / ranks / micro, Padding: true}, rank, o)
		}
		if err != nil {
			t.Fatal(err)
		}
		ids, labels := ir.NewTensor(inputs[0].Type), ir.NewTensor(inputs[1].Type)
		return loaders[0], func(step int) (texts []string) {
			for _, l := range loaders {
				for m := range l.settings.Accumulation {
					n, _ := l.Batches(step)(m).Fill(inputs, [][]byte{ids.Data, labels.Data})
					for row := range n {
						digit := func(i int) rune { return rune(ids.Int(row*ids.Shape[1] + i)) }
						texts = append(texts, string([]rune{digit(1), digit(2), digit(3), digit(4)}))
					}
				}
			}
			return texts
		}
	}
	shuffled := Order{Shuffle: true, Seed: 7}
	loader, one := take(1, batch, shuffled)
	_, four := take(4, 1, shuffled)
	steps, seen, tokens, positions, changes, last := loader.StepsPerEpoch(), map[string]bool{}, 0, 0, 0, 0
	for step := range steps {
		for _, text := range one(step) {
			seen[text] = true
		}
		if back := 2*steps - 1 - step; step%10 == 0 && !slices.Equal(one(back), four(back)) {
			t.Fatalf("step %d is %v on one rank, and %v on four", back, one(back), four(back))
		}
		bucket, _ := slices.BinarySearch(lengths, loader.Longest(step, slices.Max(lengths)))
		tokens, positions = tokens+loader.Tokens(step), positions+batch*lengths[bucket]
		if bucket != last {
			changes, last = changes+1, bucket
		}
	}
	if len(seen) != samples || 10*tokens < 6*positions || changes < steps/3 || slices.Equal(one(3), one(steps+3)) {
		t.Errorf("at lengths %v, an epoch has %d samples, %d tokens in %d positions, and %d changes of length", lengths, len(seen), tokens, positions, changes)
	}
	if _, inOrder := take(2, 2, Order{}); !slices.Equal(inOrder(75)[:4], []string{"0600", "0601", "0602", "0603"}) {
		t.Errorf("without shuffling, step 75 has %v", inOrder(75))
	}
	if allocations := testing.AllocsPerRun(3, func() { loader.Tokens(0); loader.Tokens(100) }); allocations > 0 {
		t.Errorf("grouping allocates %v times", allocations)
	}
}

func TestTensorsNeedNoTokenizer(t *testing.T) {
	o := Options{Text: TextOptions{Model: "no such folder", HoldOut: AFew}}
	for name, content := range map[string]string{"a.safetensors": encode(t, tensors{"ids": ir.NewTensor(ir.TypeOf(ir.I64, 4, 2))}), "a.bin": "\x01\x00\x02\x01\x03\x00\x04\x00"} {
		if _, err := bindFile(t, name, content, o, languageModel(300, 2)...); err != nil {
			t.Error(err)
		}
	}
}
