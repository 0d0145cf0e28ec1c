// Package tune improves on the cost model's schedules for a CPU, by timing their neighbours on this machine.
// No schedule that it tries changes a bit of a kernel's results, and it checks that too.
package tune

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/toolchain"
	"github.com/dscc-dev/dscc/ir"
)

const (
	minWork  = 1 << 24 // a smaller kernel's time is mostly that of fetching its operands, which a trial cannot reproduce
	maxMoves = 3
	minGain  = 1.02 // less is noise
)

// Schedules returns the fastest that it finds for each large kernel, starting from those that kernels record.
// Winners are kept in the cache, by kernel, processor and LLVM release. onProgress may be nil.
func Schedules(ctx context.Context, m *ir.Module, kernels []program.Kernel, t target.Target, onProgress func(done, total int)) (codegen.Schedules, error) {
	llvm, err := toolchain.Find(t)
	if err != nil {
		return nil, err
	}
	var large []int
	for i, k := range kernels {
		if k.Work >= minWork && len(codegen.Neighbours(m.Kernels[i], t, k.Schedule)) > 0 {
			large = append(large, i)
		}
	}
	winners := codegen.Schedules{}
	for done, i := range large {
		kernel, start := m.Kernels[i], kernels[i].Schedule
		key := fmt.Sprintf("%s\n%#v\n%s\n%+v", kernel.Clone(""), t, target.Processor(), start)
		text, err := llvm.Remember(key, func() ([]byte, error) {
			best, err := climb(ctx, trial{kernel, t, llvm}, start)
			if err != nil {
				return nil, err
			}
			return json.Marshal(best)
		})
		var winner program.KernelSchedule
		if err == nil {
			err = json.Unmarshal(text, &winner)
		}
		if err != nil {
			return nil, fmt.Errorf("tuning %s: %w", kernel.Name, err)
		}
		if winners[kernel.Name] = winner; onProgress != nil {
			onProgress(done+1, len(large))
		}
	}
	return winners, nil
}

// climb moves to the fastest neighbour for as long as that is clearly faster.
func climb(ctx context.Context, t trial, best program.KernelSchedule) (program.KernelSchedule, error) {
	tried := map[program.KernelSchedule]bool{best: true}
	for range maxMoves {
		field := []program.KernelSchedule{best}
		for _, s := range codegen.Neighbours(t.kernel, t.target, best) {
			if !tried[s] {
				field, tried[s] = append(field, s), true
			}
		}
		seconds, err := t.race(ctx, field)
		if err != nil {
			return best, err
		}
		winner := 0
		for i := range field {
			if seconds[i]*minGain < seconds[0] && seconds[i] < seconds[winner] {
				winner = i
			}
		}
		if best = field[winner]; winner == 0 {
			break
		}
	}
	return best, nil
}
