package config

import (
	"fmt"
	"strings"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// Names that fairseq uses.
const (
	pytorchDDP = "pytorch_ddp"
	localSGD   = "LocalSGD"
	sgp        = "SGP"
)

// dataParallel fills in how replicas are kept together. It needs c's sharding, pipeline and splits.
func (r resolver) dataParallel(c *Config) (err error) {
	if c.Backend, err = r.backend(); err != nil {
		return err
	}
	switch {
	case c.Backend != DDP && c.Sharding.Stage > 0:
		return r.conflict(r.backendKey(), keyStage, "ZeRO reduces gradients in its own way")
	case c.Backend.ownsWeights() && c.Pipeline.Stages > 1:
		return r.conflict(r.backendKey(), keyStages, fmt.Sprintf("%s needs every rank to run the whole model", c.Backend))
	}
	c.Heartbeat = max(get(r.values, "dscc.heartbeat_timeout", 0.0), 0)
	c.Timeout = get(r.values, "dscc.collective_timeout", 600.0)
	for _, path := range []string{keyUnused, keyBucketView} {
		if !get(r.values, path, true) {
			r.overrule(path, "compilation makes it always true")
		}
	}
	switch c.Backend {
	case DDP:
		c.BroadcastBuffers = get(r.values, keyBroadcast, false)
	case SlowMomentum:
		if c.SlowMo, err = r.slowMo(c.Replicas()); err != nil {
			return err
		}
		c.NodeRanks, err = r.nodeRanks(c.Splits, 1)
	case FullySharded:
		if c.FSDP, err = r.fsdp(); err != nil || c.FSDP.placement().Shard != strategy.NodeRanks {
			return err
		}
		if !r.stated(keyNodeRanks) {
			r.note("there is no %s, so all ranks form one node, and %s shards as %s does", keyNodeRanks, c.FSDP.Strategy, FullShard)
		}
		c.NodeRanks, err = r.nodeRanks(c.Splits, r.Ranks)
	}
	return err
}

// ownsWeights reports whether b moves weights between ranks, and not only gradients.
func (b Backend) ownsWeights() bool { return b == FullySharded || b == SlowMomentum }

// backendKey returns the key that chooses the backend.
func (r resolver) backendKey() string {
	switch {
	case get(r.values, keyTPU, false):
		return keyTPU
	case r.stated(keyBackend):
		return keyBackend
	case r.stated(keyStrategy):
		return keyStrategy
	case len(get[[]string](r.values, keyWrap, nil)) > 0:
		return keyWrap
	}
	return keyBackend
}

func (r resolver) backend() (Backend, error) {
	written := get(r.values, keyBackend, pytorchDDP)
	name, known := backends.convert(written)
	if !known {
		advice := fmt.Sprintf("%s must be %s", keyBackend, backends.want)
		if near := nearest(written, backends.choices); near != "" {
			advice = fmt.Sprintf("did you mean %s = %q?", keyBackend, near)
		}
		return DDP, fmt.Errorf("%s: %s; %s", "Unknown --ddp-backend", printable(written), advice) // fairseq's words
	}
	switch chooser := r.backendKey(); {
	case chooser == keyTPU:
		r.overrule(keyBackend, "%s overrides it", keyTPU)
		return TPU, nil
	case chooser != keyBackend:
		return FullySharded, nil
	case name == pytorchDDP:
		return DDP, nil
	}
	return Backend(name.(string)), nil
}

func (r resolver) dividesRanks(path string, n int) error {
	if r.Ranks%n != 0 {
		return fmt.Errorf("%s is %d, which does not divide the number of ranks, %d; change it, or make %v a multiple of %[2]d", path, n, r.Ranks, option.Ranks)
	}
	return nil
}

func (r resolver) fsdp() (FSDP, error) {
	noReshard, implied := get(r.values, keyNoReshard, false), FullShard
	if noReshard {
		implied = ShardGradOp
	}
	f := FSDP{
		Strategy:   Strategy(get(r.values, keyStrategy, string(implied))),
		Wrap:       get[[]string](r.values, keyWrap, nil),
		Ignored:    get[[]string](r.values, "dscc.ignored_modules", nil),
		CheckOrder: get(r.values, "dscc.check_order", false),
		NoSync:     get(r.values, "dscc.no_sync", false),
	}
	if noReshard && f.Strategy != implied {
		return f, r.conflict(keyNoReshard, keyStrategy, "it means "+string(implied))
	}
	if len(f.Wrap) == 0 && f.Strategy != NoShard {
		r.note("there is no %s, so the root is the only unit, and all its weights are gathered at once", keyWrap)
	}
	return f, nil
}

func (r resolver) slowMo(replicas int) (strategy.SlowMo, error) {
	base := get(r.values, keySlowBase, localSGD)
	s := strategy.SlowMo{
		Gossip:    !strings.EqualFold(base, localSGD),
		Frequency: 3,
		Momentum:  get(r.values, "dscc.slowmo_momentum", defaultSlowMomentum(replicas)),
		Rate:      get(r.values, "dscc.slowmo_lr", 1.0),
		Period:    get(r.values, keySlowPeriod, 48),
	}
	switch {
	case !s.Gossip:
		s.Frequency = get(r.values, "dscc.localsgd_frequency", s.Frequency)
	case isNearMiss(base, localSGD):
		return s, fmt.Errorf("%s would mean %s, as does every name but one; did you mean %q?", r.quote(keySlowBase), sgp, localSGD)
	case !strings.EqualFold(base, sgp):
		r.note("%s means %s, as does every name but %s", r.quote(keySlowBase), sgp, localSGD)
	}
	if s.Momentum == 0 && s.Rate == 1 {
		r.overrule(keySlowPeriod, "there is no slow step with dscc.slowmo_momentum 0 and dscc.slowmo_lr 1")
	}
	return s, nil
}

func defaultSlowMomentum(ranks int) float64 {
	switch {
	case ranks <= 16:
		return 0
	case ranks <= 32:
		return 0.2
	case ranks <= 64:
		return 0.5
	}
	return 0.6
}
