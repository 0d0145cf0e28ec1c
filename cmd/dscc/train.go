package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/overlap"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/train"
	"github.com/dscc-dev/dscc/runtime"
)

// training is one run of the train command.
type training struct {
	console
	job     *jobFlags
	options train.Options
	log     stepLog
	profile string
	heldOut string
	noSave  bool
	changes []string
	files   *overlap.Files

	running atomic.Bool // steps have begun, and no stop has been asked for
	over    atomic.Bool // the ranks have returned
	tokens  int         // in a sample, or 0
	limit   float64     // of a gradient in reproducible mode, or 0
}

func trainCommand(c console) *cobra.Command {
	command := &cobra.Command{
		Use:     "train MODEL --data FILE",
		Short:   "Train a model",
		Example: "  dscc train gpt2.onnx --config ds.json --ranks 2 --loss causal_lm --data tokens.safetensors --save final.safetensors",
		Args:    oneModel("data"),
	}
	t := &training{console: c, job: addJobFlags(command, c)}
	flags := command.Flags()
	flags.StringVar(&t.job.data, "data", "", dataUsage)
	flags.Var(positive(&t.options.Steps), "steps", "stop after this many optimizer steps")
	flags.Var(positive(&t.options.Epochs), "epochs", "stop after this many passes over the data (default without --steps: 1, or up to 3 to fine-tune on little data)")
	flags.BoolVar(&t.options.NoShuffle, "no-shuffle", false, "take the samples in the file's order")
	flags.BoolVar(&t.options.DropLast, "drop-last", false, "leave out the samples that do not fill an epoch's last batch")
	flags.StringVar(&t.heldOut, "eval-data", "", "report the loss on this data `FILE` as training goes, and keep the best checkpoint")
	t.addHeldOutFlag(command)
	flags.Var(positive(&t.options.EvalEvery), "eval-every", "steps between evaluations (default: an epoch)")
	flags.Var(positive(&t.options.Patience), "patience", "stop after N evaluations with no gain, and save the best weights in place of the last")
	flags.Uint64Var(&t.options.Seed, "seed", 0, "seed `N` for the order of the data and for dropout")
	flags.Var(positive(&t.options.Threads), "threads", "threads for each rank (default: share out the cores)")
	t.job.addDeviceFlag(command)
	flags.Var(oneOf(&t.options.Backend, launch.Local, launch.MPI, launch.NCCL), "backend", "how ranks communicate: local, mpi or nccl (default: by the launcher and the device)")
	t.job.addWeightsFlags(command, "start from")
	flags.StringVar(&t.log.path, "log", "", "write a line of JSON for each step to `FILE`")
	flags.StringVar(&t.options.Save, "save", "", "write the final weights to `PATH`: a .safetensors file, or a folder for transformers or PEFT (default: named after MODEL, unless a checkpoint has them)")
	flags.BoolVar(&t.noSave, "no-save", false, "write no file of weights, as for a benchmark")
	t.job.LossOnly = true
	flags.BoolVar(&t.job.NoVerify, "no-verify", false, noVerifyUsage)
	flags.BoolVar(&t.options.AllowDivergence, "allow-divergence", false, "save the weights even if the loss has exploded")
	checkpoints := &t.options.Checkpoints
	flags.StringVar(&checkpoints.Dir, "checkpoint-dir", "", "save all of training's state in `DIR` at the end, or when interrupted")
	flags.Var(positive(&checkpoints.Every), "checkpoint-every", "and after every N steps")
	flags.Var(positive(&checkpoints.Keep), "checkpoint-keep", fmt.Sprintf("keep the newest N checkpoints (default: %d)", runtime.DefaultKeep))
	flags.BoolVar(&checkpoints.Resume, "resume", false, "go on from the newest sound checkpoint, if there is one")
	flags.StringSliceVar(&t.changes, "allow-change", nil, "resume though these `KINDS` are not the checkpoint's: data, shuffle, schedule, optimizer or model")
	flags.StringVar(&t.profile, "profile", "", "write a Chrome trace to `FILE`, and list the kernels that took longest")
	command.RunE = func(command *cobra.Command, args []string) error { return t.run(command.Context(), args[0]) }
	return command
}

func (t *training) run(ctx context.Context, model string) error {
	if t.noSave && t.options.Save != "" {
		return badinput.Errorf("--save and --no-save contradict each other; leave one out")
	}
	for _, kind := range t.changes {
		t.options.Checkpoints.AllowChange = append(t.options.Checkpoints.AllowChange, train.Change(kind))
	}
	if launch.Rank() != 0 { // it writes no log, and hears of no start
		t.log.path = ""
		t.running.Store(true)
		t.nameOwnProfile()
	}
	source, err := t.openData()
	if err != nil {
		return err
	}
	defer source.Close()
	if t.options.EvalData != nil {
		defer t.options.EvalData.Close()
	}
	if t.files, err = t.checkOutputs(model); err != nil {
		return err
	}
	if t.job.TotalSteps, t.job.Epochs = t.options.Steps, t.options.Epochs; t.options.Steps == 0 {
		t.job.Epochs = max(t.job.Epochs, 1)
	}
	if t.options.DropLast { // so that the schedule has the right length
		t.job.Set = append(t.job.Set, "dataloader_drop_last=true")
	}
	p, err := t.job.load(model, source)
	if err != nil {
		return err
	}
	defer p.Close()
	if !t.noSave {
		t.options.Fallback = p.DefaultSave()
	}
	if epochs := t.job.defaultEpochs(p); t.options.Steps == 0 && t.options.Epochs == 0 && epochs > 1 {
		t.options.Epochs = epochs
		t.say("the data is small, so training takes %d epochs; --epochs gives another number", epochs)
	}

	// Ctrl-C also ends a tee that reads the output. The next message must not kill the run before it has saved.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	stop := make(chan struct{})
	ctx, release := interruptible(ctx, func() bool {
		if !t.running.Swap(false) {
			return false
		}
		close(stop)
		t.say("stopping at the end of a step; interrupt again to stop at once and save nothing")
		return true
	})
	defer release()
	t.tokens = p.Settings().Tokens
	t.options.Stop, t.options.OnStart, t.options.OnStep, t.options.OnEval = stop, t.start, t.step, t.evaluated
	t.options.OnStuck, t.options.OnResume, t.options.DiscardWeights = t.stuck, t.resume, true
	t.limit = p.GradientLimit()
	t.startProfile()
	summary, err := train.Train(ctx, p, source, t.options)
	t.over.Store(true)
	t.display.Finish()
	if err == nil {
		err = errors.Join(t.finish(summary), t.writeProfile())
	} else if errors.Is(err, errInterrupted) {
		err = errInterrupted
	}
	return errors.Join(err, t.log.close())
}

// stuck ends the process if the ranks do not stop by themselves, as when one is blocked on a file.
func (t *training) stuck(err error) {
	const grace = 2 * time.Second
	time.AfterFunc(grace, func() {
		if !t.over.Load() {
			fmt.Fprintln(os.Stderr, "dscc:", show.Printable(err.Error()))
			os.Exit(1)
		}
	})
}

func (t *training) resume(from *runtime.Resumed) error {
	t.log.kept = from.Steps
	return nil
}

func (t *training) start(steps int) error {
	unit := "samples"
	if t.tokens > 0 {
		unit = "tokens"
	}
	if name, err := t.log.setAside(t.files); err != nil {
		return badinput.Errorf("--log: cannot keep the earlier run's log: %w; move it, or name another file", err)
	} else if name != "" {
		t.say("the earlier run's log is now %s", name)
	}
	t.display.Start(steps, unit)
	t.running.Store(true)
	err := t.log.open()
	if t.log.trimmed {
		t.say("the steps after %d in %s are now in %s", t.log.kept, t.log.path, t.log.abandoned())
	}
	return err
}

func (t *training) step(s train.Step) error {
	switch {
	case s.Overflow && s.LossScale != 1:
		t.say("step %d was skipped: its gradient overflowed at a loss scale of %g", s.Step, s.LossScale)
	case s.Overflow && t.limit > 0:
		t.say("step %d was skipped: its gradient was not finite, or passed dscc.reproducible_limit, which is %g", s.Step, t.limit)
	case s.Overflow:
		t.say("step %d was skipped: its gradient was not finite", s.Step)
	case s.BadBuffer:
		t.say("step %d was skipped: it made a buffer, such as batch norm's statistics, infinite or NaN", s.Step)
	case s.Skipped:
		t.say("step %d was skipped: it had no label to count", s.Step)
	}
	t.display.Step(s.Step, s.Loss, cmp.Or(s.Tokens, s.Samples), s.Duration, describeMetrics(s.Metrics)...)
	if err := t.log.write(s); err != nil {
		t.say("%v; training goes on without the log", err)
	}
	return nil
}

func (t *training) evaluated(s train.Score) error {
	t.display.Print(fmt.Sprintf("%s: held-out %s", when(s), describeEvaluation(s.Evaluation)))
	return nil
}

func (t *training) finish(summary *train.Summary) error {
	if launch.Rank() != 0 { // the launcher passes on rank 0's words and status
		return nil
	}
	losses, outcome := tabulateLosses(summary), describeOutcome(summary)
	if t.limit > 0 {
		outcome += "; the weights' SHA-256 is " + summary.SHA256
	}
	if !summary.Stopped && !isStdout(t.options.Save) && !isStdout(t.log.path) && !isStdout(t.profile) {
		_, err := fmt.Fprintln(t.out, losses+show.Printable(outcome))
		return err
	}
	for line := range strings.Lines(losses) {
		t.display.Print(strings.TrimSpace(line))
	}
	if summary.Stopped {
		return fmt.Errorf("%w: %s", errInterrupted, outcome)
	}
	t.say("%s", outcome)
	return nil
}
