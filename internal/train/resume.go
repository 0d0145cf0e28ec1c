package train

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/runtime"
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

// resume loads the newest checkpoint, and its position in the data. It returns the health of its weights, if that still applies.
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
	if err := cmp.Or(readNote(from, recordKey, &was), readNote(from, standingKey, &r.standing)); err != nil {
		return nil, err
	}
	changes := r.changesSince(from, was)
	if err := r.allow(from.Path, changes); err != nil {
		return nil, err
	}
	r.restore(from)
	r.saver = r.saver.Resumed(from)
	if r.leads() && r.OnResume != nil {
		err = r.OnResume(from)
	}
	if was == nil || was.Batch != r.record.Batch || changes[ChangeData] != "" || changes[ChangeShuffle] != "" || changes[ChangeModel] != "" {
		return nil, err // the probe's batches have changed
	}
	return was.Health, err
}

// readNote decodes one of a checkpoint's notes, if it has it.
func readNote(from *runtime.Resumed, key string, into any) error {
	if text, ok := from.Notes[key]; ok {
		if err := json.Unmarshal([]byte(text), into); err != nil {
			return badinput.Errorf("%s: its note %q cannot be read: %w", from.Path, key, err)
		}
	}
	return nil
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
			differ(ChangeData, "%s is read in another way, as under another %v or %v", r.set.Name(), option.Label, option.Columns)
		}
		if at.Shuffle != to.Shuffle {
			differ(ChangeShuffle, "%v was %v, and is now %v", option.NoShuffle, !to.Shuffle, !at.Shuffle)
		}
	}
	if r.Seed != 0 && r.Seed != from.Seed {
		differ(ChangeShuffle, "%v was %d, and is now %d", option.Seed, from.Seed, r.Seed)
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
		differ(ChangeModel, "%v was %s, and is now %s", option.Loss, was.Loss, now.Loss)
	}
	if was.Output != now.Output {
		differ(ChangeModel, "%v was %s, and is now %s", option.LossOutput, cmp.Or(was.Output, "absent"), cmp.Or(now.Output, "absent"))
	}
	if was.Axis != now.Axis {
		differ(ChangeModel, "%v was %d, and is now %d", option.ClassAxis, was.Axis, now.Axis)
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
	return badinput.Errorf("cannot resume from %s: %s; give the job as it was, or add %v %s; or start a new run from its weights, with %v",
		path, strings.Join(refused, "; "), option.AllowChange, strings.Join(names, ","), option.Weights)
}

// restore restores the seed and the position in the data of a checkpoint that the engine has loaded.
func (r *rankTrainer) restore(from *runtime.Resumed) {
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

// position is where the next batch starts, in terms that no batch size changes.
func (r *rankTrainer) position() runtime.Position {
	return runtime.Position{
		Epoch: r.next / r.perEpoch, Sample: r.next % r.perEpoch * r.settings.GlobalBatch(),
		Samples: r.set.Len(), Shuffle: !r.NoShuffle, Digest: r.digest,
	}
}
