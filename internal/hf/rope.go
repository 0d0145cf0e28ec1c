package hf

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// ropeFields are the fields of rotary positions. transformers 5 writes Parameters, and earlier versions the rest.
type ropeFields struct {
	RopeParameters *ropeParameters `json:"rope_parameters"`
	RopeScaling    *ropeParameters `json:"rope_scaling"`
	Theta          float64         `json:"rope_theta"`
	LocalTheta     float64         `json:"rope_local_base_freq"` // of sliding layers, which then take no scaling
	RotaryShare    float64         `json:"partial_rotary_factor"`
	TrainedLength  int             `json:"original_max_position_embeddings"`
	RopeLayers     []int           `json:"no_rope_layers"` // 1 for a layer that does rotate
	RopeInterval   int             `json:"no_rope_layer_interval"`
}

type ropeParameters struct {
	Kind          string  `json:"rope_type"`
	OldKind       string  `json:"type"`
	Theta         float64 `json:"rope_theta"`
	Share         float64 `json:"partial_rotary_factor"`
	Factor        float64 `json:"factor"`
	TrainedLength int     `json:"original_max_position_embeddings"`
	Gain          float64 `json:"attention_factor"`

	LowFactor  float64 `json:"low_freq_factor"`
	HighFactor float64 `json:"high_freq_factor"`

	BetaFast  float64 `json:"beta_fast"`
	BetaSlow  float64 `json:"beta_slow"`
	MScale    float64 `json:"mscale"`
	MScaleAll float64 `json:"mscale_all_dim"`
	Truncate  *bool   `json:"truncate"`

	ShortFactors []float64 `json:"short_factor"`
	LongFactors  []float64 `json:"long_factor"`

	Full    *ropeParameters `json:"full_attention"`
	Sliding *ropeParameters `json:"sliding_attention"`
}

// rotates reports whether layer i has rotary positions.
func (r *ropeFields) rotates(i int) bool {
	if r.RopeLayers != nil {
		return r.RopeLayers[i] != 0
	}
	return r.RopeInterval == 0 || (i+1)%r.RopeInterval != 0
}

// renameRope gives a kind of scaling the name that it has today.
func (r *ropeFields) renameRope(name string, earlier ...string) {
	if p := cmp.Or(r.RopeScaling, r.RopeParameters); p != nil && slices.Contains(earlier, cmp.Or(p.Kind, p.OldKind)) {
		p.Kind = name
	}
}

// rope is the rotary embedding of one type of layer, with every default filled in.
type rope struct {
	ropeParameters
	width        int // the elements of a head that turn
	maxPositions int
}

func (c *config) rope(f *family, t layerType) rope {
	given, theta := cmp.Or(c.RopeScaling, c.RopeParameters), c.Theta
	if t == slidingAttention && c.LocalTheta != 0 {
		given, theta = c.RopeParameters, c.LocalTheta
	}
	if given != nil {
		given = cmp.Or(map[layerType]*ropeParameters{fullAttention: given.Full, slidingAttention: given.Sliding}[t], given)
	}
	r := rope{ropeParameters: *cmp.Or(given, new(ropeParameters)), width: c.HeadWidth, maxPositions: c.MaxPositions}
	r.Kind, r.Theta = cmp.Or(r.Kind, r.OldKind, "default"), cmp.Or(r.Theta, theta)
	r.TrainedLength = cmp.Or(c.TrainedLength, r.TrainedLength, c.MaxPositions)
	if f.partialRotary {
		r.width = int(float64(c.HeadWidth) * min(cmp.Or(r.Share, c.RotaryShare, 1), 1))
	}
	return r
}

// frequencies is the angle for each position of each pair of elements, and the factor on their sines and cosines.
// Some kinds of scaling depend on the length of the sequence.
func (r rope) frequencies(length int) (angles []float64, gain float64, err error) {
	if r.width < 2 || r.width%2 != 0 || !(r.Theta > 0) {
		return nil, 0, fmt.Errorf("rotary positions cannot turn %d elements of a head with a rope_theta of %g; correct head_dim or rope_theta", r.width, r.Theta)
	}
	width, factor := float64(r.width), cmp.Or(r.Factor, float64(r.maxPositions)/float64(r.TrainedLength))
	theta, slowdown := r.Theta, func(int, float64) float64 { return 1 }
	switch gain = 1; r.Kind {
	case "default":
	case "linear":
		slowdown = func(int, float64) float64 { return factor }
	case "dynamic":
		theta *= math.Pow(factor*max(float64(length)/float64(r.maxPositions), 1)-(factor-1), width/(width-2))
	case "llama3": // slow pairs are slowed by the whole factor, fast ones not at all, and those between by a blend
		slowdown = func(_ int, angle float64) float64 {
			turns := float64(r.TrainedLength) * angle / (2 * math.Pi)
			return blend(factor, 1-(turns-r.LowFactor)/(r.HighFactor-r.LowFactor))
		}
	case "yarn":
		slowdown, gain = r.yarn(factor)
	case "longrope":
		factors := r.ShortFactors
		if len(factors) != r.width/2 || len(r.LongFactors) != r.width/2 {
			return nil, 0, fmt.Errorf("longrope needs a short_factor and a long_factor of %d numbers each; correct rope_scaling", r.width/2)
		} else if length > r.TrainedLength {
			factors = r.LongFactors
		}
		slowdown = func(i int, _ float64) float64 { return factors[i] }
		gain = cmp.Or(r.Gain, math.Sqrt(1+math.Log(max(factor, 1))/math.Log(float64(r.TrainedLength))))
	default:
		return nil, 0, fmt.Errorf("rope_type %.80q is not built; %s", r.Kind, exportIt)
	}
	for i := range r.width / 2 {
		angle := math.Pow(theta, -2*float64(i)/width)
		angles = append(angles, angle/slowdown(i, angle))
	}
	if !(slices.Min(angles) > 0 && slices.Max(angles) <= math.MaxFloat32) || r.Kind == "llama3" && r.HighFactor <= r.LowFactor {
		return nil, 0, fmt.Errorf("the factors of rope_type %q give no finite frequencies; correct rope_scaling", r.Kind)
	}
	return angles, gain, nil
}

// blend is the slowdown that mixes a frequency with its factor-th part, which gets a share from 0 to 1.
func blend(factor, share float64) float64 {
	share = min(max(share, 0), 1)
	return 1 / (1 - share + share/factor)
}

// yarn ramps from the pairs that turn often in the trained length, which stay, to those that do not turn once.
func (r rope) yarn(factor float64) (slowdown func(int, float64) float64, gain float64) {
	pairTurning := func(turns float64) float64 {
		return float64(r.width) * math.Log(float64(r.TrainedLength)/(turns*2*math.Pi)) / (2 * math.Log(r.Theta))
	}
	low, high := pairTurning(cmp.Or(r.BetaFast, 32)), pairTurning(cmp.Or(r.BetaSlow, 1))
	if r.Truncate == nil || *r.Truncate {
		low, high = math.Floor(low), math.Ceil(high)
	}
	low, high = max(low, 0), min(high, float64(r.width-1))
	magnitude := func(scale float64) float64 { return 0.1*scale*math.Log(max(factor, 1)) + 1 }
	if gain = magnitude(1); r.MScale != 0 && r.MScaleAll != 0 {
		gain = magnitude(r.MScale) / magnitude(r.MScaleAll)
	}
	return func(i int, _ float64) float64 { return blend(factor, (float64(i)-low)/cmp.Or(high-low, 0.001)) }, cmp.Or(r.Gain, gain)
}

// rotation is the cosine of each position's angles, and their sine with the sign that each half of a head needs.
// Both broadcast to [batch, length, heads, 2, pairs].
type rotation struct{ cos, sin *ir.Value }

func (g *graph) rotation(r rope) rotation {
	table := func(length int) (*ir.Value, float64) {
		angles, gain, _ := r.frequencies(length) // the config has been checked
		return g.Const(ir.TensorOf(ir.TypeOf(ir.F32, len(angles)), angles...)), gain
	}
	positions := g.Cast(g.positions(), ir.F32)
	positions = g.Reshape(positions, append(slices.Clone(positions.Shape), 1, 1, 1)...)
	frequencies, gain := table(g.tokens.Dim(1))
	switch {
	case g.givenPositions == nil:
	case g.cache != nil: // see CacheLimit
		frequencies, gain = table(g.cache.capacity)
	case r.Kind == "longrope": // the length is that of a row's longest sample
		short, _ := table(0)
		long, _ := table(r.TrainedLength + 1)
		last := g.Reduce(ir.OpReduceMax, positions, 1)
		frequencies = g.Select(g.Op(ir.OpLt, last, g.Like(last, float64(r.TrainedLength))), short, long)
	case r.Kind == "dynamic":
		frequencies, _ = table(0)
		if in := g.givenPositions.Global; in != nil { // beyond this, the frequencies would change with each token
			in.Limit = r.maxPositions
		}
	}
	angles := g.Mul(positions, frequencies)
	signs := g.Const(ir.TensorOf(ir.TypeOf(ir.F32, 2, 1), -gain, gain))
	return rotation{g.Scale(g.Op(ir.OpCos, angles), gain), g.Mul(g.Op(ir.OpSin, angles), signs)}
}

// rotate turns each pair (a, b) from the two halves of a head into (a·cos - b·sin, b·cos + a·sin).
// Exchanging the halves is a view, and so is its gradient.
func (g *graph) rotate(x *ir.Value, r rotation) *ir.Value {
	pairs, width := r.cos.Dim(-1), x.Dim(3)
	front := g.Narrow(x, 3, 0, 2*pairs)
	halves := g.Reshape(front, x.Dim(0), x.Dim(1), x.Dim(2), 2, pairs)
	exchanged := g.Slice(halves, []int{0, 0, 0, 1, 0}, []int{1, 1, 1, -1, 1}, halves.Shape)
	turned := g.Reshape(g.Add(g.Mul(halves, r.cos), g.Mul(exchanged, r.sin)), front.Shape...)
	if 2*pairs == width {
		return turned
	}
	return g.Concat(3, turned, g.Narrow(x, 3, 2*pairs, width-2*pairs))
}
