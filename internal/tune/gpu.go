package tune

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"sync"
	"time"

	"github.com/dscc-dev/dscc/internal/device/cuda"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// GPU is one of this machine's cards. Each launch starts with the L2 cache full of other data, as in a step.
// A candidate's time is its median, since the card's clock is at its highest for whichever runs first.
//
// A kernel that faults or hangs ends a process's use of the driver. So if the program has called [Serve], a race runs in a copy
// of it, and the next copy goes on without that candidate. No other program is started again, as it might repeat anything
// that its packages do when they are initialised. There such a candidate is an error.
type GPU struct{ Card cuda.Card }

func (g GPU) String() string {
	return fmt.Sprint(g.Card.Name, g.Card.Processors, g.Card.DescribeDriver())
}

// workerVariable marks the copy. It reads a heat from its standard input, and writes it back when it has run it.
const workerVariable = "DSCC_TUNING_WORKER"

// heat is one attempt at a race.
type heat struct {
	Card     cuda.Card
	Race     *Race
	Finished bool
	spoilt   error // why the process can use the GPU no more
}

var serves bool

// Serve lets a [GPU] start copies of this program, whose main must call it first. In a copy it does not return.
func Serve() {
	if serves = true; os.Getenv(workerVariable) == "" {
		return
	}
	var h heat
	err := json.NewDecoder(os.Stdin).Decode(&h)
	if err == nil {
		err = h.run(context.Background())
	}
	if err == nil {
		err = json.NewEncoder(os.Stdout).Encode(h)
	}
	if err != nil {
		fmt.Fprint(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// Run implements [Device].
func (g GPU) Run(ctx context.Context, r *Race) error {
	return r.runToEnd(func() (finished bool, err error) {
		h := heat{Card: g.Card, Race: r}
		if serves {
			err = h.runInCopy(ctx)
		} else if err = h.run(ctx); err == nil && h.spoilt != nil {
			err = fmt.Errorf("%w; this process can use the GPU no more, but the dscc command goes on without such a schedule", h.spoilt)
		}
		return h.Finished, err
	})
}

func (h *heat) runInCopy(ctx context.Context) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	request, err := json.Marshal(h)
	if err != nil {
		return err
	}
	var results, complaint bytes.Buffer
	worker := exec.CommandContext(ctx, self)
	worker.Env = append(os.Environ(), workerVariable+"=1")
	worker.Stdin, worker.Stdout, worker.Stderr = bytes.NewReader(request), &results, &complaint
	if err := worker.Run(); ctx.Err() != nil {
		return context.Cause(ctx)
	} else if err != nil {
		return fmt.Errorf("the process that times kernels failed (%w): %s", err, &complaint)
	}
	return json.Unmarshal(results.Bytes(), h)
}

// A launch is taken to hang after firstPatience, or once the first candidate has run, after many times as long as that took.
const (
	firstPatience = time.Minute
	leastPatience = 2 * time.Second
	slowestRatio  = 20
)

func (h *heat) run(ctx context.Context) error {
	candidates := h.Race.Candidates
	spans, arenaBytes := h.Race.layOut()
	bench, err := cuda.NewBench(h.Card, nil, nil, arenaBytes)
	if errors.Is(err, cuda.ErrNoMemory) {
		candidates[0].Failure = err.Error()
		return nil
	} else if err != nil {
		return err
	}
	defer bench.Close()
	kernels := make([]int, len(candidates))
	var loads sync.WaitGroup
	for i := range candidates {
		if c := &candidates[i]; c.Failure == "" {
			loads.Go(func() {
				var err error
				if kernels[i], err = bench.Load(c.Code, c.Kernel); err != nil {
					c.Failure = err.Error()
				}
			})
		}
	}
	if loads.Wait(); candidates[0].Failure != "" {
		return nil
	}
	patience := firstPatience
	t := track{Device: bench, spans: spans, typical: median}
	t.launch = func(ctx context.Context, candidate int) (time.Duration, error) {
		ctx, cancel := context.WithTimeoutCause(ctx, patience, errors.New("it does not end"))
		defer cancel()
		start := time.Now()
		laps, err := bench.Time(ctx, []program.Instr{{Op: ir.OpCall, Kernel: kernels[candidate], Buffers: spans}}, true)
		if errors.Is(err, cuda.ErrFault) || err != nil && ctx.Err() != nil {
			h.spoilt = fmt.Errorf("the schedule %+v: %w", candidates[candidate].Kernel.Schedule, err)
		}
		if err != nil {
			return 0, err
		}
		if candidate == 0 {
			patience = max(leastPatience, slowestRatio*time.Since(start))
		}
		return laps[0], nil
	}
	h.Finished, err = h.Race.run(ctx, t)
	return err
}

func median(laps []time.Duration) time.Duration {
	return slices.Sorted(slices.Values(laps))[len(laps)/2]
}
