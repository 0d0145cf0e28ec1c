package config

import (
	"math"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// Prefixes of keys.
const (
	optimizerParams = "optimizer.params."
	schedulerParams = "scheduler.params."
	zero            = "zero_optimization."
	stage3          = zero + "stage3_" // these keys may leave out the "stage3_"
)

// Keys that more than one file names.
const (
	keyBatch         = "train_batch_size"
	keyMicroBatch    = "train_micro_batch_size_per_gpu"
	keyAccumulation  = "gradient_accumulation_steps"
	keyClipping      = "gradient_clipping"
	keyOptimizer     = "optimizer.type"
	keyLR            = optimizerParams + "lr"
	keyDecay         = optimizerParams + "weight_decay"
	keyBetas         = optimizerParams + "betas"
	keyGroups        = "dscc.param_groups"
	keyScheduler     = "scheduler.type"
	keyMaxLR         = schedulerParams + "warmup_max_lr"
	keyWarmupSteps   = schedulerParams + "warmup_num_steps"
	keyTotalSteps    = schedulerParams + "total_num_steps"
	keyLevel         = "dscc.amp_level"
	keyWhiteList     = "dscc.custom_white_list"
	keyBlackList     = "dscc.custom_black_list"
	keyMainGrad      = "dscc.main_grad"
	keyGradType      = "data_types.grad_accum_dtype"
	keyParamType     = "data_types.param_dtype"
	keyBufferType    = "data_types.buffer_dtype"
	keyWire          = "communication_data_type"
	keyPredivide     = "gradient_predivide_factor"
	keyBucketCap     = "dscc.bucket_cap_mb"
	keyReduceBucket  = zero + "reduce_bucket_size"
	keyStage         = zero + "stage"
	keyFP8           = "msamp.enabled"
	keyFP8Level      = "msamp.opt_level"
	keyLeanFP16      = "dscc.memory_efficient_fp16"
	keyBackend       = "dscc.ddp_backend"
	keyTPU           = "dscc.tpu"
	keyHook          = "dscc.ddp_comm_hook"
	keyBroadcast     = "dscc.broadcast_buffers"
	keyUnused        = "dscc.find_unused_parameters"
	keyBucketView    = "dscc.gradient_as_bucket_view"
	keyNodeRanks     = "dscc.nprocs_per_node"
	keySlowBase      = "dscc.slowmo_algorithm"
	keySlowPeriod    = "dscc.slowmo_frequency"
	keyStrategy      = "dscc.sharding_strategy"
	keyWrap          = "dscc.wrap"
	keyNoReshard     = "dscc.no_reshard_after_forward"
	keyWideScatter   = "dscc.fp32_reduce_scatter"
	keyStages        = "pipeline.stages"
	keyPartition     = "pipeline.partition"
	keyInterval      = "pipeline.activation_checkpoint_interval"
	keyCheckpointing = "activation_checkpointing"
	keyRecompute     = "dscc.recompute"
)

// status says what dscc does about a key.
type status uint8

const (
	statusBuilt   status = iota // the resolver reads it, if the other keys give it a meaning
	statusUnbuilt               // refused, but for the values that ask for nothing new
	statusIdle                  // it tunes or monitors something absent, and gets a note
)

// key is one row of the table.
type key struct {
	path    string // dotted; a last part of * stands for any name
	kind    kind
	status  status
	allows  []any    // of an unbuilt key, the values that dscc honours
	instead string   // of an unbuilt key, the advice, if allows does not say it
	auto    any      // what "auto" becomes: a value, derived, or nil if nothing supplies one
	owners  []string // of a key under params, the types that take it
}

// derived marks an "auto" whose value the resolver supplies: it follows from other keys, or is the default.
type derived struct{}

func built(path string, k kind) key { return key{path: path, kind: k} }

func unbuilt(path string, k kind, allows ...any) key {
	return key{path: path, kind: k, status: statusUnbuilt, allows: allows}
}

func idle(prefix string, k kind, names string) []key {
	var rows []key
	for name := range strings.FieldsSeq(names) {
		rows = append(rows, key{path: prefix + name, kind: k, status: statusIdle})
	}
	return rows
}

// offload lists switches that move state off a GPU, and the value that leaves it there.
func offload(prefix string, k kind, names string, off any) []key {
	rows := idle(prefix, k, names)
	for i := range rows {
		rows[i].status, rows[i].auto = statusBuilt, off
	}
	return rows
}

// feature is an unbuilt object with an "enabled" switch, whose other keys mean nothing while it is off.
func feature(names string) []key {
	var rows []key
	for name := range strings.FieldsSeq(names) {
		rows = append(rows, unbuilt(name+".enabled", boolean, false))
		rows = append(rows, idle(name+".", anything, "*")...)
	}
	return rows
}

func (k key) orAuto(value any) key {
	k.auto = value
	return k
}

func (k key) advise(instead string) key {
	k.instead = instead
	return k
}

func (k key) of(owners ...string) key {
	k.owners = owners
	return k
}

var (
	count     = integer(1, math.MaxInt32)
	steps     = integer(0, 1<<50)
	rankCount = integer(0, maxRanks)
	limit     = number(0, math.Inf(1))
	fraction  = number(0, 1)
	divisor   = number(1e-30, 1e30)
	rate      = perGroup(quantity)
	quantity  = number(0, math.MaxFloat32)
	scale     = number(0, program.MaxLossScale)

	optimizers = oneOf("Adam", "AdamW", "SGD", "Adagrad", "Lamb", "Lion", "OneBitAdam", "OneBitLamb", "ZeroOneAdam",
		"MuAdam", "MuAdamW", "MuSGD", "Muon", "Adadelta", "Adafactor", "Adamax", "ASGD", "LBFGS", "NAdam", "RAdam",
		"RMSprop", "Rprop", "SparseAdam").alias("Adam", "DeepSpeed_Adam")
	strategies = oneOf(fsdpNames()...)
	devices    = oneOf("none", "cpu", "nvme")
	dtypes     = oneOf("fp32", "fp16", "bf16").
			alias("fp32", "float32", "float", "torch.float32").
			alias("fp16", "float16", "half", "torch.float16").
			alias("bf16", "bfloat16", "bfp16", "torch.bfloat16")

	warmups = []string{"WarmupLR", "WarmupDecayLR", "WarmupCosineLR"}
	cycles  = []string{"CyclicLR", "OneCycleLR"}
)

// schedulerType has DeepSpeed's schedulers and PyTorch's. Of those, some take Python objects, and DeepSpeed
// gives ReduceLROnPlateau the batch size for its metric.
func schedulerType() key {
	names := slices.Concat(warmups, []string{"LRRangeTest", "OneCycle"})
	for _, kind := range program.TorchKinds() {
		names = append(names, string(kind))
	}
	k := unbuilt(keyScheduler, oneOf(append(names, "LambdaLR", "MultiplicativeLR", "SequentialLR", "ChainedScheduler", "ReduceLROnPlateau")...))
	for _, name := range names {
		k.allows = append(k.allows, name)
	}
	return k
}

// keys lists every known key. To build one, change its row and read it in the resolver.
// The values for "auto" are the Hugging Face Trainer's defaults.
var keys = slices.Concat(
	[]key{
		built(keyBatch, count).orAuto(derived{}),
		built(keyMicroBatch, count).orAuto(derived{}),
		built(keyAccumulation, count).orAuto(derived{}),
		built(keyClipping, limit).orAuto(1.0),
		unbuilt("sparse_gradients", boolean, false),
		unbuilt("gradient_allreduce_op", oneOf("mean", "sum"), "mean"),
		unbuilt("managed_gradient_accumulation", boolean, true),
		built(keyDropLast, boolean).orAuto(false),
		built("tensorboard.enabled", boolean),
		built("tensorboard.output_path", filePath),
		built("tensorboard.job_name", filePath),
		unbuilt("sparse_attention", anything),
		unbuilt("compression_training", anything),
		unbuilt("weight_quantization", anything),
		unbuilt("quantization", anything),
		built(keyGlobalLoss, boolean),

		unbuilt(keyOptimizer, optimizers, "Adam", "AdamW", "SGD", "Lion", "Lamb", "Adagrad"),
		built(keyLR, quantity).orAuto(5e-5),
		built(keyDecay, quantity).orAuto(0.0),
		built(keyBetas, betas).orAuto([2]float64{0.9, 0.999}).of("Adam", "AdamW", "Lion", "Lamb"),
		built(optimizerParams+"eps", quantity).orAuto(1e-8).of("Adam", "AdamW", "Lamb", "Adagrad"),
		built(optimizerParams+"bias_correction", boolean).of("Adam", "AdamW", "Lamb"),
		built(optimizerParams+"adam_w_mode", boolean).of("Adam", "AdamW"),
		built(optimizerParams+"torch_adam", boolean),
		built(optimizerParams+"decoupled_weight_decay", boolean).of("Adam"),
		unbuilt(optimizerParams+"amsgrad", boolean, false).of("Adam", "AdamW", "Lamb", "Adagrad"),
		built(optimizerParams+"momentum", number(0, 1)).of("SGD"),
		built(optimizerParams+"nesterov", boolean).of("SGD"),
		unbuilt(optimizerParams+"dampening", quantity, 0.0).of("SGD"),
		built(optimizerParams+"min_coeff", quantity).of("Lamb"),
		built(optimizerParams+"max_coeff", quantity).of("Lamb"),
		built(optimizerParams+"eps_inside_sqrt", boolean).of("Lamb"),
		built(optimizerParams+"initial_accumulator_value", quantity).of("Adagrad"),
		unbuilt(optimizerParams+"lr_decay", quantity, 0.0).of("Adagrad"),
		unbuilt(optimizerParams+"maximize", boolean, false),
		built("dscc.no_decay", boolean),
		built(keyGroups, anything),

		schedulerType(),
		built(schedulerParams+"warmup_min_lr", rate).orAuto(0.0).of("WarmupLR", "WarmupDecayLR"),
		built(keyMaxLR, rate).orAuto(derived{}).of("WarmupLR", "WarmupDecayLR"),
		built(keyWarmupSteps, steps).orAuto(0).of(warmups...),
		built(schedulerParams+"warmup_type", oneOf("log", "linear")).of(warmups...),
		built(keyTotalSteps, integer(1, maxSteps)).orAuto(derived{}).of("WarmupDecayLR", "WarmupCosineLR"),
		built(schedulerParams+"warmup_min_ratio", quantity).orAuto(derived{}).of("WarmupCosineLR"),
		built(schedulerParams+"cos_min_ratio", quantity).orAuto(derived{}).of("WarmupCosineLR"),
		built(schedulerParams+"lr_range_test_min_lr", rate).of("LRRangeTest"),
		built(schedulerParams+"lr_range_test_step_size", count).of("LRRangeTest"),
		built(schedulerParams+"lr_range_test_step_rate", quantity).of("LRRangeTest"),
		built(schedulerParams+"lr_range_test_staircase", boolean).of("LRRangeTest"),
		built(schedulerParams+"cycle_min_lr", rate).of("OneCycle"),
		built(schedulerParams+"cycle_max_lr", rate).of("OneCycle"),
		built(schedulerParams+"cycle_first_step_size", count).of("OneCycle"),
		built(schedulerParams+"cycle_second_step_size", steps).of("OneCycle"),
		built(schedulerParams+"cycle_first_stair_count", steps).of("OneCycle"),
		built(schedulerParams+"cycle_second_stair_count", steps).of("OneCycle"),
		built(schedulerParams+"decay_step_size", steps).of("OneCycle"),
		built(schedulerParams+"decay_lr_rate", quantity).of("OneCycle"),
		built(schedulerParams+"cycle_momentum", boolean).of("OneCycle", "CyclicLR", "OneCycleLR"),
		built(schedulerParams+"cycle_min_mom", beta).of("OneCycle"),
		built(schedulerParams+"cycle_max_mom", beta).of("OneCycle"),
		built(schedulerParams+"decay_mom_rate", quantity).of("OneCycle"),
		unbuilt(schedulerParams+"last_batch_iteration", integer(-1, 1<<50), -1),

		built(schedulerParams+"step_size", count).of("StepLR"),
		built(schedulerParams+"milestones", stepList).of("MultiStepLR"),
		built(schedulerParams+"gamma", quantity).of("StepLR", "MultiStepLR", "ExponentialLR", "CyclicLR"),
		built(schedulerParams+"factor", fraction).of("ConstantLR"),
		built(schedulerParams+"start_factor", fraction).of("LinearLR"),
		built(schedulerParams+"end_factor", fraction).of("LinearLR"),
		built(schedulerParams+"total_iters", count).of("ConstantLR", "LinearLR", "PolynomialLR"),
		built(schedulerParams+"power", quantity).of("PolynomialLR"),
		built(schedulerParams+"T_max", integer(1, maxSteps)).orAuto(derived{}).of("CosineAnnealingLR"),
		built(schedulerParams+"T_0", count).of("CosineAnnealingWarmRestarts"),
		built(schedulerParams+"T_mult", integer(1, program.MaxGrowth)).of("CosineAnnealingWarmRestarts"),
		built(schedulerParams+"eta_min", quantity).of("CosineAnnealingLR", "CosineAnnealingWarmRestarts"),
		built(schedulerParams+"base_lr", rate).of("CyclicLR"),
		built(schedulerParams+"max_lr", rate).of(cycles...),
		built(schedulerParams+"step_size_up", count).of("CyclicLR"),
		built(schedulerParams+"step_size_down", steps).of("CyclicLR"),
		built(schedulerParams+"mode", oneOf(program.Triangular, program.Triangular2, program.ExpRange)).of("CyclicLR"),
		built(schedulerParams+"base_momentum", perGroup(beta)).of(cycles...),
		built(schedulerParams+"max_momentum", perGroup(beta)).of(cycles...),
		built(schedulerParams+"total_steps", integer(1, maxSteps)).orAuto(derived{}).of("OneCycleLR"),
		built(schedulerParams+"epochs", count).of("OneCycleLR"),
		built(schedulerParams+"steps_per_epoch", count).of("OneCycleLR"),
		built(schedulerParams+"pct_start", fraction).of("OneCycleLR"),
		built(schedulerParams+"anneal_strategy", oneOf(program.AnnealCos, program.AnnealLinear)).of("OneCycleLR"),
		built(schedulerParams+"div_factor", divisor).of("OneCycleLR"),
		built(schedulerParams+"final_div_factor", divisor).of("OneCycleLR"),
		built(schedulerParams+"three_phase", boolean).of("OneCycleLR"),
		unbuilt(schedulerParams+"scale_fn", anything),
		unbuilt(schedulerParams+"last_epoch", integer(-1, 1<<50), -1),

		built("bf16.enabled", boolean).orAuto(false),
		unbuilt("bf16.bf16_master_weights_and_grads", boolean, false),
		unbuilt("bf16.bf16_optimizer_states", boolean, false),
		built("fp16.enabled", boolean).orAuto(false),
		built("fp16.loss_scale", scale).orAuto(derived{}),
		built("fp16.initial_scale_power", integer(0, 64)).orAuto(derived{}),
		built("fp16.loss_scale_window", steps).orAuto(derived{}),
		built("fp16.hysteresis", steps).orAuto(derived{}),
		built("fp16.consecutive_hysteresis", boolean).orAuto(derived{}),
		built("fp16.min_loss_scale", scale).orAuto(derived{}),
		unbuilt("fp16.fp16_master_weights_and_grads", boolean, false),
		unbuilt("amp.enabled", boolean, false).orAuto(false).advise("this is Apex; set " + keyLevel + " to O1 or O2 instead"),
		built(keyFP8, boolean).orAuto(false),
		built(keyFP8Level, oneOf(fp8Levels...)).orAuto(derived{}),
		built(keyLeanFP16, boolean),
		built(keyLevel, oneOf("O1", "O2")),
		built(keyWhiteList, words),
		built(keyBlackList, words),
		built(keyMainGrad, boolean),
		built(keyGradType, dtypes).orAuto(derived{}),
		unbuilt("data_types.keep_in_fp32_modules", anything).orAuto([]any{}),

		built(keyWire, dtypes).orAuto(derived{}),
		built("prescale_gradients", boolean),
		built(keyPredivide, number(1e-9, 1e9)),
		built(keyBucketCap, number(0, 1<<32)).orAuto(derived{}),
		built(keyReduceBucket, size).orAuto(derived{}),

		built(keyStage, integer(0, 3)),
		built(zero+"allgather_bucket_size", size).orAuto(derived{}),
		built(stage3+"prefetch_bucket_size", size).orAuto(derived{}),
		built(stage3+"max_live_parameters", size).orAuto(derived{}),
		built(stage3+"param_persistence_threshold", size).orAuto(derived{}),
		unbuilt(zero+"zenflow", anything),
		unbuilt(zero+"zeropp_loco_param", anything),
		unbuilt(zero+"zero_quantized_weights", boolean, false),
		unbuilt(zero+"zero_quantized_nontrainable_weights", boolean, false),
		unbuilt(zero+"zero_quantized_gradients", boolean, false),
		unbuilt(zero+"zero_hpz_partition_size", steps, 1, 0),
		unbuilt(zero+"mics_shard_size", integer(-1, maxRanks), -1, 0),

		built(keyTensor, rankCount).orAuto(1),
		built(tensorParallel+"tp_size", rankCount).orAuto(1),
		built(tensorParallel+"tp.tp_size", rankCount).orAuto(1),
		built(tensorParallel+"enabled", boolean), // no key of DeepSpeed's, but files switch the section off with it
		built(keySequence, rankCount).orAuto(1),
		built(expertParallel+"enabled", boolean),
		built(keyExperts, rankCount).orAuto(1),
		unbuilt(expertParallel+"expert_tensor_parallel_size", rankCount, 1, 0).advise(keyTensor + " splits the experts too; remove it"),

		built(keyStages, integer(1, maxRanks)).orAuto(1),
		built(keyPartition, word).orAuto(derived{}),
		built(keyPipelineSchedule, pipelineSchedules),
		built(keyChunks, integer(2, maxRanks)),
		built(keyInterval, steps).orAuto(derived{}),
		built(keyCheckpointing, boolean), // or DeepSpeed's object
		built(keyRecompute, switchOrWords),

		built(keyBackend, word),
		built(keyTPU, boolean),
		built(keyHook, oneOf("none", "fp16", "bf16")),
		built(keyBroadcast, boolean),
		built("dscc.heartbeat_timeout", number(-math.MaxInt32, math.MaxInt32)),
		built(keyNodeRanks, integer(1, maxRanks)),

		built("dscc.slowmo_momentum", number(0, 1)),
		built(keySlowBase, word),
		built("dscc.localsgd_frequency", count),
		built(keySlowPeriod, count),
		built("dscc.slowmo_lr", number(1e-9, 1e9)),

		built(keyStrategy, strategies),
		built(keyWrap, words),
		built("dscc.ignored_modules", words),
		built(keyNoReshard, boolean),
		built(keyWideScatter, boolean),
		built("dscc.check_order", boolean),
		built("dscc.no_sync", boolean),

		built(keyLoRARank, integer(1, 1<<16)),
		built(keyLoRAAlpha, divisor),
		built(keyLoRADropout, beta),
		built(keyLoRATargets, moduleNames),
		built(keyLoRAWhole, words),
		built(keyRSLoRA, boolean),
		built(keyFrozenDType, oneOf(string(strategy.FrozenF32), string(strategy.FrozenBF16), string(strategy.FrozenNF4)).alias("bf16", "bfloat16", "torch.bfloat16")),

		built(keyReproducible, boolean),
		built(keyReproducibleLimit, number(0x1p-20, 0x1p60)),
		built("dscc.collective_timeout", number(0, math.MaxInt32)),
	},
	feature(`autotuning curriculum_learning data_efficiency eigenvalue elasticity hybrid_engine nebula
		progressive_layer_drop quantize_training torch_autocast`),

	idle("", number(-1, math.Inf(1)), "steps_per_print"),
	idle("", limit, "vocabulary_size"),
	idle("", rankCount, keyReplicas), // the resolver only checks it
	idle("", boolean, `wall_clock_breakdown memory_breakdown dump_state zero_allow_untested_optimizer
		zero_force_ds_cpu_optimizer graph_harvesting use_data_before_expert_parallelism disable_allgather disable_python_gc
		deterministic_mode`),
	idle("", anything, `aio checkpoint comet comms_logger compile csv_monitor datastates flops_profiler log_level
		timers wandb seq_parallel_communication_data_type seq_parallel_comm_data_type amp.*`),
	idle(tensorParallel, anything, `dtype tp_overlap_comm vocab_parallel_lm_head vocab_parallel_ce_backend vocab_parallel_embedding
		injection_policy_tuple partition_config preset_model keep_module_on_host kernel_inject replace_with_kernel_inject
		tp_grain_size tp.tp_grain_size`),
	idle(expertParallel, anything, `preset_model use_grouped_mm grouped_mm_backend moe_layer_pattern expert_pattern router_pattern
		expert_w1 expert_w2 expert_w3 num_experts_attr top_k_attr has_shared_experts shared_experts_pattern shared_experts_gate_pattern`),
	idle(expertParallel, anything, routingKeys),      // the resolver only checks them
	idle("", dtypes, keyParamType+" "+keyBufferType), // the resolver only checks them
	idle(schedulerParams, anything, "verbose scale_mode"),
	idle("optimizer.", boolean, `legacy_fusion params.fused params.foreach params.capturable params.differentiable params.set_grad_none
		params.fp32_optimizer_states`),
	idle("fp16.", boolean, "auto_cast"),
	idle("fp16.", anything, "opt_level fp16_opt_level"),
	idle("bf16.", quantity, "loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale"),
	idle("bf16.", boolean, "consecutive_hysteresis auto_cast immediate_grad_update check_grad_overflow check_overflow"),
	idle("msamp.", boolean, "use_te"),
	idle(zero, boolean, `reduce_scatter contiguous_gradients allgather_partitions overlap_comm round_robin_gradients
		use_multi_rank_bucket_allreduce load_from_fp32_weights elastic_checkpoint legacy_stage1 ignore_unused_parameters
		mics_hierarchical_params_gather memory_efficient_linear pipeline_loading_checkpoint override_module_apply
		log_trace_cache_warnings enable_sanity_checks parameter_alignment compute_grad_norm retain_gpu_grad_partition_until_step
		save_muon_momentum_buffer_in_memory`),
	idle(zero, limit, "sub_group_size"),
	idle(zero, anything, "leaf_module reflow"),
	idle(stage3, boolean, `gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save
		use_all_reduce_for_fetch_params allgather_sequential`),
	idle(stage3, limit, "model_persistence_threshold module_granularity_threshold max_reuse_distance"),
	idle("pipeline.", anything, "seed_layers pipe_partitioned grad_partitioned use_reentrant"),
	idle("", boolean, keyUnused+" "+keyBucketView), // always true
	idle(keyCheckpointing+".", anything, "*"),      // they only tune, but one that is on asks for recomputation

	offload(zero, devices, "offload_optimizer.device offload_param.device", "none"),
	offload(zero, boolean, "cpu_offload cpu_offload_param cpu_offload_params", false),
	idle(zero, boolean, "cpu_offload_use_pin_memory"),
	offload("dscc.", boolean, "cpu_offload", false),
	idle(zero+"offload_optimizer.", anything, `nvme_path buffer_count pin_memory pipeline_read pipeline_write fast_init
		ratio super_offload cpuadam_cores_perc`),
	idle(zero+"offload_param.", anything, "nvme_path buffer_count buffer_size max_in_cpu pin_memory"),
)

// lookUp returns the row for a path, or nil.
func lookUp(path string) *key {
	parent, _ := splitPath(path)
	for _, want := range []string{path, parent + "*"} {
		if i := slices.IndexFunc(keys, func(k key) bool { return k.path == want }); i >= 0 {
			return &keys[i]
		}
	}
	return nil
}

// firstUnder returns the first row inside the object at path, or nil if there is no such object.
func firstUnder(path string) *key {
	if i := slices.IndexFunc(keys, func(k key) bool { return strings.HasPrefix(k.path, path+".") }); i >= 0 {
		return &keys[i]
	}
	return nil
}

// splitPath cuts after the last dot.
func splitPath(path string) (parent, name string) {
	i := strings.LastIndexByte(path, '.') + 1
	return path[:i], path[i:]
}
