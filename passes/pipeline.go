package passes

type pass struct {
	name string
	run  func(*compilation)
}

// pipeline is every pass, in order. A comment gives the reason where the order matters.
// A pass sees one stage at a time, and all its entry points unless it is run for each.
var pipeline = []pass{
	{"output", eachEntry(chooseOutput)},
	{"padding", eachEntry(maskPadding)},
	{"lora", addAdapter}, // before freeze, whose globs may name its parameters
	{"freeze", freeze},
	{"global-loss", eachEntry(spanGlobalBatch)}, // after lora, whose dropout may lie in the head
	{"fold", fold},
	{"composites", eachEntry(findComposites)}, // after fold, which turns masks and scales into constants
	{"layout", eachEntry(keepChannelsLast)},
	{"indices", eachEntry(checkIndices)}, // before loss, which states the range of its own labels
	{"units", assignUnits},
	{"frozen-dtype", narrowFrozen},           // after units, which looks at the ops that read a parameter
	{"precision", eachEntry(lowerPrecision)}, // before loss, which stays float32, and autodiff, so that gradients round where values do
	{"loss", eachEntry(attachLoss)},
	{"isolate", eachEntry(isolateUses)},
	{"recompute", chooseRecomputed},
	{"partition", partitionModel}, // before autodiff, which transposes its collectives
	{"experts", splitExperts},     // after partition, which need not know where the rows go
	{"partial-sums", checkPartials},
	{"stages", cutStages}, // from here on, each stage of a pipeline is compiled alone
	{"evaluate", eachEntry(addEvaluation)},
	{"compact", compactRows},     // after evaluate, which decides whether the logits are an output
	{"attention", fuseAttention}, // before autodiff, which has another rule for what it marks
	{"autodiff", differentiate},
	{"hoist-head", eachEntry(hoistHead)}, // after autodiff, so that the head's backward pass goes with it
	{"reproducible", accumulateExactly},  // before simplify, while each term is still added on its own
	{"decompose", decompose},
	{"simplify", simplify},           // merges what gradient rules rebuilt with the forward pass's own
	{"approximate", markApproximate}, // after simplify, which would not merge a marked op with an unmarked one
	{"join-parts", joinParts},
	{"fp8", lowerToFP8},           // after simplify, so that all matmuls of a tensor share its 8-bit form
	{"logits", chunkLogits},       // after simplify, so that the loss and its gradient share their exponentials' sums
	{"align", alignRows},          // after logits, which looks for whole rows
	{"frozen", dropFrozenMasters}, // after autodiff, which freezes unused parameters, and fp8, which chooses what the model reads
	{"split", eachEntry(split)},
	{"fp8-layout", layOutFP8}, // after split, which settles what backward loads and what it quantizes again
	{"shard", shard},          // after split, so that backward gathers weights again and does not keep them
	{"reduce", eachEntry(insertReductions)},
	{"fsdp-order-check", addOrderCheck},
	{"replicate", replicateBuffers},
	{"optimizer", addOptimizer},
	{"elide", eachEntry(elideSync)},
	{"comm-cast", castForCommunication}, // after elide, which looks for bare reductions
	{"slowmo", addSlowMo},
	{"fp8-sum", addFP8Sums}, // after comm-cast, which makes the 8-bit sums
	{"pipeline-schedule", addPipelineSchedule},
	{"matvec", streamWeights},
	{"split-k", splitK},
	{"chunk", chunkReductions},
	{"tidy", simplify},
	{"fuse", fuse},
	{"weight-pass", addWeightPass}, // after fuse, which settles what each matmul reads
	{"bucket", bucket},             // after fuse, which settles the order of kernels
	{"schedule", schedule},
	{"offload", offload}, // after schedule, so that copies go next to the kernels that need them
	{"memory", planMemory},
}
