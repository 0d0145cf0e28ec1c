package main

import "github.com/dscc-dev/dscc/internal/option"

func init() { option.Spell(flagOf) }

// flagOf spells each option that a library's message may name.
var flagOf = map[option.Name]string{
	option.Set:           "--set",
	option.Ranks:         "--ranks",
	option.Loss:          "--loss",
	option.LossOutput:    "--loss-output",
	option.ClassAxis:     "--class-axis",
	option.Freeze:        "--freeze",
	option.Trainable:     "--trainable",
	option.Target:        "--target",
	option.Device:        "--device",
	option.Dims:          "--dim",
	option.Lengths:       "--lengths",
	option.MemoryLimit:   "--memory-limit",
	option.AllowMismatch: "--allow-mismatch",
	option.Tune:          "--tune",
	option.NoVerify:      "--no-verify",
	option.Weights:       "--weights",
	option.TotalSteps:    "--steps",
	option.TotalEpochs:   "--epochs",
	option.InputShapes:   "--data",

	option.Seed:            "--seed",
	option.Threads:         "--threads",
	option.Backend:         "--backend",
	option.Profile:         "--profile",
	option.Steps:           "--steps",
	option.Epochs:          "--epochs",
	option.NoShuffle:       "--no-shuffle",
	option.DropLast:        "--drop-last",
	option.EvalData:        "--eval-data",
	option.EvalEvery:       "--eval-every",
	option.Save:            "--save",
	option.NoSave:          "--no-save",
	option.Output:          "-o",
	option.AllowDivergence: "--allow-divergence",
	option.CheckpointDir:   "--checkpoint-dir",
	option.CheckpointEvery: "--checkpoint-every",
	option.CheckpointKeep:  "--checkpoint-keep",
	option.Resume:          "--resume",
	option.AllowChange:     "--allow-change",

	option.DataFormat:   "--data-format",
	option.Input:        "--input",
	option.Label:        "--label",
	option.Header:       "--header",
	option.Columns:      "--columns",
	option.ColumnOrder:  "--column-order",
	option.IgnoreColumn: "--ignore-column",
	option.IgnoreRow:    "--ignore-row",
	option.Classes:      "--classes",
	option.Decimal:      "--decimal",
}
