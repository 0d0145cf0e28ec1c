package option

// The options of a job.
const (
	Set           Name = "Job.Set"
	Ranks         Name = "Job.Ranks"
	Loss          Name = "Job.Loss"
	LossOutput    Name = "Job.Output"
	ClassAxis     Name = "Job.ClassAxis"
	Freeze        Name = "Job.Freeze"
	TrainOnly     Name = "Job.TrainOnly"
	Trainable     Name = "Job.Trainable"
	Target        Name = "Job.Target"
	Device        Name = "Job.Device"
	Dims          Name = "Job.Dims"
	Lengths       Name = "Job.Lengths"
	MemoryLimit   Name = "Job.MemoryLimit"
	AllowMismatch Name = "Job.AllowMismatch"
	LossOnly      Name = "Job.LossOnly"
	Tune          Name = "Program.Tune"
	NoVerify      Name = "Job.NoVerify"
	Weights       Name = "Program.LoadWeights"
	TotalSteps    Name = "Job.TotalSteps"
	TotalEpochs   Name = "Job.Epochs"
	InputShapes   Name = "Job.InputShapes"
)
