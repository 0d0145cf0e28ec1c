package driver

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	goruntime "runtime"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime/data"
)

// sparse writes a file that begins with some text, and takes no room on the disk.
func sparse(t *testing.T, name, head string, size int) string {
	path := filepath.Join(t.TempDir(), name)
	check(t, os.WriteFile(path, []byte(head), 0o666))
	check(t, os.Truncate(path, int64(max(size, len(head)))))
	return path
}

func TestLimitsAreMetBeforeAllocating(t *testing.T) {
	const model = `dscc 1
input @x : f32[8,64]
param @w : f32[] = 1
constant @c : f32[%s]
output @y : f32[]
func @model {
  %%c = load constant @c
  %%w = load param @w
  %%p = mul %%c, %%w
  %%s = reduce_sum %%p axes=[0,1]
  %%y = reshape %%s : f32[]
  store output @y %%y
}`
	run := func(path string, job Job) func() error {
		return func() error {
			p, err := Load(path, job)
			if err == nil {
				err = p.Run(t.Context(), RunOptions{}, doNothing)
			}
			return err
		}
	}
	var globals strings.Builder
	for i := range ir.MaxGlobals + 1 {
		fmt.Fprintf(&globals, "param @p%d : f32[]\n", i)
	}
	const mlp = "../../testdata/models/mlp.onnx"
	table := sparse(t, "a.csv", "a,b\n", 3<<30)
	for phrase, refused := range map[string]func() error{
		"bytes, over the limit of 2147483648 for IR text": run(sparse(t, "a.ir", "dscc 1"+strings.Repeat("\n", 512), 3<<30), Job{}),
		"lines, over the limit":                           run(sparse(t, "a.ir", "dscc 1"+strings.Repeat("\n", 1<<22+1), 0), Job{}),
		"globals, over the limit":                         run(sparse(t, "a.ir", "dscc 1\n"+globals.String(), 0), Job{}),
		"over the limit of 1099511627776 elements":        run(sparse(t, "a.ir", fmt.Sprintf(model, "1048576,1048577"), 0), Job{}),
		"this machine has":                                run(sparse(t, "a.ir", fmt.Sprintf(model, "1048576,1048576"), 0), Job{}),
		"for a config":                                    run(mlp, Job{Config: sparse(t, "ds.json", "{", 3<<30)}),
		"from 1 to 65536":                                 run(mlp, Job{Ranks: 65537}),
		"the limit is 1048576":                            run(mlp, Job{Loss: passes.CrossEntropy, Set: []string{"gradient_accumulation_steps=2000000"}}),
		"for a table":                                     func() error { _, err := data.Open(table); return err },
	} {
		var before, after goruntime.MemStats
		goruntime.ReadMemStats(&before)
		err := refused()
		goruntime.ReadMemStats(&after)
		if spent := after.TotalAlloc - before.TotalAlloc; !errors.Is(err, ErrBadInput) || !strings.Contains(err.Error(), phrase) || spent > 64<<20 {
			t.Errorf("got %v after allocating %d bytes; want bad input that says %q", err, spent, phrase)
		}
	}
}

// FuzzCompile holds the passes to this: whatever IR text the parser accepts compiles, or is refused as bad input.
func FuzzCompile(f *testing.F) {
	paths, _ := filepath.Glob("../../golden/models/*.ir")
	for i, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			f.Fatal(err)
		}
		f.Add(string(text), uint8(i))
	}
	sets := []string{"gradient_clipping=1", "zero_optimization.stage=3", "bf16.enabled=true", "pipeline.stages=2"}
	losses := []passes.Loss{passes.CrossEntropy, passes.MSE, passes.LossInGraph, passes.NoLoss}
	f.Fuzz(func(t *testing.T, text string, choice uint8) {
		m, err := ir.Parse(text)
		if err != nil {
			return
		}
		job := Job{Ranks: 2, Set: sets[choice%4:][:1], Loss: losses[choice/4%4]}
		if _, err := Compile(m, job); err != nil && !errors.Is(err, ErrBadInput) {
			t.Fatal(err)
		}
	})
}
