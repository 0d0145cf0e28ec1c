package onnx

import (
	"maps"
	"path/filepath"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// Files lists the files that the model at path may read: itself, its [Record], and each place where its external data
// is looked for. It reads no weights. Of a file that [Load] would refuse, it lists what it can.
func Files(path string) []string {
	paths, files := []string{path}, newFiles(path)
	defer files.unmap()
	_ = ir.Try(func() {
		m, locations := decodeModel(files.model()), map[string]bool{}
		m.graph.addLocations(locations)
		for _, fn := range m.functions {
			(&graph{nodes: append(slices.Clip(fn.nodes), &node{attributes: fn.defaults})}).addLocations(locations)
		}
		for _, folder := range files.folders() {
			for _, location := range slices.Sorted(maps.Keys(locations)) {
				paths = append(paths, filepath.Join(folder, location))
			}
		}
		if record := parseFacts(m.metadata.get(keyFacts)).recordBeside(path); record != "" {
			paths = append(paths, record)
		}
	})
	return paths
}

// Record is the path of the file in which python/dscc_export.py stored PyTorch's results for the model at path.
// It is empty if the model names none, or cannot be read.
func Record(path string) (record string) {
	_ = ir.Try(func() { record = parseFacts(Metadata(path, keyFacts)).recordBeside(path) })
	return record
}

func (f facts) recordBeside(model string) string {
	if f.Record == "" {
		return ""
	}
	folder, _ := filepath.Split(model)
	return folder + filepath.Base(f.Record)
}

// addLocations notes where the external tensors of g and its subgraphs are.
func (g *graph) addLocations(locations map[string]bool) {
	tensors := slices.Clip(g.initializers)
	for _, n := range g.nodes {
		for _, a := range n.attributes {
			if tensors = append(tensors, a.tensor); a.graph != nil {
				a.graph.addLocations(locations)
			}
		}
	}
	for _, t := range tensors {
		if t != nil && t.external {
			locations[t.place.get("location")] = true
		}
	}
}
