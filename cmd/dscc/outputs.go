package main

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/overlap"
	"github.com/dscc-dev/dscc/internal/store/checkpoint"
	"github.com/dscc-dev/dscc/internal/store/modelfolder"
)

// This file finds, before any work is done, an output that could not be written or that would destroy an input.

// inputs is the files of the model, the config and the data, which must have been opened.
func (j *jobFlags) inputs(model string) *overlap.Files {
	files := new(overlap.Files)
	files.Read("MODEL", driver.ModelFiles(model)...)
	files.Read("--config", j.Config)
	files.Read("--data", j.dataFiles...)
	return files
}

// inputsWithWeights is for an output that may not replace the weights either.
func (j *jobFlags) inputsWithWeights(model string) *overlap.Files {
	files := j.inputs(model)
	files.Read("--weights", driver.WeightFiles(j.weights)...)
	files.Read("--adapter", driver.AdapterFiles(j.Adapter)...)
	return files
}

// checkOutput adds a file, if one is named, to those of a run.
func checkOutput(files *overlap.Files, flag, path string) error {
	if err := files.Write(flag, path); err != nil || path == "" {
		return err
	} else if err := atomicfile.Check(path); err != nil {
		return fmt.Errorf("%s: %w", flag, err)
	}
	return nil
}

// checkOutputs returns all the files of the run. Of a launcher's processes, all but the first write only a profile.
func (t *training) checkOutputs(model string) (*overlap.Files, error) {
	files := t.job.inputs(model)
	if t.options.EvalData != nil {
		files.Read("--eval-data", t.options.EvalData.Files()...)
	}
	save, weights := t.options.Save, driver.WeightFiles(t.job.weights)
	if launch.Rank() != 0 {
		files.Read("--save", save)
		save = ""
	} else if err := t.checkCheckpoints(files, weights); err != nil {
		return nil, err
	}
	if len(weights) > 1 { // --save may replace the weights that the run started from, but not a part of them
		files.Read("--weights", weights...)
	}
	if err := checkSave(files, save); err != nil {
		return nil, err
	}
	files.Read("--weights", weights...)
	files.Read("--adapter", driver.AdapterFiles(t.job.Adapter)...)
	if err := checkOutput(files, "--log", t.log.path); err != nil {
		return nil, err
	}
	if t.log.path != "" && t.options.Checkpoints.Resume {
		if err := files.Write("--log, whose abandoned steps go in", t.log.abandoned()); err != nil {
			return nil, err
		}
	}
	return files, checkOutput(files, "--profile", t.profile)
}

// checkSave leaves a path that may be a folder's to training, which knows whether it is, and what goes in it.
func checkSave(files *overlap.Files, path string) error {
	if driver.NamesFile(path) {
		return checkOutput(files, "--save", path)
	} else if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return files.Write("--save", path)
	}
	for _, name := range modelfolder.Own(path) {
		files.Read("--save's", filepath.Join(path, name))
	}
	return nil
}

func (t *training) checkCheckpoints(files *overlap.Files, weights []string) error {
	dir := t.options.Checkpoints.Dir
	if dir == "" {
		return nil
	} else if err := atomicfile.MakeDir(dir); err != nil { // so that the outputs may go in it or beside it
		return fmt.Errorf("--checkpoint-dir: %w", err)
	}
	var start overlap.Files
	start.Read("", weights...)
	checkpoints, _ := checkpoint.List(dir) // training reports the error
	for _, path := range checkpoints {
		own, _ := checkpoint.Files(path)
		for _, file := range own {
			if start.Has(file) || files.Has(file) {
				return badinput.Errorf("this run reads %s, but it deletes the older checkpoints in %s, and --resume takes the newest; "+
					"choose another --checkpoint-dir, or to go back to a step, move the later ones away and give --resume without --weights", path, dir)
			}
		}
		files.Read("the checkpoint's", own...)
	}
	return nil
}

func isStdout(path string) bool {
	file, err := os.Stat(path)
	stdout, _ := os.Stdout.Stat()
	return err == nil && os.SameFile(file, stdout)
}
