package dscc

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/checkpoint"
	"github.com/dscc-dev/dscc/runtime"
)

// Checkpoints says where and when training saves all of its state. Its zero value saves none.
type Checkpoints struct {
	Dir   string // a folder that every host can reach; a checkpoint goes there after the last step, even if Stop made it the last
	Every int    // and after each step that this divides
	Keep  int    // how many of the newest to keep; 0 for [runtime.DefaultKeep]

	// Resume goes on from the newest sound checkpoint, if there is one, with its seed and its place in the data.
	// Without Resume, a folder that holds checkpoints is refused.
	Resume bool
}

// claim finds now what would otherwise lose a checkpoint, or mix those of two runs.
func (c Checkpoints) claim() (release func(), err error) {
	switch {
	case c.Every < 0 || c.Keep < 0:
		return nil, badinput.Errorf("--checkpoint-every is %d and --checkpoint-keep is %d; neither may be negative", c.Every, c.Keep)
	case c.Dir == "" && c != Checkpoints{}:
		return nil, badinput.Errorf("--resume, --checkpoint-every and --checkpoint-keep need a folder; name it with --checkpoint-dir DIR")
	case c.Dir == "" || Rank() != 0:
		return func() {}, nil
	}
	if release, err = checkpoint.Claim(c.Dir); err != nil {
		return nil, err
	}
	paths, err := checkpoint.List(c.Dir)
	if err == nil && len(paths) > 0 && !c.Resume {
		err = badinput.Errorf("%s is there from an earlier run; add --resume to go on from it, or choose another --checkpoint-dir", paths[0])
	}
	if err != nil {
		release()
		return nil, err
	}
	return release, nil
}

// checkShared finds before step 1 what the first save would find hours later.
func (r *rankTrainer) checkShared(ctx context.Context) error {
	if r.Checkpoints.Dir == "" || !launch().Several() {
		return nil
	}
	_, unseen := os.Stat(r.Checkpoints.Dir) // rank 0 has made it
	hidden, err := r.engine.Any(ctx, unseen != nil)
	if err == nil && hidden {
		return badinput.Errorf("some ranks cannot see %s; choose a --checkpoint-dir on a file system that all hosts share", r.Checkpoints.Dir)
	}
	return err
}

// resume takes up the newest checkpoint, and its place in the data.
func (r *rankTrainer) resume(ctx context.Context) error {
	if !r.Checkpoints.Resume {
		return nil
	}
	from, err := r.engine.Resume(ctx, r.Checkpoints.Dir)
	if err != nil {
		return err
	} else if from == nil {
		r.notify("%s has no checkpoint yet, so training starts at step 1", r.Checkpoints.Dir)
		return nil
	}
	for _, damage := range from.Damaged {
		r.notify("%v; falling back to an older checkpoint", damage)
	}
	r.notify("resuming from %s, after step %d", from.Path, from.Steps)
	if from.Seed != r.seed {
		r.notify("the seed is the checkpoint's, %d, and not %d", from.Seed, r.seed)
	}
	if rate := r.engine.LR(); math.Abs(rate-from.LR) > 1e-9*rate {
		r.notify("this job's schedule is not the checkpoint's: the next learning rate is %g, and would have been %g", rate, from.LR)
	}
	r.seed, r.saved, r.checkpoint = from.Seed, from.Steps, from.Path
	if r.batch.step = from.Steps; from.Data != nil {
		r.seek(*from.Data)
	}
	if r.leads() && r.OnResume != nil {
		return r.OnResume(from)
	}
	return nil
}

// position is the place of the next batch, in terms that no batch size changes.
func (r *rankTrainer) position() runtime.Position {
	return runtime.Position{
		Epoch: r.batch.step / r.perEpoch, Sample: r.batch.step % r.perEpoch * r.settings.GlobalBatch(),
		Samples: r.set.Len(), Shuffle: !r.NoShuffle, Digest: r.digest,
	}
}

// seek goes to the batch that holds a position's sample.
func (r *rankTrainer) seek(to runtime.Position) {
	r.batch.step = min(to.Epoch, math.MaxInt/2/r.perEpoch)*r.perEpoch + min(to.Sample/r.settings.GlobalBatch(), r.perEpoch)
	switch at := r.position(); {
	case at.Samples != to.Samples:
		r.notify("the data has %d samples, and the checkpoint's had %d; training goes on at sample %d of epoch %d", at.Samples, to.Samples, at.Sample, at.Epoch+1)
	case at.Digest != to.Digest && to.Digest != "":
		r.notify("the data is not the checkpoint's, though it has as many samples; training goes on at sample %d of epoch %d", at.Sample, at.Epoch+1)
	case at.Shuffle != to.Shuffle:
		r.notify("--no-shuffle is not as it was for the checkpoint, so the rest of this epoch takes some samples again, and leaves some out")
	case at.Epoch != to.Epoch || at.Sample != to.Sample:
		r.notify("the batches are not the checkpoint's, which stopped at sample %d of epoch %d; training goes on at sample %d of epoch %d",
			to.Sample, to.Epoch+1, at.Sample, at.Epoch+1)
	}
}

// saveCheckpoint saves the step that has just ended, unless that has been done.
func (r *rankTrainer) saveCheckpoint(ctx context.Context) error {
	step := r.engine.Progress().Steps
	if r.Checkpoints.Dir == "" || step == r.saved {
		return nil
	}
	path, err := r.engine.SaveCheckpoint(ctx, r.Checkpoints.Dir, runtime.CheckpointOptions{Keep: r.Checkpoints.Keep, Data: new(r.position())})
	if err == nil {
		r.saved, r.checkpoint = step, path
	} else if errors.Is(err, runtime.ErrNotSaved) && r.checkpoint != "" {
		err = fmt.Errorf("%w; the newest is still %s", err, r.checkpoint)
	}
	return err
}

// saveIfDue goes on without a checkpoint that cannot be written: the disk may have room for the next.
func (r *rankTrainer) saveIfDue(ctx context.Context, step int) error {
	if every := r.Checkpoints.Every; every == 0 || step%every != 0 {
		return nil
	}
	err := r.saveCheckpoint(ctx)
	if errors.Is(err, runtime.ErrNotSaved) {
		r.notify("%v; training goes on", err)
		return nil
	}
	return err
}
