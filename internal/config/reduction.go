package config

import (
	"math"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

const (
	mebibyte             = 1 << 20
	defaultBucketBytes   = 25 * mebibyte
	legacyBucketElements = 1 << 28
	boundlessBucketBytes = 1 << 52 // no model fills it
)

func (r resolver) reduction(c Config) (strategy.Reduction, error) {
	wire, hooked, err := r.wire(c)
	if err != nil {
		return strategy.Reduction{}, err
	}
	return strategy.Reduction{Wire: wire, Predivide: r.predivide(c, wire, hooked), BucketBytes: max(r.bucketBytes(c.Backend, wire), 1)}, nil
}

// wire reconciles DeepSpeed's key with fairseq's two, and reports whether the hook made the choice.
func (r resolver) wire(c Config) (wire ir.DType, hooked bool, err error) {
	implied, impliedBy := c.GradType, ""
	switch hook := r.hook(); {
	case hook != ir.Void && c.Backend == DDP:
		implied, impliedBy = hook, keyHook
	case hook != ir.Void:
		r.overrule(keyHook, "only %s has a hook; %s sets the wire type under every backend", pytorchDDP, keyWire)
	}
	if c.Backend == FullySharded && get(r.values, keyWideScatter, false) {
		implied, impliedBy = ir.F32, keyWideScatter
	}
	if wire = r.dtype(keyWire, implied); wire != implied && impliedBy != "" {
		err = r.conflict(impliedBy, keyWire, "each sets the type that gradients travel in")
	}
	return wire, impliedBy == keyHook, err
}

// hook returns the type that DDP's hook compresses gradients to, or Void if there is no hook.
func (r resolver) hook() ir.DType { return r.dtype(keyHook, ir.Void) }

func (r resolver) predivide(c Config, wire ir.DType, hooked bool) float64 {
	factor, prescale := get(r.values, keyPredivide, 1.0), get(r.values, "prescale_gradients", false)
	switch {
	case hooked || prescale:
		divider := "prescale_gradients"
		if hooked {
			divider = keyHook
		}
		if factor != 1 {
			r.overrule(keyPredivide, "%s divides by the number of replicas", divider)
		}
		return float64(c.Replicas())
	case factor != 1:
		return factor
	case wire == ir.F32:
		return 1 // the order matters only where a sum can overflow
	case c.Backend == FullySharded:
		return float64(rootFactor(c.Replicas()))
	case c.Backend == LegacyDDP || c.Sharding.Stage > 0:
		return float64(c.Replicas())
	}
	return 1
}

// rootFactor is FSDP's compromise between overflow and underflow: the smallest power of two
// that is at least √n or does not divide n.
func rootFactor(n int) int {
	q := 1
	for n%q == 0 && n/q > q {
		q *= 2
	}
	return q
}

func (r resolver) bucketBytes(backend Backend, wire ir.DType) int {
	fallback := defaultBucketBytes
	switch backend {
	case TPU:
		return boundlessBucketBytes
	case LegacyDDP:
		fallback = legacyBucketElements * wire.Size()
	}
	if !r.stated(keyBucketCap) && (r.stated(keyReduceBucket) || r.isAuto(keyReduceBucket)) {
		return wire.Size() * get(r.values, keyReduceBucket, fallback/wire.Size())
	}
	r.overrule(keyReduceBucket, "%s is set", keyBucketCap)
	return int(math.Ceil(get(r.values, keyBucketCap, float64(fallback)/mebibyte) * mebibyte))
}
