package golden

import (
	"testing"

	"github.com/dscc-dev/dscc/ir"
)

func TestMalformedIR(t *testing.T) {
	eachArchive(t, "malformed/*.txtar", func(a *archive) {
		for _, name := range a.named(".ir") {
			if _, err := ir.Parse(a.input(name + ".ir")); err == nil {
				a.Errorf("%s.ir was accepted", name)
			} else {
				a.output(name+".error", err.Error())
			}
		}
	})
}
