package option

// The options of a run.
const (
	Seed            Name = "RunOptions.Seed"
	Threads         Name = "RunOptions.Threads"
	Backend         Name = "RunOptions.Backend"
	Profile         Name = "RunOptions.Profile"
	Steps           Name = "TrainOptions.Steps"
	Epochs          Name = "TrainOptions.Epochs"
	NoShuffle       Name = "TrainOptions.NoShuffle"
	DropLast        Name = "TrainOptions.DropLast"
	EvalData        Name = "TrainOptions.EvalData"
	EvalEvery       Name = "TrainOptions.EvalEvery"
	Patience        Name = "TrainOptions.Patience"
	Save            Name = "TrainOptions.Save"
	NoSave          Name = "an empty TrainOptions.Fallback"
	Output          Name = "the output"
	AllowDivergence Name = "TrainOptions.AllowDivergence"
	CheckpointDir   Name = "Checkpoints.Dir"
	CheckpointEvery Name = "Checkpoints.Every"
	CheckpointKeep  Name = "Checkpoints.Keep"
	Resume          Name = "Checkpoints.Resume"
	AllowChange     Name = "Checkpoints.AllowChange"
)
