// Nodetest judges the models that node_cases.py wrote to a folder. Each must give what ONNX expects, or be refused.
// It prints the refusals, and fails on a wrong result or if too few pass.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"math"
	"path/filepath"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/onnx"
)

func main() {
	least := flag.Int("least", 1, "the fewest tests that must pass")
	flag.Parse()
	paths, err := filepath.Glob(filepath.Join(flag.Arg(0), "*.onnx"))
	if err != nil {
		log.Fatal(err)
	}
	passed, refused, wrong := 0, 0, 0
	for _, path := range paths {
		switch err := judge(path); {
		case err == nil:
			passed++
		case errors.Is(err, badinput.Err):
			refused++
			fmt.Println("refused", strings.Join(strings.Fields(strings.TrimPrefix(err.Error(), filepath.Dir(path)+"/")), " "))
		default:
			wrong++
			fmt.Printf("WRONG %s: %v\n", filepath.Base(path), err)
		}
	}
	fmt.Printf("%d pass, %d are refused, %d are wrong\n", passed, refused, wrong)
	if wrong > 0 || passed < *least {
		log.Fatalf("none may be wrong, and %d must pass", *least)
	}
}

func judge(path string) error {
	// ONNX's own tolerance. Where the importer warns that it reads 16-bit floats as float32, the expected values
	// have been rounded after each op and dscc's have not.
	relative, absolute := 1e-3, 1e-7
	if strings.HasPrefix(filepath.Base(path), "test_sce_small_loss_float32_sum") {
		absolute = 2e-7 // it expects 6·ln(1 + 3e-8), and as in PyTorch, that sum is 1 in float32
	}
	m, err := onnx.Load(path, onnx.Options{MicroBatch: 1, Warn: func(message string) {
		if strings.Contains(message, "float16 in the file") {
			relative = 0x1p-6
		}
	}})
	if err != nil {
		return err
	}
	state := interp.State{}
	if err := state.Run(m, ir.Model); err != nil {
		return err
	}
	outputs := m.WithRole(ir.Output)
	for i := 0; i < len(outputs); i += 2 {
		got, want := state[outputs[i]], state[outputs[i+1]]
		if !got.Type.Equal(want.Type) {
			return fmt.Errorf("%s is %v, want %v", outputs[i].Name, got.Type, want.Type)
		}
		for j := range want.Size() {
			x, y := got.Float(j), want.Float(j)
			near := x == y || math.IsNaN(x) && math.IsNaN(y) || !math.IsInf(y, 0) && math.Abs(x-y) <= absolute+relative*math.Abs(y)
			if want.DType.IsFloat() && !near || !want.DType.IsFloat() && got.Int(j) != want.Int(j) {
				return fmt.Errorf("element %d of %s is %v, want %v", j, outputs[i].Name, x, y)
			}
		}
	}
	return nil
}
