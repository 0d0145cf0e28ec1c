package runtime

import (
	"testing"

	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/store/checkpoint"
	"github.com/dscc-dev/dscc/ir"
)

// The first release stored a stage's histories under these names, and said nothing of its layers.
func TestAHistoryIsKeptUnlessItsStageHadOtherLayers(t *testing.T) {
	whole := &program.Program{Stages: []*program.Program{{Modules: []string{"h.0"}}, {Modules: []string{"h.1"}}}}
	if name := historyName(whole, 1, &program.Tensor{Name: "input.0"}); name != "stage.1.of.2/input.0" {
		t.Errorf("the history is stored as %q", name)
	}
	e := &Engine{group: local.New(1, local.Options{})[0], program: &program.Program{Settings: program.Settings{Ranks: 1}}}
	own := checkpoint.Tensor{Role: ir.Scaling, Copies: 1, Stride: 1, Layers: layersOf(whole.Stages[1])}
	for layers, kept := range map[uint32]bool{0: true, own.Layers: true, layersOf(whole.Stages[0]): false} {
		saved := own
		if saved.Layers = layers; (e.sourceCopies(&own, &saved) != nil) != kept {
			t.Errorf("with layers %08x saved, and %08x now: want kept to be %v", layers, own.Layers, kept)
		}
	}
}
