// Package dscc compiles a whole training step ahead of time, and runs it across ranks.
//
// [Load] takes a file and [Compile] takes a model built in Go; both give a [Program]. Then
// [Program.Train] trains it on a data set, [Program.Run] hands each rank's engine to a loop of your
// own, and [Program.Save] writes a folder that runs where there is no LLVM.
package dscc

import (
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/launch"
)

// These come from the driver.
type (
	Backend       = launch.Backend
	Bucket        = driver.Bucket
	Candidate     = driver.Candidate
	Change        = driver.Change
	Checkpoints   = driver.Checkpoints
	Cluster       = driver.Cluster
	Device        = driver.Device
	Estimate      = driver.Estimate
	EvalOptions   = driver.EvalOptions
	Evaluation    = driver.Evaluation
	History       = driver.History
	Job           = driver.Job
	MemoryUse     = driver.MemoryUse
	Plan          = driver.Plan
	Prediction    = driver.Prediction
	Program       = driver.Program
	RunOptions    = driver.RunOptions
	Stage         = driver.Stage
	Step          = driver.Step
	StepTime      = driver.StepTime
	Summary       = driver.Summary
	TrainOptions  = driver.TrainOptions
	Verification  = driver.Verification
	VerifyOptions = driver.VerifyOptions
	Weights       = driver.Weights
)

// These come from the driver.
const (
	FolderVersion   = driver.FolderVersion
	Local           = launch.Local
	MPI             = launch.MPI
	NCCL            = launch.NCCL
	ChangeData      = driver.ChangeData
	ChangeShuffle   = driver.ChangeShuffle
	ChangeSchedule  = driver.ChangeSchedule
	ChangeOptimizer = driver.ChangeOptimizer
	ChangeModel     = driver.ChangeModel
	CPU             = driver.CPU
	CUDA            = driver.CUDA
	AnyDevice       = driver.AnyDevice
)

// These come from the driver.
var (
	ErrBadInput     = driver.ErrBadInput
	ErrDiffers      = driver.ErrDiffers
	ErrDiverged     = driver.ErrDiverged
	ErrInputChanged = driver.ErrInputChanged
	ErrNotFinite    = driver.ErrNotFinite
	CheckFolder     = driver.CheckFolder
	Compile         = driver.Compile
	ExportONNX      = driver.ExportONNX
	FolderFiles     = driver.FolderFiles
	Load            = driver.Load
	ModelFiles      = driver.ModelFiles
	Rank            = launch.Rank
	SavedLayout     = driver.SavedLayout
	Session         = launch.Session
	Suggest         = driver.Suggest
	Verify          = driver.Verify
	WeightFiles     = driver.WeightFiles
	Changes         = driver.Changes
)
