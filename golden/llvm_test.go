package golden

import (
	"fmt"
	"testing"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/target"
)

// No LLVM runs here: the text is what dscc hands to llc.
func TestLLVM(t *testing.T) {
	eachArchive(t, "llvm/*.txtar", func(a *archive) {
		m, names := a.parse(a.input("kernel.ir")), a.named(".ll")
		if len(names) == 0 {
			a.Fatal("name a target with an empty file, such as avx2.ll")
		}
		for _, name := range names {
			if name == "cpu" {
				a.Fatal("the host differs among machines; name a fixed target")
			}
			to, err := target.Parse(name)
			a.check(err)
			code, err := codegen.Generate(m, to)
			a.check(err)
			launches := ""
			for _, k := range code.Kernels {
				launches += fmt.Sprintf("; %s: tasks=%d threads=%d scratch=%d\n", k.Name, k.Tasks, k.Threads, k.Scratch+k.Shared)
			}
			a.output(name+".ll", launches+code.Units[0])
		}
	})
}
