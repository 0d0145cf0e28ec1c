package config

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/passes/strategy"
)

const (
	tensorParallel = "tensor_parallel."
	expertParallel = "expert_parallel."

	keyTensor     = tensorParallel + "autotp_size"
	keySequence   = "sequence_parallel_size"
	keyExperts    = expertParallel + "autoep_size"
	keyReplicas   = "data_parallel_size"
	keyGlobalLoss = "dscc.global_loss"
)

// tensorKeys are the names that DeepSpeed's releases give to one number.
var tensorKeys = []string{keyTensor, tensorParallel + "tp_size", tensorParallel + "tp.tp_size"}

// These keys would make a model route its tokens otherwise than it says, unless the scales are 1.
const (
	routingChoices = "top_k score_func score_apply route_norm num_expert_groups num_limited_groups load_balance_coeff"
	routingScales  = "route_scale routed_scaling_factor"
	routingKeys    = routingChoices + " " + routingScales
)

// splits says how many ranks share out each part of the model, and refuses sizes that the ranks cannot be arranged in.
func (r resolver) splits(stages int) (s strategy.Splits, err error) {
	if s.Tensor, err = r.tensorRanks(); err != nil {
		return s, err
	}
	if s.Experts, err = r.expertRanks(); err != nil {
		return s, err
	}
	s.Sequence = r.splitSize(keySequence)
	c := Config{Ranks: r.Ranks, Pipeline: strategy.Pipeline{Stages: stages}, Splits: s}
	if each := stages * s.Ranks(); r.Ranks%each != 0 {
		return s, fmt.Errorf("a replica takes %d ranks (%s), which does not divide the number of ranks, %d; change that, or make %v a multiple of %[1]d",
			each, c.replicaFactors(" × "), r.Ranks, option.Ranks)
	}
	if s.Experts > 0 && c.Replicas()%s.Experts != 0 {
		return s, fmt.Errorf("%s is %d, but experts are spread over replicas, and it does not divide the %s; change it, or make %v a multiple of %d",
			keyExperts, s.Experts, c.sharers(), option.Ranks, s.Experts*stages*s.Ranks())
	}
	if n := get(r.values, keyReplicas, 0); n != 0 && n != c.Replicas() {
		r.overrule(keyReplicas, "%s share out each batch", c.sharers())
	}
	return s, nil
}

// splitSize is the number of ranks that a key asks for, or 0 if it leaves its part whole.
func (r resolver) splitSize(path string) int {
	if n := get(r.values, path, 1); n > 1 {
		return n
	}
	return 0
}

func (r resolver) tensorRanks() (ranks int, err error) {
	const keyOn = tensorParallel + "enabled"
	on, first := get(r.values, keyOn, true), ""
	for _, path := range tensorKeys {
		switch n := r.splitSize(path); {
		case n == 0:
		case !on:
			r.overrule(path, "%s", r.quote(keyOn))
		case ranks != 0 && n != ranks:
			return 0, r.conflict(first, path, "each sets the number of ranks that share out the weights")
		default:
			ranks, first = n, path
		}
	}
	return ranks, nil
}

func (r resolver) expertRanks() (int, error) {
	const keyOn = expertParallel + "enabled"
	ranks := r.splitSize(keyExperts)
	if !get(r.values, keyOn, false) {
		if ranks > 0 {
			r.overrule(keyExperts, "%s is not true", keyOn)
		}
		return 0, nil
	}
	for name := range strings.FieldsSeq(routingKeys) {
		path := expertParallel + name
		if neutral := strings.Contains(routingScales, name) && asNumber(r.byPath[path]) == 1; r.stated(path) && !neutral {
			return 0, fmt.Errorf("%s would change how tokens are routed, and dscc routes them as the model says; remove it, and change the model's config.json if you must",
				r.quote(path))
		}
	}
	return ranks, nil
}

// sharers names those who share out a batch.
func (c Config) sharers() string {
	if c.Replicas() == c.Ranks {
		return fmt.Sprintf("%d ranks", c.Ranks)
	}
	return fmt.Sprintf("%d replicas (%d ranks / %s)", c.Replicas(), c.Ranks, c.replicaFactors(" / "))
}

// replicaFactors lists the keys whose product is the number of ranks in a replica.
func (c Config) replicaFactors(separator string) string {
	var factors []string
	for i, n := range []int{c.Pipeline.Stages, c.Splits.Sequence, c.Splits.Tensor} {
		if n > 1 {
			factors = append(factors, fmt.Sprint([]string{keyStages, keySequence, keyTensor}[i], " ", n))
		}
	}
	return strings.Join(factors, separator)
}

// nodeRanks is the size of a node, which must hold every rank that a layer is split over.
func (r resolver) nodeRanks(s strategy.Splits, fallback int) (int, error) {
	layer := s.Ranks() * cmp.Or(s.Experts, 1)
	n := get(r.values, keyNodeRanks, max(fallback, layer))
	if n%layer != 0 {
		return 0, fmt.Errorf("%s is %d, but a node must hold whole copies of the model, and each is split over %d ranks; make it a multiple of %[3]d",
			keyNodeRanks, n, layer)
	}
	return n, r.dividesRanks(keyNodeRanks, n)
}

// addSplits adds the keys that give s to the root object.
func addSplits(root object, s strategy.Splits) {
	if s.Tensor > 1 {
		root["tensor_parallel"] = object{"autotp_size": s.Tensor}
	}
	if s.Sequence > 1 {
		root[keySequence] = s.Sequence
	}
	if s.Experts > 1 {
		root["expert_parallel"] = object{"enabled": true, "autoep_size": s.Experts}
	}
}
