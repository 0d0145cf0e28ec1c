package config

import (
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// onRanks resolves a micro-batch of 4 and some settings.
func onRanks(ranks int, set string) (c Config, notes []string, err error) {
	c, err = Parse("ds.json", []byte(with("")), Options{Ranks: ranks, Set: strings.Fields(set), Note: besideDefaults(func(s string) { notes = append(notes, s) })})
	return c, notes, err
}

func TestParallelAccepted(t *testing.T) {
	type change = func(*Config)
	fsdp := func(s Strategy, wrap ...string) change {
		return func(c *Config) { c.Backend, c.FSDP = FullySharded, FSDP{Strategy: s, Wrap: wrap} }
	}
	slowMo := func(nodeRanks int, s strategy.SlowMo) change {
		return func(c *Config) { c.Backend, c.NodeRanks, c.SlowMo = SlowMomentum, nodeRanks, s }
	}
	wire := func(dtype ir.DType, predivide float64) change {
		return func(c *Config) { c.Reduction.Wire, c.Reduction.Predivide = dtype, predivide }
	}
	backend := func(b Backend, bucketBytes int) change {
		return func(c *Config) { c.Backend, c.Reduction.BucketBytes = b, bucketBytes }
	}
	stages := func(n int, p strategy.Partition, pattern string) change {
		return func(c *Config) {
			c.Pipeline = strategy.Pipeline{Stages: n, Partition: p, Pattern: pattern, Schedule: strategy.OneForwardOneBackward}
		}
	}
	zeRO := func(stage int) change {
		return func(c *Config) { c.Sharding = Sharding{Stage: stage, GatherBucket: 5e8} }
	}
	fp8 := func(level strategy.FP8Level) change { return func(c *Config) { c.FP8 = level } }
	blocks := func(c *Config) { c.Recompute.Blocks = true }
	bf16 := func(c *Config) { c.Precision = ir.BF16 }
	fp16 := func(c *Config) {
		c.Precision, c.LossScale = ir.F16, program.LossScale{Initial: 65536, Dynamic: true, Window: 1000, Hysteresis: 2, Min: 1}
	}
	lean := func(c *Config) { fp16(c); c.GradType = ir.F16 }

	for _, test := range []struct {
		set     string
		changes []change
		notes   []string
	}{
		{"dscc.ddp_backend=c10d dscc.ddp_comm_hook=none dscc.tpu=false dscc.heartbeat_timeout=-1 dscc.cpu_offload=false", nil, nil},
		{"dscc.find_unused_parameters=true dscc.gradient_as_bucket_view=false", nil, []string{"view = false has no effect, as compilation makes it always true"}},
		{"dscc.broadcast_buffers=true dscc.heartbeat_timeout=2.5", []change{func(c *Config) { c.BroadcastBuffers, c.Heartbeat = true, 2.5 }}, nil},
		{"dscc.collective_timeout=0", []change{func(c *Config) { c.Timeout = 0 }}, nil},
		{"dscc.ddp_comm_hook=fp16", []change{wire(ir.F16, 8)}, nil},
		{"dscc.ddp_comm_hook=bf16 communication_data_type=bf16 gradient_predivide_factor=2 pipeline.stages=2",
			[]change{wire(ir.BF16, 4), stages(2, strategy.ByParameters, "")}, []string{"factor = 2 has no effect, as dscc.ddp_comm_hook divides"}},
		{"dscc.ddp_backend=no_c10d dscc.ddp_comm_hook=fp16 dscc.broadcast_buffers=true dscc.wrap=h.*",
			[]change{backend(LegacyDDP, 4<<28)}, []string{"only pytorch_ddp has a hook", "does not have: dscc.{broadcast_buffers, wrap}"}},
		{"dscc.ddp_backend=legacy_ddp communication_data_type=fp16", []change{backend(LegacyDDP, 2<<28), wire(ir.F16, 8)}, nil},
		{"dscc.ddp_backend=legacy_ddp dscc.bucket_cap_mb=2", []change{backend(LegacyDDP, 2<<20)}, nil},
		{"dscc.tpu=true dscc.ddp_backend=slowmo dscc.bucket_cap_mb=2", []change{backend(TPU, 1<<52)}, []string{"dscc.tpu overrides it", "does not have: dscc.bucket_cap_mb"}},

		{"dscc.ddp_backend=fully_sharded dscc.cpu_offload=true", []change{fsdp(FullShard), func(c *Config) { c.Offload = Offload{true, true} }}, []string{"the root is the only unit"}},
		{"dscc.sharding_strategy=no_shard", []change{fsdp(NoShard)}, nil},
		{"dscc.wrap=h.* dscc.no_reshard_after_forward=true dscc.nprocs_per_node=3", []change{fsdp(ShardGradOp, "h.*")}, []string{"does not have: dscc.nprocs_per_node"}},
		{`dscc.wrap=["h.*","*.mlp"] dscc.ignored_modules=wte dscc.check_order=true dscc.no_sync=true`,
			[]change{fsdp(FullShard, "h.*", "*.mlp"), func(c *Config) { c.FSDP.Ignored, c.FSDP.CheckOrder, c.FSDP.NoSync = []string{"wte"}, true, true }}, nil},
		{"dscc.wrap=h.* dscc.sharding_strategy=HYBRID_SHARD", []change{fsdp(HybridShard, "h.*"), func(c *Config) { c.NodeRanks = 8 }}, []string{"all ranks form one node"}},
		{"dscc.wrap=h.* dscc.sharding_strategy=HYBRID_SHARD dscc.nprocs_per_node=2", []change{fsdp(HybridShard, "h.*"), func(c *Config) { c.NodeRanks = 2 }}, nil},
		{"dscc.wrap=h.* dscc.memory_efficient_fp16=true", []change{fsdp(FullShard, "h.*"), lean, wire(ir.F16, 4)}, []string{"weights stay float32"}},
		{"dscc.wrap=h.* dscc.memory_efficient_fp16=true dscc.fp32_reduce_scatter=true", []change{fsdp(FullShard, "h.*"), lean}, []string{"weights stay float32"}},

		{"dscc.ddp_backend=slowmo", []change{slowMo(1, strategy.SlowMo{Frequency: 3, Rate: 1, Period: 48})}, nil},
		{"dscc.ddp_backend=slow_mo dscc.slowmo_algorithm=localsgd dscc.localsgd_frequency=2 dscc.slowmo_frequency=6 dscc.slowmo_lr=0.5 dscc.slowmo_momentum=0.7 dscc.nprocs_per_node=2",
			[]change{slowMo(2, strategy.SlowMo{Frequency: 2, Momentum: 0.7, Rate: 0.5, Period: 6})}, nil},
		{"dscc.ddp_backend=slow_mo dscc.slowmo_algorithm=sgp dscc.slowmo_frequency=6",
			[]change{slowMo(1, strategy.SlowMo{Gossip: true, Frequency: 3, Rate: 1, Period: 6})}, []string{"there is no slow step"}},
		{"dscc.ddp_backend=slow_mo dscc.slowmo_algorithm=Local dscc.localsgd_frequency=2",
			[]change{slowMo(1, strategy.SlowMo{Gossip: true, Frequency: 3, Rate: 1, Period: 48})}, []string{`"Local" means SGP`, "does not have: dscc.localsgd_frequency"}},

		{"dscc.recompute=true", []change{blocks}, nil},
		{"dscc.recompute=*.mlp activation_checkpointing.profile=true", []change{func(c *Config) { c.Recompute.Modules = []string{"*.mlp"} }}, []string{"does not have"}},
		{"dscc.recompute=false pipeline.activation_checkpoint_interval=1", nil, []string{"does not have"}},
		{"activation_checkpointing={partition_activations:true,profile:false}", []change{blocks}, []string{"activation_checkpointing recomputes", "does not have: activation_checkpointing.profile"}},
		{"activation_checkpointing.number_checkpoints=4", []change{blocks}, []string{"activation_checkpointing recomputes"}},
		{"activation_checkpointing=true", []change{blocks}, []string{"activation_checkpointing recomputes"}},
		{"activation_checkpointing={partition_activations:false,number_checkpoints:null} activation_checkpointing.profile=false", nil, []string{"does not have"}},
		{"activation_checkpointing={} pipeline.activation_checkpoint_interval=0", nil, nil},
		{"pipeline.activation_checkpoint_interval=2", []change{blocks}, []string{"interval = 2 recomputes"}},

		{"pipeline={stages:'auto',partition:'best'}", nil, []string{"pipeline.stages = 1"}},
		{"pipeline.partition=uniform", nil, []string{"as pipeline.stages is 1"}},
		{"pipeline.stages=4 pipeline.partition=Uniform train_batch_size=24", []change{stages(4, strategy.Uniform, ""), func(c *Config) { c.Accumulation = 3 }}, nil},
		{`pipeline.stages=2 pipeline.partition=TYPE:(?:Block|\S+MLP) prescale_gradients=true`, []change{stages(2, strategy.ByType, `(?:Block|\S+MLP)`), wire(ir.F32, 4)}, nil},
		{"pipeline.stages=2 pipeline.partition=cost zero_optimization.stage=2", []change{stages(2, strategy.ByCost, ""), zeRO(2)}, nil},
		{"pipeline.stages=2 zero_optimization.stage=2 fp16.enabled=true communication_data_type=fp16", []change{stages(2, strategy.ByParameters, ""), zeRO(2), fp16, wire(ir.F16, 4)}, nil},
		{"pipeline.stages=2 zero_optimization.stage=1 bf16.enabled=true", []change{stages(2, strategy.ByParameters, ""), zeRO(1), bf16}, nil},

		{"msamp={enabled:false,opt_level:'O3'}", nil, []string{"does not have: msamp.opt_level"}},
		{"msamp={enabled:true,use_te:true}", []change{fp8(1)}, []string{"does not have: msamp.use_te"}},
		{"msamp={enabled:true,opt_level:'o2'} dscc.ddp_backend=legacy_ddp bf16.enabled=true", []change{fp8(2), backend(LegacyDDP, 4<<28), bf16}, nil},
		{"msamp.enabled=true dscc.tpu=true dscc.ddp_comm_hook=none", []change{fp8(1), backend(TPU, 1<<52)}, nil},
		{"msamp={enabled:true,opt_level:'O3'} zero_optimization.stage=2 pipeline.stages=2 fp16.enabled=true", []change{fp8(3), zeRO(2), stages(2, strategy.ByParameters, ""), fp16}, nil},
	} {
		t.Run(test.set, func(t *testing.T) {
			got, notes, err := onRanks(8, test.set)
			if err != nil {
				t.Fatal(err)
			}
			want := defaults()
			want.Ranks = 8
			for _, change := range test.changes {
				change(&want)
			}
			if diff := cmp.Diff(want, got); diff != "" {
				t.Errorf("(-want +got):\n%s", diff)
			}
			if !slices.EqualFunc(notes, test.notes, strings.Contains) {
				t.Errorf("notes are %q, want %q", notes, test.notes)
			}
			checkResolved(t, got)
		})
	}
}

func TestParallelRefused(t *testing.T) {
	for set, want := range map[string]string{
		"dscc.ddp_backend=horovod":              "Unknown --ddp-backend: horovod; dscc.ddp_backend must be one of pytorch_ddp,",
		"dscc.ddp_backend=legacy-ddp":           `Unknown --ddp-backend: legacy-ddp; did you mean dscc.ddp_backend = "legacy_ddp"?`,
		"dscc.ddp_backend=[1]":                  "it must be a name",
		"dscc.recompute=[1]":                    "it must be true, false or a list",
		"pipeline.stages=3":                     "pipeline.stages is 3, which does not divide the number of ranks, 8",
		"pipeline.partition=profile":            "one of parameters, uniform, cost, or type:REGEX",
		"pipeline.partition=type:":              "or type:REGEX",
		"pipeline.partition=type:(a":            "missing closing )",
		"pipeline.stages=4 train_batch_size=12": "4 × 2 replicas (8 ranks / pipeline.stages 4) = 8; make it 8 or 16",

		"pipeline.stages=4 train_batch_size=32 gradient_accumulation_steps=1": "× 2 replicas (8 ranks / pipeline.stages 4) = 8; change one",
		"pipeline.stages=2 bf16.enabled=true zero_optimization.stage=2":       "PP+BF16 only work for ZeRO Stage 1",
		"pipeline.stages=2 dscc.amp_level=O2 zero_optimization.stage=3":       "PP+BF16 only work for ZeRO Stage 1",
		"dscc.ddp_backend=slowmo dscc.nprocs_per_node=3":                      "dscc.nprocs_per_node is 3, which does not divide",
		"dscc.sharding_strategy=HYBRID_SHARD dscc.nprocs_per_node=16":         "dscc.nprocs_per_node is 16, which does not divide",
		"msamp.enabled=true msamp.opt_level=O3":                               "O3 requires ZeRO 1 or 2",
	} {
		if _, _, err := onRanks(8, set); !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v\nwant bad input with %s", set, err, want)
		}
	}
}

// Either setting of a pair is fine alone, and the refusal of both names both.
func TestConflictsNameBothKeys(t *testing.T) {
	for first, others := range map[string]string{
		"zero_optimization.stage=1": `dscc.ddp_backend=fully_sharded dscc.ddp_backend=slowmo dscc.ddp_backend=no_c10d dscc.tpu=true
			dscc.wrap=h.* dscc.sharding_strategy=NO_SHARD`,
		"pipeline.stages=2": "dscc.ddp_backend=fully_sharded dscc.ddp_backend=slow_mo dscc.wrap=h.* zero_optimization.stage=3",
		"msamp.enabled=true": `zero_optimization.stage=3 dscc.ddp_backend=slow_mo dscc.wrap=h.* dscc.amp_level=O1 dscc.ddp_comm_hook=fp16
			data_types.grad_accum_dtype=bf16 dscc.memory_efficient_fp16=true optimizer.type=Lamb`,
		"dscc.memory_efficient_fp16=true":             "bf16.enabled=true data_types.grad_accum_dtype=fp32 dscc.main_grad=true",
		"dscc.ddp_comm_hook=fp16":                     "communication_data_type=fp32",
		"dscc.no_reshard_after_forward=true":          "dscc.sharding_strategy=FULL_SHARD",
		"dscc.fp32_reduce_scatter=true dscc.wrap=h.*": "communication_data_type=bf16",
	} {
		for second := range strings.FieldsSeq(others) {
			_, _, both := onRanks(8, first+" "+second)
			for _, set := range []string{first, second} {
				if _, _, err := onRanks(8, set); err != nil {
					t.Errorf("%s: %v", set, err)
				}
				if path, _, _ := strings.Cut(set, "="); !errors.Is(both, badinput.Err) || !strings.Contains(both.Error(), path+" = ") {
					t.Errorf("%s %s: got %v, want bad input that names %s", first, second, both, path)
				}
			}
		}
	}
}

func TestDefaultsByRanks(t *testing.T) {
	for ranks, want := range map[int]float64{16: 0, 17: 0.2, 32: 0.2, 33: 0.5, 64: 0.5, 65: 0.6} {
		if c, _, err := onRanks(ranks, "dscc.ddp_backend=slow_mo"); err != nil || c.SlowMo.Momentum != want {
			t.Errorf("%d ranks: slow momentum %g, %v, want %g", ranks, c.SlowMo.Momentum, err, want)
		}
	}
	for ranks, want := range map[int]float64{1: 1, 2: 2, 3: 2, 4: 2, 6: 4, 8: 4, 16: 4, 25: 2, 32: 8, 100: 8} {
		if c, _, err := onRanks(ranks, "dscc.wrap=h.* communication_data_type=bf16"); err != nil || c.Reduction.Predivide != want {
			t.Errorf("%d ranks: FSDP divides first by %g, %v, want %g", ranks, c.Reduction.Predivide, err, want)
		}
	}
}

func TestEpochsCountReplicas(t *testing.T) {
	c, err := Load("", Options{Ranks: 8, Epochs: 3, Samples: 160, Set: []string{"pipeline.stages=4", "scheduler.type=WarmupDecayLR"}})
	if want := 3 * 160 / (2 * defaultMicroBatch); err != nil || c.Schedule.TotalSteps != want {
		t.Errorf("the run has %d steps, %v, want %d", c.Schedule.TotalSteps, err, want)
	}
}

func TestRandomMixesReadBack(t *testing.T) {
	settings := strings.Fields(`dscc.ddp_backend=c10d dscc.ddp_backend=no_c10d dscc.ddp_backend=slowmo dscc.ddp_backend=fully_sharded
		dscc.tpu=true dscc.ddp_comm_hook=bf16 dscc.bucket_cap_mb=0.3 dscc.broadcast_buffers=true dscc.heartbeat_timeout=9 dscc.wrap=h.*
		dscc.sharding_strategy=HYBRID_SHARD dscc.no_reshard_after_forward=true dscc.nprocs_per_node=2 dscc.fp32_reduce_scatter=true
		dscc.memory_efficient_fp16=true dscc.slowmo_algorithm=SGP dscc.localsgd_frequency=5 dscc.recompute=["true"] dscc.amp_level=O2
		dscc.main_grad=false activation_checkpointing.profile=true pipeline.stages=2 pipeline.partition=type:a:b msamp.enabled=true
		msamp.opt_level=O3 zero_optimization.stage=2 zero_optimization.reduce_bucket_size=auto communication_data_type=fp16
		prescale_gradients=true gradient_predivide_factor=3 bf16.enabled=true fp16.enabled=true`)
	const trials = 1000
	random, resolved := rand.New(rand.NewPCG(1, 2)), 0
	for range trials {
		var set []string
		for range 1 + random.IntN(7) {
			set = append(set, settings[random.IntN(len(settings))])
		}
		if c, _, err := onRanks(1+random.IntN(8), strings.Join(set, " ")); err == nil {
			resolved++
			checkResolved(t, c)
		}
	}
	if resolved < trials/2 {
		t.Errorf("only %d of %d mixes resolve", resolved, trials)
	}
}
