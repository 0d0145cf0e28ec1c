package config

import (
	"errors"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/passes/strategy"
)

func TestSplitsLeaveReplicas(t *testing.T) {
	const experts = "expert_parallel.enabled=true expert_parallel.autoep_size=2 "
	for _, test := range []struct {
		set             string
		splits          strategy.Splits
		replicas, nodes int
		note            string
	}{
		{"tensor_parallel.autotp_size=2 sequence_parallel_size=1 data_parallel_size=4", strategy.Splits{Tensor: 2}, 4, 0, ""},
		{"tensor_parallel.autotp_size=0 tensor_parallel.tp.tp_size=4 train_batch_size=8", strategy.Splits{Tensor: 4}, 2, 0, ""},
		{"tensor_parallel.tp_size=2 tensor_parallel.preset_model=llama", strategy.Splits{Tensor: 2}, 4, 0, "does not have: tensor_parallel.preset_model"},
		{"tensor_parallel.autotp_size=3 tensor_parallel.enabled=false", strategy.Splits{}, 8, 0, "no effect, as tensor_parallel.enabled = false"},
		{"sequence_parallel_size=2 pipeline.stages=2 data_parallel_size=8", strategy.Splits{Sequence: 2}, 2, 0, "no effect, as 2 replicas (8 ranks / pipeline"},
		{"expert_parallel.autoep_size=3", strategy.Splits{}, 8, 0, "no effect, as expert_parallel.enabled is not true"},
		{experts + "expert_parallel.route_scale=1.0 expert_parallel.load_balance_coeff=null dscc.global_loss=true", strategy.Splits{Experts: 2}, 8, 0, "route_scale"},
		{experts + "tensor_parallel.autotp_size=2 sequence_parallel_size=2", strategy.Splits{Tensor: 2, Sequence: 2, Experts: 2}, 2, 0, ""},
		{experts + "tensor_parallel.autotp_size=2 dscc.ddp_backend=slow_mo", strategy.Splits{Tensor: 2, Experts: 2}, 4, 4, ""},
	} {
		c, notes, err := onRanks(8, test.set)
		if err != nil {
			t.Errorf("%s: %v", test.set, err)
			continue
		}
		checkResolved(t, c)
		s, said := c.Strategy(), strings.Join(notes, "\n")
		if s.Splits != test.splits || s.Replicas() != test.replicas || c.Replicas() != test.replicas || s.NodeRanks != test.nodes || s.Mesh().Ranks() != 8 {
			t.Errorf("%s: got %+v with %d replicas and nodes of %d", test.set, s.Splits, s.Replicas(), s.NodeRanks)
		}
		if !strings.Contains(said, test.note) || test.note == "" && said != "" {
			t.Errorf("%s: got the notes %q, want %q", test.set, said, test.note)
		}
	}
}

func TestSplitsThatCannotWorkAreRefused(t *testing.T) {
	for set, want := range map[string]string{
		"tensor_parallel.autotp_size=3":                                                       "a replica takes 3 ranks (tensor_parallel.autotp_size 3)",
		"tensor_parallel.autotp_size=4 sequence_parallel_size=2 pipeline.stages=2":            "a multiple of 16",
		"tensor_parallel.autotp_size=4 tensor_parallel.tp.tp_size=2":                          "each sets the number of ranks",
		"tensor_parallel.autotp_size=4 train_batch_size=32 gradient_accumulation_steps=1":     "2 replicas (8 ranks / tensor_parallel.autotp_size 4) = 8",
		"expert_parallel.enabled=true expert_parallel.autoep_size=8 sequence_parallel_size=2": "does not divide the 4 replicas",
		"expert_parallel.enabled=true expert_parallel.top_k=1":                                "would change how tokens are routed",
		"expert_parallel.enabled=true expert_parallel.route_scale=2.5":                        "would change how tokens are routed",
		"sequence_parallel_size=2 dscc.reproducible=true":                                     "adds up its terms in another order",
		"sequence_parallel_size=4 dscc.sharding_strategy=HYBRID_SHARD dscc.nprocs_per_node=2": "a node must hold whole copies",
	} {
		if _, _, err := onRanks(8, set); !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want a refusal with %q", set, err, want)
		}
	}
}
