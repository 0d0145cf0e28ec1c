package config

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/dscc-dev/dscc/internal/program"
)

// This file makes [Options.LR] and [Options.BatchSize] take effect, whichever other keys of a file would contradict them.
// A key that is assigned never gives way.

// assignments lists those that the options stand for, and then Set.
func (o Options) assignments() (all []string) {
	if o.LR != 0 {
		all = append(all, fmt.Sprint(keyLR, "=", o.LR))
	}
	if o.BatchSize != 0 {
		all = append(all, fmt.Sprint(keyBatch, "=", o.BatchSize))
	}
	return append(all, o.Set...)
}

// follow changes a key for the sake of another, and says so if the file had it otherwise.
func (r resolver) follow(path string, value any, leader string) {
	if r.stated(path) && r.byPath[path] != value {
		r.note("%s is %s and not %s, to go with %s", path, show(value), show(r.byPath[path]), r.quote(leader))
	}
	r.byPath[path] = value
}

// fitBatch settles the two factors of BatchSize. It changes the accumulation where that is enough, and otherwise takes
// the largest micro-batch that divides the batch and needs no more memory.
func (r resolver) fitBatch(replicas int) {
	batch, micro, accumulation := get(r.values, keyBatch, 0), get(r.values, keyMicroBatch, 0), get(r.values, keyAccumulation, 0)
	if r.BatchSize == 0 || batch == 0 {
		return
	}
	share, fixedMicro := max(batch/replicas, 1), r.fromSet[keyMicroBatch] && micro > 0
	switch {
	case r.fromSet[keyAccumulation] && accumulation > 0:
		if micro > 0 && !fixedMicro && batch%(accumulation*replicas) == 0 {
			r.follow(keyMicroBatch, share/accumulation, keyBatch)
		}
		return
	case fixedMicro:
	case r.DefaultMicroBatch > 0:
		micro = r.DefaultMicroBatch
	case batch%replicas != 0:
		micro = 1
	case micro == 0 && accumulation == 0:
		return
	default:
		if micro == 0 {
			micro = max(share/accumulation, 1)
		}
		for micro = min(micro, share, maxFactor); share%micro != 0; {
			micro--
		}
	}
	if r.follow(keyMicroBatch, micro, keyBatch); batch%(micro*replicas) == 0 {
		r.follow(keyAccumulation, share/micro, keyBatch)
	} else {
		delete(r.byPath, keyAccumulation) // the error then gives the nearest batch sizes that would do
	}
}

// fitRate gives LR to a scheduler that has a rate of its own, and scales its lowest rate along.
func (r resolver) fitRate() {
	kind := program.ScheduleKind(get(r.values, keyScheduler, ""))
	key := rateKey(kind)
	if r.LR == 0 || key == keyLR || r.fromSet[key] || !r.stated(keyLR) || !r.stated(key) && !ownsRate(kind) {
		return
	}
	rate, peak := get(r.values, keyLR, 0.0), get(r.values, key, 0.0)
	r.follow(key, rate, keyLR)
	for _, name := range []string{"warmup_min_lr", "cycle_min_lr", "base_lr"} {
		if floor := schedulerParams + name; r.stated(floor) && !r.fromSet[floor] && peak > 0 {
			scaled, _ := strconv.ParseFloat(fmt.Sprintf("%.12g", get(r.values, floor, 0.0)/peak*rate), 64) // as a person would write it
			r.follow(floor, scaled, keyLR)
		}
	}
	if r.autos = slices.DeleteFunc(r.autos, func(path string) bool { return path == key }); ownsRate(kind) {
		delete(r.byPath, keyLR) // it has had its effect
	}
}
