package driver

import (
	"context"

	"github.com/dscc-dev/dscc/internal/frontend"
	"github.com/dscc-dev/dscc/internal/hub"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/store/folder"
	"github.com/dscc-dev/dscc/ir"
)

// Load compiles a model's file or folder, which it first downloads if the path is hf://OWNER/NAME. Or it opens a compiled
// folder, and whatever the job sets must then agree with the job that was compiled.
func Load(path string, job Job) (p *Program, err error) {
	if hub.IsRef(path) {
		if path, err = hub.Fetch(context.Background(), path, hub.Options{Warn: job.warn}); err != nil {
			return nil, err
		}
	}
	err = mapfile.Guard(func() error {
		if p, err = loadPath(path, job); err != nil {
			return err
		}
		return p.confirmConstants()
	})
	if err != nil {
		return nil, err
	}
	p.origin.path = path
	return p, nil
}

func loadPath(path string, job Job) (*Program, error) {
	format, err := frontend.Detect(path)
	if err != nil {
		return nil, err
	} else if format == nil {
		if err := RefuseAdapter(path); err != nil && folder.Files(path) == nil {
			return nil, err
		}
		return openFolder(path, job)
	}
	model, err := format.Open(path)
	if err != nil {
		return nil, err
	}
	return CompileModel(model, job)
}

// ModelFiles lists the files that [Load] may read for a path, such as an ONNX model's external weights.
func ModelFiles(path string) []string {
	format, err := frontend.Detect(path)
	if err != nil {
		return []string{path}
	} else if format == nil {
		return folder.Files(path)
	}
	return format.Files(path)
}

// importAnyShape imports an ONNX model for the sake of its weights.
func importAnyShape(path string) (*ir.Module, error) {
	model, err := frontend.ONNX.Open(path)
	if err != nil {
		return nil, err
	}
	return frontend.BuildAnyShape(model)
}
