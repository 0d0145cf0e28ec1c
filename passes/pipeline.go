package passes

type pass struct {
	name string
	run  func(*compilation)
}

// pipeline is every pass, in order. A comment gives the reason where the order matters.
var pipeline = []pass{
	{"output", chooseOutput},
	{"padding", maskPadding},
	{"freeze", freeze},
	{"fold", fold},
	{"composites", findComposites}, // after fold, which turns masks and scales into constants
	{"layout", keepChannelsLast},
	{"indices", checkIndices}, // before loss, which states the range of its own labels
	{"units", assignUnits},
	{"precision", lowerPrecision}, // before loss, which stays float32, and autodiff, so that gradients round where values do
	{"loss", attachLoss},
	{"isolate", isolateUses},
	{"stages", cutStages}, // from here on, each stage of a pipeline is compiled alone
	{"evaluate", addEvaluation},
	{"attention", fuseAttention}, // before autodiff, which has another rule for what it marks
	{"autodiff", differentiate},
	{"reproducible", accumulateExactly}, // before simplify, while each term is still added on its own
	{"decompose", decompose},
	{"simplify", simplify},        // merges what gradient rules rebuilt with the forward pass's own
	{"fp8", lowerToFP8},           // after simplify, so that all matmuls of a tensor share its 8-bit form
	{"frozen", dropFrozenMasters}, // after autodiff, which freezes unused parameters, and fp8, which chooses what the model reads
	{"split", split},
	{"shard", shard}, // after split, so that backward gathers weights again and does not keep them
	{"reduce", insertReductions},
	{"fsdp-order-check", addOrderCheck},
	{"replicate", replicateBuffers},
	{"optimizer", addOptimizer},
	{"elide", elideSync},
	{"comm-cast", castForWire}, // after elide, which looks for bare reductions
	{"slowmo", addSlowMo},      // after wire, which would take its weights for gradients
	{"fp8-sum", addAdders},     // after wire, which makes the 8-bit sums
	{"pipeline-schedule", addTimetable},
	{"split-k", splitDeepMatMuls},
	{"chunk", chunkReductions},
	{"tidy", simplify},
	{"fuse", fuse},
	{"bucket", bucket}, // after fuse, which settles the order of kernels
	{"schedule", schedule},
	{"offload", offload}, // after schedule, so that copies go next to the kernels that need them
	{"memory", planMemory},
}
