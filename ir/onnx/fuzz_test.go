package onnx_test

import (
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/ir/onnx"
)

func readModel(t testing.TB, name string) []byte {
	t.Helper()
	data, err := os.ReadFile(models + name)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

// smallModels has every op and feature, and no weights to soak up mutations.
func smallModels() []message {
	all := []message{twoInputs, withFunction, optimizedMLP, external("location", "w.data", "offset", "3")}
	for _, c := range opCases {
		all = append(all, c.model())
	}
	return all
}

// survives checks that data is either refused or becomes valid IR. A panic fails the test.
func survives(t *testing.T, folder string, data []byte) {
	t.Helper()
	if m, err := onnx.Convert(data, folder, single); err == nil {
		if err := m.Verify(); err != nil {
			t.Fatalf("%q gives invalid IR: %v", data, err)
		}
	}
}

func TestTruncatedModelsAreRefused(t *testing.T) {
	folder := t.TempDir()
	for _, data := range [][]byte{optimizedMLP, readModel(t, "mlp.onnx"), readModel(t, "encoder.onnx")} {
		for cut := 1; cut <= len(data); cut += 1 + cut/500 {
			if _, err := onnx.Convert(data[:len(data)-cut], folder, single); err == nil {
				t.Fatalf("a model of %d bytes loads without its last %d", len(data), cut)
			}
		}
	}
}

func TestMutatedModels(t *testing.T) {
	random, folder := rand.New(rand.NewPCG(1, 2)), t.TempDir()
	for _, original := range append(smallModels(), readModel(t, "encoder.onnx")) {
		for range 200 {
			data := slices.Clone(original)
			for range 1 + random.IntN(2) {
				at := random.IntN(len(data))
				data[at] = []byte{0, 1, 0xff, data[at] + 1, data[at] - 1, byte(random.Uint32())}[random.IntN(6)]
			}
			survives(t, folder, data)
		}
	}
}

// Byte mutations seldom give an op well-formed operands of the wrong rank or type, so this does.
func TestOpsOnArbitraryOperands(t *testing.T) {
	random, folder := rand.New(rand.NewPCG(3, 4)), t.TempDir()
	pool := []string{"_"}
	for name := range operands {
		pool = append(pool, name)
	}
	slices.Sort(pool)
	for _, c := range opCases {
		for range 100 {
			survives(t, folder, c.withOperands(func(name string) string {
				if random.IntN(2) == 0 {
					return name
				}
				return pool[random.IntN(len(pool))]
			}).model())
		}
	}
}

func FuzzConvert(f *testing.F) {
	for _, m := range smallModels() {
		f.Add(m)
	}
	folder := f.TempDir()
	f.Fuzz(func(t *testing.T, data []byte) { survives(t, folder, data) })
}

func (c opCase) withOperands(replace func(string) string) opCase {
	words := strings.Fields(c.nodes)
	for i, word := range words {
		if operands[word] != nil {
			words[i] = replace(word)
		}
	}
	c.nodes = strings.Join(words, " ")
	return c
}
