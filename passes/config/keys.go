package config

import (
	"math"
	"slices"
	"strings"
)

// Keys that more than one file names.
const (
	keyBatch        = "train_batch_size"
	keyMicroBatch   = "train_micro_batch_size_per_gpu"
	keyAccumulation = "gradient_accumulation_steps"
	keyOptimizer    = "optimizer.type"
	keyScheduler    = "scheduler.type"
	keyLR           = "optimizer.params.lr"
	keyMaxLR        = "scheduler.params.warmup_max_lr"
	keyWarmupSteps  = "scheduler.params.warmup_num_steps"
	keyBucketCap    = "dscc.bucket_cap_mb"
	keyReduceBucket = "zero_optimization.reduce_bucket_size"
)

// status says what dscc does about a key.
type status uint8

const (
	statusBuilt   status = iota // resolve reads it
	statusUnbuilt               // refused, but for the values that ask for nothing new
	statusIdle                  // it tunes or monitors something absent, and gets a note
)

// key is one row of the table.
type key struct {
	path   string // dotted; a last part of * stands for any name
	kind   kind
	status status
	allows []any    // of an unbuilt key, the values that dscc honours
	auto   any      // what "auto" becomes: a value, derived, or nil if nothing supplies one
	owners []string // of a key under params, the types that take it
}

// derived marks an "auto" whose value follows from other keys.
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

func (k key) of(owners ...string) key {
	k.owners = owners
	return k
}

var (
	count    = integer(1, math.MaxInt32)
	steps    = integer(0, 1<<50)
	quantity = number(0, math.MaxFloat32)

	optimizers = oneOf("Adam", "AdamW", "SGD", "Adagrad", "Lamb", "Lion", "OneBitAdam", "OneBitLamb", "ZeroOneAdam",
		"MuAdam", "MuAdamW", "MuSGD", "Muon", "Adadelta", "Adafactor", "Adamax", "ASGD", "LBFGS", "NAdam", "RAdam",
		"RMSprop", "Rprop", "SparseAdam")
	schedulers = oneOf("WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "LRRangeTest", "OneCycle")
	backends   = oneOf("pytorch_ddp", "c10d", "legacy_ddp", "no_c10d", "slow_mo", "slowmo", "fully_sharded")
	strategies = oneOf("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD")
	devices    = oneOf("none", "cpu", "nvme")
	dtypes     = oneOf("fp32", "fp16", "bf16", "bfp16")
)

const lossScaling = "loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale"

// keys lists every known key. To build one, change its row and read it in resolve.go.
// The values for "auto" are the Hugging Face Trainer's defaults.
var keys = slices.Concat(
	[]key{
		built(keyBatch, count).orAuto(derived{}),
		built(keyMicroBatch, count).orAuto(derived{}),
		built(keyAccumulation, count).orAuto(derived{}),
		built("gradient_clipping", quantity).orAuto(1.0),
		unbuilt("prescale_gradients", boolean, false),
		unbuilt("gradient_predivide_factor", quantity, 1.0),
		unbuilt("sparse_gradients", boolean, false),
		unbuilt("disable_allgather", boolean, false),
		unbuilt("dataloader_drop_last", boolean, false),
		unbuilt("sequence_parallel_size", count, 1),
		unbuilt("sparse_attention", anything),
		unbuilt("compression_training", anything),
		unbuilt("weight_quantization", anything),
		unbuilt("tensor_parallel", anything),

		unbuilt(keyOptimizer, optimizers, "Adam", "AdamW", "SGD"),
		built(keyLR, quantity).orAuto(5e-5),
		built("optimizer.params.weight_decay", quantity).orAuto(0.0),
		built("optimizer.params.betas", betas).orAuto([2]float64{0.9, 0.999}).of("Adam", "AdamW"),
		built("optimizer.params.eps", quantity).orAuto(1e-8).of("Adam", "AdamW"),
		built("optimizer.params.bias_correction", boolean).of("Adam", "AdamW"),
		built("optimizer.params.adam_w_mode", boolean).of("Adam", "AdamW"),
		unbuilt("optimizer.params.amsgrad", boolean, false).of("Adam", "AdamW"),
		built("optimizer.params.momentum", number(0, 1)).of("SGD"),
		built("optimizer.params.nesterov", boolean).of("SGD"),
		unbuilt("optimizer.params.dampening", quantity, 0.0).of("SGD"),
		unbuilt("optimizer.params.maximize", boolean, false),

		unbuilt(keyScheduler, schedulers, "WarmupLR"),
		built("scheduler.params.warmup_min_lr", quantity).orAuto(0.0),
		built(keyMaxLR, quantity).orAuto(derived{}),
		built(keyWarmupSteps, steps).orAuto(0),
		built("scheduler.params.warmup_type", oneOf("log", "linear")),
		unbuilt("scheduler.params.last_batch_iteration", integer(-1, 1<<50), -1),
		unbuilt("scheduler.params.total_num_steps", steps).of("WarmupDecayLR", "WarmupCosineLR"),
		unbuilt("scheduler.params.warmup_min_ratio", quantity).of("WarmupCosineLR"),
		unbuilt("scheduler.params.cos_min_ratio", quantity).of("WarmupCosineLR"),

		built("bf16.enabled", boolean).orAuto(false),
		unbuilt("bf16.bf16_master_weights_and_grads", boolean, false),
		unbuilt("bf16.bf16_optimizer_states", boolean, false),
		unbuilt("fp16.enabled", boolean, false).orAuto(false),
		unbuilt("amp.enabled", boolean, false).orAuto(false),
		unbuilt("msamp.enabled", boolean, false),
		unbuilt("communication_data_type", dtypes, "fp32"),
		unbuilt("data_types.grad_accum_dtype", dtypes, "fp32"),

		unbuilt("zero_optimization.stage", integer(0, 3), 0),
		built(keyReduceBucket, integer(0, 1<<50)).orAuto(defaultBucketBytes / 4),
		unbuilt("zero_optimization.offload_optimizer.device", devices, "none"),
		unbuilt("zero_optimization.offload_param.device", devices, "none"),
		unbuilt("zero_optimization.cpu_offload", boolean, false),
		unbuilt("zero_optimization.cpu_offload_param", boolean, false),
		unbuilt("zero_optimization.zero_quantized_weights", boolean, false),
		unbuilt("zero_optimization.zero_quantized_nontrainable_weights", boolean, false),
		unbuilt("zero_optimization.zero_quantized_gradients", boolean, false),
		unbuilt("zero_optimization.zero_hpz_partition_size", count, 1),
		unbuilt("zero_optimization.mics_shard_size", integer(-1, maxRanks), -1),

		unbuilt("pipeline.stages", integer(1, maxRanks), 1),

		built(keyBucketCap, number(0, 1<<32)).orAuto(float64(defaultBucketBytes) / mebibyte),
		unbuilt("dscc.ddp_backend", backends, "pytorch_ddp", "c10d"),
		unbuilt("dscc.ddp_comm_hook", oneOf("none", "fp16"), "none"),
		unbuilt("dscc.tpu", boolean, false),
		unbuilt("dscc.broadcast_buffers", boolean, false),
		unbuilt("dscc.heartbeat_timeout", number(-1, math.MaxInt32), -1.0, 0.0),
		unbuilt("dscc.slowmo_momentum", number(0, 1)),
		unbuilt("dscc.slowmo_algorithm", anything),
		unbuilt("dscc.localsgd_frequency", count),
		unbuilt("dscc.nprocs_per_node", integer(1, maxRanks)),
		unbuilt("dscc.memory_efficient_fp16", boolean, false),
		unbuilt("dscc.cpu_offload", boolean, false),
		unbuilt("dscc.no_reshard_after_forward", boolean, false),
		unbuilt("dscc.fp32_reduce_scatter", boolean, false),
		unbuilt("dscc.sharding_strategy", strategies, "NO_SHARD"),
		unbuilt("dscc.wrap", anything),
		unbuilt("dscc.ignored_modules", anything),
		unbuilt("dscc.check_order", boolean, false),
		unbuilt("dscc.amp_level", oneOf("O1", "O2")),
		unbuilt("dscc.main_grad", boolean, true),
		unbuilt("dscc.custom_white_list", anything),
		unbuilt("dscc.custom_black_list", anything),
		unbuilt("dscc.recompute", anything),
		unbuilt("dscc.reproducible", boolean, false),
		unbuilt("dscc.collective_timeout", number(0, math.MaxInt32)),
	},
	feature(`autotuning compile curriculum_learning data_efficiency eigenvalue elasticity hybrid_engine nebula
		progressive_layer_drop quantize_training torch_autocast`),

	idle("", steps, "steps_per_print"),
	idle("", boolean, `wall_clock_breakdown memory_breakdown dump_state zero_allow_untested_optimizer
		zero_force_ds_cpu_optimizer graph_harvesting use_data_before_expert_parallel_`),
	idle("", anything, `activation_checkpointing aio checkpoint comet comms_logger csv_monitor flops_profiler tensorboard
		timers wandb seq_parallel_communication_data_type amp.*`),
	idle("optimizer.", boolean, "legacy_fusion params.torch_adam params.fused params.foreach params.set_grad_none params.fp32_optimizer_states"),
	idle("fp16.", quantity, lossScaling),
	idle("fp16.", boolean, "consecutive_hysteresis auto_cast fp16_master_weights_and_grads"),
	idle("fp16.", anything, "opt_level fp16_opt_level"),
	idle("bf16.", quantity, lossScaling),
	idle("bf16.", boolean, "consecutive_hysteresis auto_cast immediate_grad_update check_grad_overflow"),
	idle("msamp.", oneOf("O1", "O2", "O3"), "opt_level"),
	idle("msamp.", boolean, "use_te"),
	idle("zero_optimization.", boolean, `reduce_scatter contiguous_gradients allgather_partitions overlap_comm
		round_robin_gradients use_multi_rank_bucket_allreduce load_from_fp32_weights elastic_checkpoint legacy_stage1
		ignore_unused_parameters cpu_offload_use_pin_memory mics_hierarchical_params_gather memory_efficient_linear
		pipeline_loading_checkpoint override_module_apply log_trace_cache_warnings
		gather_16bit_weights_on_model_save stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save
		use_all_reduce_for_fetch_params stage3_use_all_reduce_for_fetch_params`),
	idle("zero_optimization.", quantity, `allgather_bucket_size sub_group_size
		prefetch_bucket_size stage3_prefetch_bucket_size
		param_persistence_threshold stage3_param_persistence_threshold
		model_persistence_threshold stage3_model_persistence_threshold
		module_granularity_threshold stage3_module_granularity_threshold
		max_live_parameters stage3_max_live_parameters max_reuse_distance stage3_max_reuse_distance`),
	idle("zero_optimization.offload_optimizer.", anything, "nvme_path buffer_count pin_memory pipeline_read pipeline_write fast_init ratio"),
	idle("zero_optimization.offload_param.", anything, "nvme_path buffer_count buffer_size max_in_cpu pin_memory"),
	idle("pipeline.", anything, "partition seed_layers activation_checkpoint_interval pipe_partitioned grad_partitioned use_reentrant"),
	idle("dscc.", boolean, "find_unused_parameters gradient_as_bucket_view"),
)

// elsewhere gives the right key for a name that other trainers use, or that DeepSpeed refuses.
var elsewhere = map[string]string{
	"max_grad_norm":               "gradient_clipping",
	"clip_grad":                   "gradient_clipping",
	"learning_rate":               keyLR,
	"batch_size":                  keyBatch,
	"per_device_train_batch_size": keyMicroBatch,
	"micro_batch_size":            keyMicroBatch,
	"warmup_steps":                keyWarmupSteps,
}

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
