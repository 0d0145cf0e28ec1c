package driver

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

// Change is a way in which a job may differ from the one that wrote a checkpoint. Resuming refuses each unless it is allowed.
type Change string

// The changes.
const (
	ChangeData      Change = "data"
	ChangeShuffle   Change = "shuffle" // the order of the data, or the seed
	ChangeSchedule  Change = "schedule"
	ChangeOptimizer Change = "optimizer" // its settings; the state that it keeps must be the same
	ChangeModel     Change = "model"     // its ops or its loss; its tensors must be the same
)

// Changes lists them all.
func Changes() []Change {
	return []Change{ChangeData, ChangeShuffle, ChangeSchedule, ChangeOptimizer, ChangeModel}
}

// recordKey is the note of a checkpoint that holds a record, as JSON. The first release wrote none.
const recordKey = "dscc.run"

// record is what a checkpoint says of the run that wrote it, beside its place in the data.
type record struct {
	Model   *Fingerprint `json:"model,omitempty"`
	Loss    string       `json:"loss"`
	Output  string       `json:"output,omitempty"`
	Axis    int          `json:"class_axis,omitempty"`
	Samples string       `json:"samples"` // a checksum of the first few as the model gets them, which flags can change

	// Settings is the config's keys for the optimizer and the schedule, but for the schedule's length.
	Settings   map[string]string `json:"settings"`
	TotalSteps int               `json:"total_steps,omitempty"`
	FollowsRun bool              `json:"follows_run,omitempty"` // the schedule is as long as the run, and may grow with it

	Batch  int     `json:"batch"`
	Health *health `json:"health,omitempty"`
}

func (p *Program) newRecord(t *trainer) (r record, err error) {
	total := t.settings.Schedule.TotalSteps
	r = record{
		Loss: cmp.Or(string(p.job.Loss), "absent"), Output: p.job.Output, Axis: p.job.ClassAxis, Batch: t.settings.GlobalBatch(),
		TotalSteps: total, FollowsRun: total > 0 && (total == t.lastStep(0) || total == p.job.TotalSteps),
		Settings: map[string]string{"scheduler.type": "absent", "dscc.param_groups": "absent"},
	}
	config := p.config
	config.Schedule.TotalSteps = 0
	text, err := json.Marshal(config)
	if err != nil {
		return r, err
	}
	flatten("", text, r.Settings)
	maps.DeleteFunc(r.Settings, func(key, _ string) bool { return changeOf(key) == "" })
	if model, err := p.Fingerprint(); err != nil {
		return r, err
	} else if model != nil {
		r.Model = new(*model)
		r.Model.Constants = nil
	}
	return r, watchData(t.source).Read(func() error {
		r.Samples, err = firstSamples(t.set, p.Inputs())
		return err
	})
}

// changeOf is the kind of change that a config key makes, or "" if a resumed run is free to choose it.
func changeOf(key string) Change {
	switch {
	case strings.HasPrefix(key, "scheduler."), key == "optimizer.params.lr":
		return ChangeSchedule
	case strings.HasPrefix(key, "optimizer."), key == "dscc.no_decay", key == "dscc.param_groups":
		return ChangeOptimizer
	}
	return ""
}

func firstSamples(set *data.Set, inputs []program.Tensor) (string, error) {
	const samples = 16
	loader, err := set.Loader(program.Settings{Ranks: 1, MicroBatch: 1, Accumulation: 1}, 0, data.Order{})
	if err != nil {
		return "", err
	}
	rows, sums := make([][]byte, len(inputs)), make([]uint32, len(inputs))
	for i, in := range inputs {
		rows[i] = make([]byte, in.Bytes()/in.Shape[0])
	}
	for range min(samples, set.Len()) {
		if _, err := loader.Fill(inputs, rows); err != nil {
			return "", err
		}
		for i, row := range rows {
			sums[i] = crc32.Update(sums[i], crc32.IEEETable, row)
		}
	}
	slices.Sort(sums) // a pipeline may order the inputs otherwise
	return fmt.Sprintf("%08x", sums), nil
}

// resume takes up the newest checkpoint, and its place in the data. It returns the health of its weights, if that still applies.
func (r *rankTrainer) resume(ctx context.Context) (*health, error) {
	if !r.Checkpoints.Resume {
		return nil, nil
	}
	from, err := r.engine.Resume(ctx, r.Checkpoints.Dir)
	if err != nil {
		return nil, err
	} else if from == nil {
		r.notify("%s has no checkpoint yet, so training starts at step 1", r.Checkpoints.Dir)
		if r.leads() && r.Save != "" { // the folder's name may have been mistyped
			return nil, r.backUpSave()
		}
		return nil, nil
	}
	for _, damage := range from.Damaged {
		r.notify("%v; falling back to an older checkpoint", damage)
	}
	var was *record
	if text, ok := from.Notes[recordKey]; ok {
		if err := json.Unmarshal([]byte(text), &was); err != nil {
			return nil, badinput.Errorf("%s: its note %q cannot be read: %w", from.Path, recordKey, err)
		}
	}
	changes := r.changesSince(from, was)
	if err := r.allow(from.Path, changes); err != nil {
		return nil, err
	}
	r.takeUp(from)
	if r.leads() && r.OnResume != nil {
		err = r.OnResume(from)
	}
	if was == nil || was.Batch != r.record.Batch || changes[ChangeData] != "" || changes[ChangeShuffle] != "" || changes[ChangeModel] != "" {
		return nil, err // the probe is another now
	}
	return was.Health, err
}

// changesSince describes each way in which this job is not a checkpoint's. was is nil if the checkpoint has no record.
func (r *rankTrainer) changesSince(from *runtime.Resumed, was *record) map[Change]string {
	changes, now := map[Change]string{}, &r.record
	differ := func(kind Change, format string, args ...any) {
		changes[kind] = strings.TrimPrefix(changes[kind]+", and "+fmt.Sprintf(format, args...), ", and ")
	}
	if at, to := r.position(), from.Data; to != nil {
		switch {
		case at.Samples != to.Samples:
			differ(ChangeData, "it had %d samples, and %s has %d", to.Samples, r.set.Name(), at.Samples)
		case at.Digest != to.Digest && to.Digest != "":
			differ(ChangeData, "it was %s, and %s is %s", to.Digest, r.set.Name(), at.Digest)
		case was != nil && was.Samples != now.Samples:
			differ(ChangeData, "%s is read in another way, as under another --label or --columns", r.set.Name())
		}
		if at.Shuffle != to.Shuffle {
			differ(ChangeShuffle, "--no-shuffle was %v, and is now %v", !to.Shuffle, !at.Shuffle)
		}
	}
	if r.Seed != 0 && r.Seed != from.Seed {
		differ(ChangeShuffle, "--seed was %d, and is now %d", from.Seed, r.Seed)
	}
	if was == nil {
		if rate := r.engine.LR(); !sameRate(rate, from.LR) && !now.FollowsRun {
			differ(ChangeSchedule, "the next learning rate was to be %g, and is now %g", from.LR, rate)
		}
		return changes
	}
	for _, key := range slices.Sorted(maps.Keys(was.Settings)) {
		if value, ok := now.Settings[key]; ok && value != was.Settings[key] {
			differ(changeOf(key), "%s was %s, and is now %s", key, was.Settings[key], value)
		}
	}
	if was.TotalSteps != now.TotalSteps && (!was.FollowsRun || !now.FollowsRun) && changes[ChangeSchedule] == "" {
		differ(ChangeSchedule, "it was %d steps long, and is now %d", was.TotalSteps, now.TotalSteps)
	}
	if rate := r.engine.LR(); !sameRate(rate, from.LR) && was.TotalSteps == now.TotalSteps && changes[ChangeSchedule] == "" {
		differ(ChangeSchedule, "the next learning rate was to be %g, and is now %g", from.LR, rate)
	}
	if difference := was.Model.Difference(now.Model); difference != "" {
		differ(ChangeModel, "%s", difference)
	}
	if was.Loss != now.Loss {
		differ(ChangeModel, "--loss was %s, and is now %s", was.Loss, now.Loss)
	}
	if was.Output != now.Output {
		differ(ChangeModel, "--loss-output was %s, and is now %s", cmp.Or(was.Output, "absent"), cmp.Or(now.Output, "absent"))
	}
	if was.Axis != now.Axis {
		differ(ChangeModel, "--class-axis was %d, and is now %d", was.Axis, now.Axis)
	}
	return changes
}

func sameRate(a, b float64) bool { return math.Abs(a-b) <= 1e-9*a }

// allow refuses the changes that were not asked for, and announces the others.
func (r *rankTrainer) allow(path string, changes map[Change]string) error {
	var refused, names []string
	for _, kind := range Changes() {
		if changes[kind] == "" {
			continue
		}
		description := fmt.Sprintf("the %s is not the checkpoint's: %s", kind, changes[kind])
		if slices.Contains(r.Checkpoints.AllowChange, kind) {
			r.notify("%s", description)
		} else {
			refused, names = append(refused, description), append(names, string(kind))
		}
	}
	if refused == nil {
		return nil
	}
	return badinput.Errorf("cannot resume from %s: %s; give the job as it was, or add --allow-change %s; or start a new run from its weights, with --weights",
		path, strings.Join(refused, "; "), strings.Join(names, ","))
}

// takeUp goes on from a checkpoint that the engine has loaded.
func (r *rankTrainer) takeUp(from *runtime.Resumed) {
	r.notify("resuming from %s, after step %d", from.Path, from.Steps)
	if r.Seed == 0 && from.Seed != 0 {
		r.notify("the seed is the checkpoint's, %d", from.Seed)
	}
	if rate := r.engine.LR(); !sameRate(rate, from.LR) {
		r.notify("the next learning rate is %g; under the checkpoint's schedule it would have been %g", rate, from.LR)
	}
	r.seed, r.saved, r.checkpoint, r.next = cmp.Or(r.Seed, from.Seed), from.Steps, from.Path, from.Steps
	r.engine.SetSeed(r.seed)
	to := from.Data
	if to == nil {
		return
	}
	r.next = min(to.Epoch, math.MaxInt/2/r.perEpoch)*r.perEpoch + min(to.Sample/r.settings.GlobalBatch(), r.perEpoch)
	if at := r.position(); at.Epoch != to.Epoch || at.Sample != to.Sample {
		r.notify("the batches are not the checkpoint's, which stopped at sample %d of epoch %d; training goes on at sample %d of epoch %d",
			to.Sample, to.Epoch+1, at.Sample, at.Epoch+1)
	}
}

// position is the place of the next batch, in terms that no batch size changes.
func (r *rankTrainer) position() runtime.Position {
	return runtime.Position{
		Epoch: r.next / r.perEpoch, Sample: r.next % r.perEpoch * r.settings.GlobalBatch(),
		Samples: r.set.Len(), Shuffle: !r.NoShuffle, Digest: r.digest,
	}
}
