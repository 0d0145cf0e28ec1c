package main

import (
	"cmp"
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/runtime/data"
)

const dataUsage = "the samples: a `FILE` of safetensors, NumPy arrays, tokens, JSON Lines, JSON, Parquet, CSV or text"

// addDataFlags adds the flags that say how to read --data and --eval-data.
func (j *jobFlags) addDataFlags(command *cobra.Command) {
	o, flags := &j.reading, command.Flags()
	o.Warn, o.Names = j.Warn, map[string]string{}
	flags.Var(oneOf(&o.Format, data.Text, data.CSV, data.Uint16, data.Uint32), "data-format", "read the data as text, csv, uint16 or uint32 (default: by its content and name)")
	flags.Var(parsed{"INPUT=TENSOR", func(text string) error {
		input, tensor, ok := strings.Cut(text, "=")
		if o.Names[input] = tensor; !ok {
			return errors.New("write it as INPUT=TENSOR, such as x=arr_0")
		}
		return nil
	}}, "input", "feed an input from a tensor of another name; repeatable")
	flags.StringArrayVar(&o.Labels, "label", nil, "`NAME` of the tensor or column of labels, or the column's number; repeatable")
	flags.StringSliceVar(&o.Columns, "columns", nil, "the `NAMES` of a table's columns that feed the model, in order (default: all but the labels)")
	flags.Var(oneOf(&o.ColumnOrder, data.InFile, data.ByName), "column-order", "feed a table's columns as in the file, or sorted by name (default: as the weights record, or by name)")
	flags.Var(parsed{"LINE", func(text string) error {
		if text == "none" {
			o.Header = data.NoHeader
		} else if positive(&o.Header).Set(text) != nil {
			return errors.New("give the number of a line, from 1, or none")
		}
		return nil
	}}, "header", "the line that names a table's columns, or none (default: by the first rows)")
	flags.StringArrayVar(&o.IgnoreRows, "ignore-row", nil, "leave out the table's rows that have this `TEXT` as a cell; repeatable")
	flags.StringArrayVar(&o.Ignore, "ignore-column", nil, "leave out the table's column of this `NAME`; repeatable")
	flags.StringSliceVar(&o.Classes, "classes", nil, "the `NAMES` that a table gives class 0, 1 and so on (default: in alphabetical order)")
	flags.Var(parsed{"MARK", func(text string) error {
		if text != "." && text != "," {
			return errors.New("give . or ,")
		}
		o.Decimal = text[0]
		return nil
	}}, "decimal", "a table's decimal mark, where its numbers leave that open")
	j.addTextFlags(command)
}

func (j *jobFlags) openData() (*data.Source, error) {
	o, err := j.dataOptions()
	if err != nil {
		return nil, err
	}
	o.Like, o.Untrained = j.learntLayout(), !j.Inference && j.weights == "" && j.Adapter == ""
	source, err := data.OpenWith(j.data, o)
	if err == nil {
		j.dataFiles = source.Files()
		j.suitText(source)
	}
	return source, err
}

// learntLayout is the columns and classes that the job's weights were trained on. A Hugging Face model's config has its own.
func (j *jobFlags) learntLayout() (layout data.Layout) {
	if j.weights != "" || !hf.IsModel(j.model) {
		layout = driver.SavedLayout(cmp.Or(j.weights, j.model))
	}
	if j.Adapter != "" {
		adapted := driver.SavedLayout(j.Adapter)
		if adapted.Classes = driver.SavedClasses(j.Adapter); adapted.Classes != nil || adapted.Columns != nil {
			return adapted
		}
	}
	return layout
}

// openLike gives a table the columns and classes of an earlier one, whatever its own order.
func (j *jobFlags) openLike(path string, earlier data.Layout) (*data.Source, error) {
	o, err := j.dataOptions()
	if err != nil {
		return nil, err
	}
	o.Like, o.Text.Use = earlier, data.Evaluation
	return data.OpenWith(path, o)
}
