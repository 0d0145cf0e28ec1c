package golden

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
)

const refusal = "refuse_"

func isRefusal(path string) bool { return strings.HasPrefix(filepath.Base(path), refusal) }

func TestPasses(t *testing.T) {
	eachArchive(t, "passes/*/*.txtar", func(a *archive) {
		j := a.readJob()
		warnings, before := "", j.module.Clone()
		j.Warn = func(message string) { warnings += message + "\n" }
		j.After = func(pass string, after *ir.Module) {
			a.checkRoundTrip(after)
			if err := sameMeaning(pass, before, after); err != nil {
				a.Errorf("%s changed what the program computes: %v", pass, err)
			}
			before = after.Clone()
		}
		p, err := j.compile()
		if warnings != "" {
			a.output("warnings", warnings)
		}
		if isRefusal(a.path) {
			if !errors.Is(err, badinput.Err) {
				a.Fatalf("want a refusal, got the error %v", err)
			}
			a.output("error", err.Error())
			return
		}
		a.check(err)
		for _, name := range j.show {
			if !slices.ContainsFunc(j.module.Parts(), func(m *ir.Module) bool { return m.Func(name) != nil }) {
				a.Fatalf("there is no function @%s to show", name)
			}
		}
		if j.last() == "memory" {
			a.output("program", listing(p, j.module.Kernels, j.shows))
		} else if j.show != nil {
			a.output("after.ir", excerpt(j.module, j.shows))
		} else {
			a.output("after.ir", j.module.String())
		}
	})
}

// excerpt prints some functions of m, after the kernels that they call. Of a pipeline it prints the schedules too.
func excerpt(m *ir.Module, shows func(function string) bool) string {
	var texts []string
	for i, stage := range m.Stages {
		texts = append(texts, fmt.Sprintf("stage %d\n", i), excerpt(stage, shows))
	}
	shown := map[*ir.Func]bool{}
	for _, f := range m.Funcs {
		if shown[f] = shows(f.Name); shown[f] {
			for _, v := range f.Values {
				shown[v.Kernel] = true
			}
		}
	}
	for _, f := range slices.Concat(m.Kernels, m.Funcs) {
		if shown[f] {
			texts = append(texts, f.String())
		}
	}
	for _, s := range m.Schedules {
		texts = append(texts, s.String())
	}
	return strings.Join(texts, "\n")
}

func TestEveryPassHasAnArchive(t *testing.T) {
	for _, pass := range passes.Names() {
		paths, _ := filepath.Glob(filepath.Join("passes", pass, "*.txtar"))
		if len(slices.DeleteFunc(paths, isRefusal)) == 0 {
			t.Errorf("no archive shows what %s does; add one to passes/%[1]s", pass)
		}
	}
}

// This refusal has no archive because it takes thousands of the largest tensors there are.
func TestMemoryRefusesAnArenaPastItsLimit(t *testing.T) {
	m := &ir.Module{}
	for i := range 1<<13 + 1 {
		m.Globals = append(m.Globals, &ir.Global{Role: ir.Buffer, Name: fmt.Sprint(i), Type: ir.TypeOf(ir.I64, ir.MaxElements)})
	}
	_, err := passes.RunOnly(m, passes.Job{}, "memory")
	if !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), "use a smaller model or micro-batch") {
		t.Errorf("got %v", err)
	}
}
