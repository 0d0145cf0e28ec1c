package main

import (
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/train"
	"github.com/dscc-dev/dscc/runtime/data"
)

// predict writes the names of a text classifier's classes, unless the file's name asks for tensors. It says what
// it wrote, or "" in a process that does not hold rank 0.
func (n *inference) predict(ctx context.Context, p *driver.Program, source *data.Source) (what string, err error) {
	format, listed := listings[strings.ToLower(filepath.Ext(n.output))]
	switch classifies := source.Layout().Classes != nil; {
	case source.Lengths() == nil || strings.EqualFold(filepath.Ext(n.output), ".safetensors"):
	case classifies:
		samples, err := train.SaveClasses(ctx, p, source, n.output, format, n.options)
		if samples == 0 {
			return "", err
		}
		return "the classes of " + count(samples, "sample", "samples"), nil
	case listed:
		return "", badinput.Errorf("%s has no classes to name; give a classifier's folder, --weights or --adapter, "+
			"or for the model's own outputs, end -o in .safetensors", n.job.model)
	}
	types, err := train.SavePredictions(ctx, p, source, n.output, n.options)
	var tensors []string
	for _, name := range slices.Sorted(maps.Keys(types)) {
		tensors = append(tensors, fmt.Sprintf("%q as %v", name, types[name]))
	}
	return strings.Join(tensors, ", "), err
}

var listings = map[string]train.Listing{".jsonl": train.JSONLines, ".ndjson": train.JSONLines, ".json": train.JSON, ".csv": train.CSV, ".tsv": train.TSV}
