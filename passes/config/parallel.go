package config

import (
	"math"

	"github.com/dscc-dev/dscc/ir"
)

const (
	mebibyte           = 1 << 20
	defaultBucketBytes = 25 * mebibyte
)

func (r resolver) sharding() Sharding {
	s := Sharding{Stage: get(r.values, keyStage, 0)}
	switch s.Stage {
	case 1, 2:
		s.GatherBucket = get[int](r.values, zero+"allgather_bucket_size", 5e8)
	case 3:
		s.PrefetchBucket = get[int](r.values, stage3+"prefetch_bucket_size", 5e7)
		s.MaxLive = get[int](r.values, stage3+"max_live_parameters", 1e9)
		s.Persist = get[int](r.values, stage3+"param_persistence_threshold", 1e5)
	}
	return s
}

func (r resolver) reduction(gradType ir.DType, stage int) Reduction {
	wire := r.dtype(keyWire, gradType)
	predivide := get(r.values, keyPredivide, 1.0)
	switch {
	case get(r.values, "prescale_gradients", false):
		if predivide != 1 {
			r.overrule(keyPredivide, "prescale_gradients divides by the number of ranks")
		}
		predivide = float64(r.Ranks)
	case predivide == 1:
		predivide = defaultPredivide(wire, stage, r.Ranks)
	}
	return Reduction{Wire: wire, Predivide: predivide, BucketBytes: max(r.bucketBytes(wire), 1)}
}

// defaultPredivide divides first, as ZeRO does, where the order matters: a 16-bit sum can overflow.
func defaultPredivide(wire ir.DType, stage, ranks int) float64 {
	if wire != ir.F32 && stage > 0 {
		return float64(ranks)
	}
	return 1
}

func (r resolver) bucketBytes(wire ir.DType) int {
	if !r.stated(keyBucketCap) && (r.stated(keyReduceBucket) || r.isAuto(keyReduceBucket)) {
		return wire.Size() * get(r.values, keyReduceBucket, defaultBucketBytes/wire.Size())
	}
	r.overrule(keyReduceBucket, "%s is set", keyBucketCap)
	return int(math.Ceil(get(r.values, keyBucketCap, float64(defaultBucketBytes)/mebibyte) * mebibyte))
}
