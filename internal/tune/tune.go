// Package tune improves on the cost model's schedules, by timing their neighbours on this machine's CPU or on one of its GPUs.
// No schedule that it tries should change a bit of a kernel's results, and it keeps none that does.
package tune

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/toolchain"
	"github.com/dscc-dev/dscc/ir"
)

const (
	minWork  = 1 << 24 // a smaller kernel's time is mostly that of fetching its operands, or of its launch
	maxMoves = 3
)

// Device is where kernels are timed: the [CPU], or a [GPU].
type Device interface {
	// String names all that the times depend on, beside the code.
	String() string
	// Run gives each candidate of a race its time, or its failure. Only what is no candidate's fault is an error.
	Run(ctx context.Context, r *Race) error
}

// Tuner finds schedules for a target that its device runs.
type Tuner struct {
	Target     target.Target
	Device     Device
	Warn       func(message string)  // hears of each candidate that fails
	OnProgress func(done, total int) // may be nil
}

// errUntimed means that a kernel's own schedule did not run, so that there was nothing to compare with.
var errUntimed = errors.New("it keeps its schedule, which could not be timed")

// Schedules returns the fastest that it finds for each large kernel, starting from those that kernels record.
//
// Winners are kept in the cache, by kernel, device and LLVM release. Processes that share the cache tune one at a time,
// so the ranks of a job do not disturb each other's timings, and all take the winners of the first.
func (t Tuner) Schedules(ctx context.Context, m *ir.Module, kernels []program.Kernel) (codegen.Schedules, error) {
	llvm, err := toolchain.Find(t.Target)
	if err != nil {
		return nil, err
	}
	cache, err := toolchain.CacheDir()
	if err != nil {
		return nil, err
	}
	lock, err := atomicfile.Lock(ctx, filepath.Join(cache, "dscc-tuning"), func() {})
	if err != nil {
		return nil, err
	}
	defer lock.Close()

	var large []int
	for i, k := range kernels {
		if !k.Host && k.Work >= minWork && len(codegen.Neighbours(m.Kernels[i], t.Target, k.Schedule)) > 0 {
			large = append(large, i)
		}
	}
	winners := codegen.Schedules{}
	for done, i := range large {
		kernel := m.Kernels[i]
		switch winner, err := t.recall(ctx, llvm, kernel, kernels[i].Schedule); {
		case errors.Is(err, errUntimed):
			t.Warn(fmt.Sprintf("tuning %s: %v", kernel.Name, err))
		case err != nil:
			return nil, fmt.Errorf("tuning %s: %w", kernel.Name, err)
		default:
			winners[kernel.Name] = winner
		}
		if t.OnProgress != nil {
			t.OnProgress(done+1, len(large))
		}
	}
	return winners, nil
}

// recall takes a kernel's winner from the cache, or else finds it.
func (t Tuner) recall(ctx context.Context, llvm *toolchain.LLVM, kernel *ir.Func, start program.KernelSchedule) (winner program.KernelSchedule, err error) {
	text, err := llvm.Remember(fmt.Sprintf("%s\n%#v\n%s\n%+v", kernel.Clone(""), t.Target, t.Device, start), func() ([]byte, error) {
		best, err := t.climb(ctx, llvm, kernel, start)
		if err != nil {
			return nil, err
		}
		return json.Marshal(best)
	})
	if err == nil {
		err = json.Unmarshal(text, &winner)
	}
	return winner, err
}

// climb moves to the fastest neighbour for as long as that is clearly faster.
func (t Tuner) climb(ctx context.Context, llvm *toolchain.LLVM, kernel *ir.Func, best program.KernelSchedule) (program.KernelSchedule, error) {
	tried := map[program.KernelSchedule]bool{best: true}
	for range maxMoves {
		field := []program.KernelSchedule{best}
		for _, s := range codegen.Neighbours(kernel, t.Target, best) {
			if !tried[s] {
				field, tried[s] = append(field, s), true
			}
		}
		if len(field) == 1 {
			break
		}
		race, err := Compile(ctx, llvm, kernel, t.Target, field)
		if err == nil {
			err = t.Device.Run(ctx, race)
		}
		if err != nil {
			return best, err
		}
		for i, c := range race.Candidates {
			if c.Failure != "" && i == 0 {
				return best, fmt.Errorf("%w: %s", errUntimed, c.Failure)
			} else if c.Failure != "" {
				t.Warn(fmt.Sprintf("tuning %s: the schedule with %s is left out: %s", kernel.Name, Changes(best, field[i]), c.Failure))
			}
		}
		winner := race.Winner()
		if best = field[winner]; winner == 0 {
			break
		}
	}
	return best, nil
}
