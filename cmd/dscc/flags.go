package main

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime/data"
)

// jobFlags are the flags that say what to compile.
type jobFlags struct {
	driver.Job
	data    string
	reading data.Options
	weights string
	auto    bool
	model   string // the path of its file or folder

	dataFiles []string // what data stands for, once it has been opened
}

func addJobFlags(command *cobra.Command, c console) *jobFlags {
	j := &jobFlags{Job: driver.Job{Dims: map[string]int{}, Warn: func(message string) { c.say("%s", message) }}}
	command.PreRun = func(_ *cobra.Command, args []string) { j.model = args[0] }
	flags := command.Flags()
	flags.SortFlags = false
	flags.StringVar(&j.Config, "config", "", "DeepSpeed config `FILE` (default: AdamW in float32)")
	flags.Var(parsed{"KEY=VALUE", j.addSet}, "set", "set a dotted config key, as `KEY=VALUE`; repeatable")
	flags.Var(parsed{"X", j.setLR}, "lr", "the learning rate, or a schedule's peak")
	flags.Var(positive(&j.BatchSize), "batch-size", "the samples in an optimizer step, over all ranks")
	flags.Var(j.shortFor("R", "dscc.lora.r"), "lora", "train a new LoRA adapter of this rank, on every linear layer but the head")
	flags.StringVar(&j.Adapter, "adapter", "", "start from, or run with, the PEFT adapter in `DIR`")
	flags.Var(positive(&j.Ranks), "ranks", "world size (default: the launcher's, a compiled folder's, or 1)")
	flags.Var(oneOf(&j.Loss, passes.CrossEntropy, passes.CausalLM, passes.MSE, passes.BCE), "loss",
		"attach cross_entropy, causal_lm, mse or bce to the model's output (default: the model returns its loss)")
	flags.StringArrayVar(&j.Freeze, "freeze", nil, "do not train the parameters that match `GLOB`; repeatable")
	flags.StringArrayVar(&j.TrainOnly, "train-only", nil, "train only the parameters that match `GLOB`; repeatable")
	flags.StringArrayVar(&j.Trainable, "trainable", nil, "train the tensors that match `GLOB`, where the file cannot tell or marks them as frozen; repeatable")
	flags.StringVar(&j.Output, "loss-output", "", "`NAME` of the output that is the loss, or that --loss is attached to (default: the scalar one, or the first)")
	flags.IntVar(&j.ClassAxis, "class-axis", 0, "the `AXIS` of the logits that holds the classes, 1 or -1 (default: as the labels or the last layer show)")
	flags.Var(parsed{"NAME=N", j.setDim}, "dim", "fix a symbolic dimension; repeatable")
	flags.IntSliceVar(&j.Lengths, "lengths", nil, "also compile for these shorter sequences, as `N,N`, and run each step at the shortest that holds it")
	flags.Var(parsed{"BYTES", j.setMemoryLimit}, "memory-limit", "refuse a plan that needs more on any rank, such as 8e9 or 8GiB")
	flags.BoolVar(&j.auto, "auto", false, "if the job does not fit this machine's memory, or --memory-limit, search for the fastest plan that does")
	flags.StringVar(&j.Target, "target", "", "`NAME` of the machine: cpu (this one, the default), sse4, avx2, avx512, avx512bf16, amx, amx-lowered, neon, sm_80, sm_89 or sm_90a")
	j.addDataFlags(command)
	j.reading.Text.Progress = c.showReading
	return j
}

// addOfflineFlags is for commands that compile without running.
func (j *jobFlags) addOfflineFlags(command *cobra.Command) {
	command.Flags().StringVar(&j.data, "data", "", "take the symbolic dimensions from this data `FILE`")
}

const (
	weightsUsage  = " the weights at `PATH`: a safetensors file, a sharded one's index or folder, a checkpoint, or a folder of checkpoints"
	mismatchUsage = "let --weights lack, add or resize the tensors that match `GLOB`; repeatable"
)

// addWeightsFlags takes the verb that says what the command does with them.
func (j *jobFlags) addWeightsFlags(command *cobra.Command, verb string) {
	command.Flags().StringVar(&j.weights, "weights", "", verb+weightsUsage)
	command.Flags().StringArrayVar(&j.AllowMismatch, "allow-mismatch", nil, mismatchUsage)
}

// addDeviceFlag is for commands that run a model.
func (j *jobFlags) addDeviceFlag(command *cobra.Command) {
	j.Device = driver.AnyDevice
	command.Flags().Var(oneOf(&j.Device, driver.CPU, driver.CUDA), "device", "where to compute: cpu or cuda (default: a compiled folder's, or the GPUs if this build has CUDA)")
}

// addSet keeps what shorthand flags have added, which pflag's own lists drop at their first value.
func (j *jobFlags) addSet(assignment string) error {
	j.Set = append(j.Set, assignment)
	return nil
}

// shortFor is a flag that sets a numeric key of the config.
func (j *jobFlags) shortFor(placeholder, key string) parsed {
	return parsed{placeholder, func(text string) error {
		x, err := parseAmount(text)
		if err == nil {
			j.Set = append(j.Set, key+"="+strconv.FormatFloat(x, 'f', -1, 64))
		}
		return err
	}}
}

func parseAmount(text string) (float64, error) {
	x, err := strconv.ParseFloat(text, 64)
	if err != nil || !(0 <= x && x <= math.MaxFloat32) {
		return 0, errors.New("give a number, 0 or more")
	}
	return x, nil
}

// setLR overrides the flags before it. Only a rate of 0 goes through the key, since in a job it stands for none.
func (j *jobFlags) setLR(text string) (err error) {
	const key = "optimizer.params.lr="
	j.Set = slices.DeleteFunc(j.Set, func(assignment string) bool { return strings.HasPrefix(assignment, key) })
	if j.LR, err = parseAmount(text); j.LR == 0 {
		j.Set = append(j.Set, key+"0")
	}
	return err
}

func (j *jobFlags) setDim(text string) error {
	i := strings.LastIndexByte(text, '=')
	if i <= 0 {
		return errors.New("write it as NAME=N, such as sequence=128")
	}
	name, n := text[:i], 0
	if err := positive(&n).Set(text[i+1:]); err != nil {
		return err
	}
	if earlier, ok := j.Dims[name]; ok && earlier != n {
		return fmt.Errorf("it is already %d", earlier)
	}
	j.Dims[name] = n
	return nil
}

// byteUnits reads a bare letter as binary, as Slurm and Docker do. humanize.ParseBytes takes it as decimal, and refuses 8e9.
var byteUnits = map[string]float64{
	"": 1, "b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12,
	"kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30, "tib": 1 << 40,
	"k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40,
}

func (j *jobFlags) setMemoryLimit(text string) error {
	text = strings.ToLower(text)
	digits := strings.TrimRight(text, "kmgtib")
	n, err := strconv.ParseFloat(strings.TrimSpace(digits), 64)
	if n *= byteUnits[text[len(digits):]]; err != nil || !(1 <= n && n < math.MaxInt) {
		return errors.New("give a positive number of bytes, such as 8000000000, 8e9, 8GB or 8GiB")
	}
	j.MemoryLimit = int(n)
	return nil
}

// load compiles or opens a model, with the shapes of source if there is one.
func (j *jobFlags) load(model string, source *data.Source) (*driver.Program, error) {
	if source != nil {
		j.InputShapes = source.Shapes()
	}
	j.Expect(model, j.weights)
	p, err := j.compile(model)
	if err == nil && j.weights != "" {
		err = p.LoadWeights(j.weights)
	}
	return p, err
}

// loadOffline is load for a command that wants no more of --data than its shapes.
func (j *jobFlags) loadOffline(model string) (*driver.Program, error) {
	if err := j.takeShapes(); err != nil {
		return nil, err
	}
	return j.load(model, nil)
}

func (j *jobFlags) takeShapes() error {
	if j.data == "" || j.InputShapes != nil {
		return nil
	}
	source, err := j.openData()
	if err != nil {
		return err
	}
	j.InputShapes, j.DataLengths = source.Shapes(), nil // a plan describes the full length, and a folder may be for other data
	return source.Close()
}

// parsed is a flag that a function reads.
type parsed struct {
	placeholder string
	parse       func(string) error
}

func (p parsed) Set(text string) error { return p.parse(text) }
func (p parsed) Type() string          { return p.placeholder }
func (p parsed) String() string        { return "" }

func positive(n *int) parsed {
	return parsed{"N", func(text string) (err error) {
		if *n, err = strconv.Atoi(text); err != nil || *n < 1 {
			return errors.New("give a whole number, 1 or more")
		}
		return nil
	}}
}

// choice is a flag that takes one of some names.
type choice struct {
	parsed
	names []string
}

func oneOf[S ~string](chosen *S, choices ...S) (c choice) {
	for _, name := range choices {
		c.names = append(c.names, string(name))
	}
	c.parsed = parsed{"NAME", func(text string) error {
		if *chosen = S(text); !slices.Contains(choices, *chosen) {
			return fmt.Errorf("this dscc has only %s", strings.Join(c.names, ", "))
		}
		return nil
	}}
	return c
}
