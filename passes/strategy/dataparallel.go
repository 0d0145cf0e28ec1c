package strategy

import "github.com/dscc-dev/dscc/ir"

// DataParallel says how replicas are kept together. Its zero value is plain DDP: every rank holds everything,
// and gradients are summed once a step.
type DataParallel struct {
	Placement Placement // of each parameter that is in no unit
	Persist   int       // a parameter with no more elements than this is gathered only after updates, and never offloaded
	Units     *Units    // if not nil, parameters are gathered and reduced in units
	Buckets   Buckets
	SlowMo    *SlowMo // if not nil, only a node's own ranks sum their gradients

	BroadcastBuffers bool   // every replica takes the first one's buffers before a forward pass
	WhyNotNoSync     string // if not empty, backward passes without synchronisation are refused for this reason
}

// Placement says where the state of a parameter lives, and when it is gathered and reduced.
type Placement struct {
	Shard  RankSet // the ranks that share out its master, moments and gradient
	Gather Gather
	Eager  bool // each backward pass reduces its own gradient, so that no rank keeps a whole one
}

// RankSet is a set of data-parallel ranks.
type RankSet uint8

// The sets. What is sharded among a node's ranks is replicated across the nodes.
const (
	NoRanks RankSet = iota
	Replicas
	NodeRanks
)

// Gather says when sharded masters become the whole weights that the model reads.
type Gather uint8

// The times to gather.
const (
	AfterUpdate Gather = iota // and keep them
	InForward                 // and keep them for backward
	AtEachUse                 // in forward, and in backward again
)

// Units cuts a model into modules whose parameters are each gathered, and reduced, in one collective.
type Units struct {
	Wrap       []string // globs over module paths; each outermost match of one is a unit, and the rest is the root unit
	Ignored    []string // likewise; their parameters are in no unit
	Placement  Placement
	CheckOrder bool // the ranks compare their units before the first forward pass
}

// Buckets says how the collectives of single parameters are merged. Its sizes count elements.
// [Reduction.BucketBytes] is the size for gradients.
type Buckets struct {
	AfterUpdate int // the size at which a bucket of the gathers after an update closes
	Prefetch    int // likewise, of the gathers that a pass starts ahead of their use

	InParameterOrder bool // fill them in the order of the model's parameters, and not as kernels finish them
	NeverOverflow    bool // close one before it passes its size, and not after
}

// SlowMo says how nodes, which each train their own weights, are kept together.
type SlowMo struct {
	Gossip    bool // SGP, and otherwise LocalSGD
	Frequency int  // LocalSGD averages after every so many updates
	Momentum  float64
	Rate      float64
	Period    int // updates between slow steps
}

// Reduction says how gradients are summed over ranks.
type Reduction struct {
	Wire        ir.DType // the type they travel and are added in
	Predivide   float64  // each rank's is divided by this before the sum; the rest of the averaging follows it
	BucketBytes int      // a bucket closes on reaching this size, in the wire type
}
