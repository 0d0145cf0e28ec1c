package main

import (
	"cmp"
	"errors"
	"slices"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/frontend"
	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/internal/store/folder"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime/data"
)

// This file is the command's side of text that a tokenizer reads.

func (j *jobFlags) addTextFlags(command *cobra.Command) {
	o, flags := &j.reading.Text, command.Flags()
	flags.StringArrayVar(&o.Columns, "text", nil, "the `COLUMN` of the text; twice for a classifier's pair, or for a prompt and its completion")
	flags.Var(positive(&o.MaxLength), "max-length", "the most tokens in a sample (default: the model's limit, and at most 1024 for a decoder)")
	flags.BoolVar(&o.Packing, "packing", false, "put several samples in a row, unseen by each other")
	flags.Var(oneOf(&o.TrainOn, data.Assistant, data.AllTokens), "train-on", "the tokens that count: assistant (the default), which is also a prompt's completion, or all")
	flags.StringVar(&o.Model, "tokenizer", "", "for a compiled folder or an ONNX model, read text as the Hugging Face model in `DIR` does")
}

// showReading counts the megabytes of a long file.
func (c console) showReading(done, total int) {
	if c.display.Count(done>>20, total>>20, "MiB tokenized"); done == total {
		c.display.Finish()
	}
}

// dataOptions adds to the flags what the model and the job say of text.
func (j *jobFlags) dataOptions() (data.Options, error) {
	all := j.reading
	o := &all.Text
	if _, err := frontend.Detect(j.model); err != nil { // or a mistyped folder would be reported as text with no tokenizer
		return all, err
	} else if err := driver.RefuseAdapter(j.model); err != nil {
		return all, err
	}
	switch pretrained := hf.IsModel(j.model); {
	case pretrained && o.Model != "":
		return all, badinput.Errorf("%s reads text with its own tokenizer; leave out --tokenizer", j.model)
	case pretrained:
		o.Model = j.model
	case o.Model == "" && o.Columns != nil:
		return all, badinput.Errorf("--text needs a tokenizer, and %s is not a Hugging Face model; give the folder of one with --tokenizer", j.model)
	case o.Model != "" && o.Packing && folder.Files(j.model) == nil:
		return all, badinput.Errorf("%s would let packed samples see each other; train the Hugging Face model itself, or leave out --packing", j.model)
	}
	if o.Model != "" {
		o.MaxLength = cmp.Or(o.MaxLength, j.Dims[hf.Sequence])
	}
	if j.Loss == passes.NoLoss {
		o.Use = data.Prediction
	} else if j.Inference {
		o.Use = data.Evaluation
	}
	return all, nil
}

// suitText gives the job the classes of tokenized text, and the lengths that leave it little padding.
func (j *jobFlags) suitText(source *data.Source) {
	if source.Lengths() == nil {
		return
	}
	j.Classes = source.Layout().Classes
	if hf.IsModel(j.model) && (j.Loss != passes.NoLoss || j.Classes != nil) { // the output of any other has the sequence's axis
		j.DataLengths = source.Lengths()
	}
}

// addHeldOutFlag adds --eval-split, which is [data.AFew] until it is given.
func (t *training) addHeldOutFlag(command *cobra.Command) {
	share := &t.job.reading.Text.HoldOut
	*share = data.AFew
	command.Flags().Var(parsed{"X", func(text string) (err error) {
		if *share, err = strconv.ParseFloat(text, 64); err != nil || !(0 <= *share && *share < 1) {
			return errors.New("give a share below 1, such as 0.1, or 0 for none")
		}
		return nil
	}}, "eval-split", "hold out this share of a text's samples to evaluate on (default: 0.05, up to 500 samples, and none of fewer than 100)")
}

// openData opens --data, and gives the run any held-out data. The caller closes both.
func (t *training) openData() (*data.Source, error) {
	switch share := &t.job.reading.Text.HoldOut; {
	case *share > 0 && t.heldOut != "":
		return nil, badinput.Errorf("--eval-data and --eval-split each give the data to evaluate on; leave one out")
	case *share == data.AFew && (t.heldOut != "" || t.options.NoShuffle): // step s must then take the file's next samples
		*share = 0
	}
	if checkpoints := t.options.Checkpoints; checkpoints.Resume { // or the samples would change overnight
		t.job.reading.Text.Today = driver.SavedLayout(checkpoints.Dir).Date
	}
	source, err := t.job.openData()
	if err != nil {
		return nil, err
	}
	heldOut := source.HeldOut()
	if t.options.EvalOften = heldOut != nil; t.heldOut != "" {
		if heldOut, err = t.job.openLike(t.heldOut, source.Layout()); err != nil {
			return nil, errors.Join(err, source.Close())
		}
	}
	if t.options.EvalData = heldOut; heldOut != nil && t.job.DataLengths != nil {
		t.job.makeRoomFor(heldOut)
	}
	return source, nil
}

// makeRoomFor makes the full length hold the longest held-out sample too.
func (j *jobFlags) makeRoomFor(heldOut *data.Source) {
	full := slices.Max(append(heldOut.Lengths(), j.DataLengths...))
	j.Dims[hf.Sequence] = cmp.Or(j.Dims[hf.Sequence], full)
}
