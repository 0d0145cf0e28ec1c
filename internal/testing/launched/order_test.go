package launched

import (
	"fmt"
	"math"
	"testing"

	"github.com/dscc-dev/dscc/internal/store/weightfile"
	"github.com/dscc-dev/dscc/ir"
)

// With this setting, four ranks add as more than eight do by default.
func TestTheLibrarysOrderIsNearRankOrderAndRepeats(t *testing.T) {
	needLaunchers(t)
	t.Setenv("DSCC_MPI_ORDERED_RANKS", "0")
	dir := t.TempDir()
	train := func(launcher, as string) map[string]ir.Source {
		succeed(t, words(launcher, binary, "train", gpt2, "--ranks 4 --steps 2 --set optimizer.type=SGD --set optimizer.params.lr=0.1 --save", dir+"/"+as)...)
		return must(weightfile.Open(dir+"/"+as, nil)).Tensors
	}
	local := train("", "local")
	eachLibrary(t, func(t *testing.T, mpirun string) {
		first, worst := train(mpirun+" -n 4", mpirun), 0.0
		for name, source := range local {
			got := must(ir.ReadAll(first[name]))
			for i, want := range must(ir.ReadAll(source)).Floats() {
				worst = max(worst, math.Abs(got.Float(i)-want))
			}
		}
		if !(0 < worst && worst < 1e-6) {
			t.Errorf("the weights are up to %v from those of local ranks; want rounding, and no more", worst)
		}
		train(mpirun+" -n 4", fmt.Sprint(mpirun, ".again"))
		wantSameFile(t, dir+"/"+mpirun, dir+"/"+mpirun+".again")
	})
}
