package driver

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
)

// checkAgreement refuses a job that contradicts the one that p's folder was compiled for.
// What the job leaves unset is no contradiction.
func (p *Program) checkAgreement(job Job) error {
	if inputs := p.Inputs(); len(inputs) > 0 {
		job.nameShape(inputs[0].Name, inputs[0].Shape)
	}
	var differences []string
	differ := func(what, compiled, asked any) {
		differences = append(differences, fmt.Sprintf("%v is %v there and %v here", what, compiled, asked))
	}
	if job.Loss != "" && job.Loss != passes.NoLoss && job.Loss != p.job.Loss {
		differ(option.Loss, cmp.Or(p.job.Loss, "absent"), job.Loss)
	}
	compareGlobs := func(what option.Name, compiled, asked []string) {
		if len(asked) > 0 && !slices.Equal(asSet(asked), asSet(compiled)) {
			differ(what, fmt.Sprintf("%q", compiled), fmt.Sprintf("%q", asked))
		}
	}
	compareGlobs(option.Freeze, p.job.Freeze, job.Freeze)
	compareGlobs(option.TrainOnly, p.job.TrainOnly, job.TrainOnly)
	compareGlobs(option.Trainable, p.job.Trainable, job.Trainable)
	if job.Classes != nil && !slices.Equal(job.Classes, p.job.Classes) {
		differ(option.Classes, fmt.Sprintf("%q", p.job.Classes), fmt.Sprintf("%q", job.Classes))
	}
	if job.Output != "" && job.Output != p.job.Output {
		differ(option.LossOutput, cmp.Or(p.job.Output, "absent"), job.Output)
	}
	if job.ClassAxis != 0 && job.ClassAxis != p.job.ClassAxis {
		differ(option.ClassAxis, p.job.ClassAxis, job.ClassAxis)
	}
	if slices.ContainsFunc(job.Lengths, func(n int) bool { return !p.hasLength(n) }) {
		differ(option.Lengths, p.Lengths(), job.Lengths)
	}
	for _, name := range job.Outputs {
		keeps := func(part *program.Program) bool { t := part.Tensor(ir.Output, name); return t != nil && !t.Transient }
		if !slices.ContainsFunc(p.layout.Parts(), keeps) {
			differ(fmt.Sprintf("output %q", name), "not kept", "kept")
		}
	}
	for _, name := range slices.Sorted(maps.Keys(job.Dims)) {
		if compiled, ok := p.job.Dims[name]; !ok {
			differ(fmt.Sprintf("%v %s", option.Dims, name), "absent", job.Dims[name])
		} else if compiled != job.Dims[name] {
			differ(fmt.Sprintf("%v %s", option.Dims, name), compiled, job.Dims[name])
		}
	}
	if err := job.checkDevice(p.source, p.Target()); err != nil {
		return err
	}
	// Which of this machine's targets is the fastest may change from one release to the next.
	if runsHere := job.Target == "cpu" && p.Target().RunsOn(target.Host()) == nil; job.Target != "" && !runsHere {
		if t, err := job.target(); err != nil {
			return err
		} else if t.String() != p.Target().String() {
			differ(option.Target, p.Target(), t)
		}
	}
	if job.Ranks != 0 && job.Ranks != p.config.Ranks {
		differ(option.Ranks, p.config.Ranks, job.Ranks)
	} else if err := p.compareConfig(job, differ); err != nil {
		return err
	}
	if len(differences) > 0 {
		return badinput.Errorf("%s was compiled for another job: %s; leave out the flags that differ, or compile the model again with them",
			p.source, strings.Join(differences, ", "))
	}
	return nil
}

func asSet(words []string) []string { return slices.Compact(slices.Sorted(slices.Values(words))) }

func (p *Program) compareConfig(job Job, differ func(key, compiled, asked any)) error {
	text, err := json.Marshal(p.config)
	if err != nil {
		return err
	}
	job.Ranks = p.config.Ranks
	asked, options := p.config, job.configOptions(p.config.MicroBatch)
	if job.Config != "" {
		asked, err = config.Load(job.Config, options)
	} else if len(job.Set) > 0 || job.LR != 0 || job.BatchSize != 0 {
		asked, err = config.Parse("the config that "+p.source+" was compiled with", text, options)
	}
	if err != nil {
		return err
	}
	if asked.CheckEnd() != nil { // any length agrees with it
		asked.Schedule.TotalSteps = p.config.Schedule.TotalSteps
	}
	p.config.Run, asked.Run = asked.Run, p.config.Run // these keys are the job's to choose
	there := map[string]string{}
	flatten("", text, there)
	here, err := ConfigKeys(asked)
	if err != nil {
		return err
	}
	for _, key := range asSet(slices.AppendSeq(slices.Collect(maps.Keys(there)), maps.Keys(here))) {
		if there[key] != here[key] {
			differ(key, cmp.Or(there[key], "absent"), cmp.Or(here[key], "absent"))
		}
	}
	return nil
}

// ConfigKeys gives each value of a config, as JSON, under its dotted key.
func ConfigKeys(c config.Config) (map[string]string, error) {
	text, err := json.Marshal(c)
	if err != nil {
		return nil, err
	}
	values := map[string]string{}
	flatten("", text, values)
	return values, nil
}

// flatten records each value in nested JSON objects under its dotted key.
func flatten(key string, text json.RawMessage, values map[string]string) {
	var object map[string]json.RawMessage
	if json.Unmarshal(text, &object) != nil {
		values[key] = string(text)
	}
	for name, member := range object {
		flatten(strings.TrimPrefix(key+"."+name, "."), member, values)
	}
}
