package golden

import (
	"cmp"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/peft"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
)

// job is the inputs of an archive of passes. The package's comment gives their form.
type job struct {
	passes.Job
	module *ir.Module
	err    error // the config's refusal
	run    []string
	show   []string
}

func (a *archive) readJob() job {
	var j job
	var options config.Options
	var source string
	for line := range strings.Lines(a.input("job")) {
		key, value, _ := strings.Cut(line, ":")
		switch value = strings.TrimSpace(value); key {
		case "run":
			j.run = strings.Fields(value)
		case "through":
			j.run = passes.Names()[:slices.Index(passes.Names(), value)+1]
		case "model":
			source = a.readFile(filepath.Join("models", value))
		case "show":
			j.show = strings.Fields(value)
		case "ranks":
			var err error
			options.Ranks, err = strconv.Atoi(value)
			a.check(err)
		case "target":
			var err error
			j.Target, err = target.Parse(value)
			a.check(err)
		case "loss":
			j.Loss = passes.Loss(value)
		case "freeze":
			j.Freeze = strings.Fields(value)
		case "trainable":
			j.Trainable = strings.Fields(value)
		case "output":
			j.Output = value
		case "outputs":
			j.Outputs = strings.Fields(value)
		default:
			a.Fatalf("job has the unknown key %q", key)
		}
	}
	if folder := filepath.Base(filepath.Dir(a.path)); len(j.run) == 0 || j.last() != folder {
		a.Fatalf("job runs %q, and in this folder must end with %s", j.run, folder)
	}

	settings := a.input("config.json")
	if source == "" {
		source = a.input("before.ir")
	}
	j.module = a.parse(source)
	if inputs := j.module.WithRole(ir.Input); len(inputs) > 0 && inputs[0].Rank() > 0 {
		options.DefaultMicroBatch = inputs[0].Shape[0]
	}
	c, err := config.Parse("config.json", []byte(cmp.Or(settings, `{"train_micro_batch_size_per_gpu": "auto"}`)), options)
	if j.Strategy, j.err = c.Strategy(), err; c.LoRA.Rank > 0 {
		j.Adapter, j.err = newAdapter(c, j.module)
	}
	return j
}

func newAdapter(c config.Config, m *ir.Module) (*passes.Adapter, error) {
	passes.NameTiedHeads(m)
	a, err := peft.New(c.LoRA, m, peft.Base{})
	if err != nil {
		return nil, err
	}
	fitted, _, err := a.Fit(m, nil)
	return fitted, err
}

func (j job) compile() (*program.Program, error) {
	if j.err != nil {
		return nil, j.err
	}
	return passes.RunOnly(j.module, j.Job, j.run...)
}

func (j job) last() string { return j.run[len(j.run)-1] }

func (j job) shows(function string) bool { return j.show == nil || slices.Contains(j.show, function) }
