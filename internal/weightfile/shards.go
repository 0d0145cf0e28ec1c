package weightfile

import (
	"bytes"
	"encoding/json"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/ir"
)

var shardName = regexp.MustCompile(`-\d+-of-\d+\.safetensors$`)

// index is the path of the shard that holds each tensor.
type index map[string]string

func isIndex(path string) bool { return strings.EqualFold(filepath.Ext(path), ".json") }

func readIndex(path string) (index, error) {
	file, err := mapfile.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	var content struct {
		WeightMap index `json:"weight_map"`
	}
	if err := json.Unmarshal(bytes.TrimPrefix(file.Bytes, []byte("\ufeff")), &content); err != nil {
		return nil, badinput.Errorf("%s is no index of safetensors shards: %w; copy it again", path, err)
	} else if len(content.WeightMap) == 0 {
		return nil, badinput.Errorf("%s is no index of safetensors shards: it has no weight_map; name model.safetensors.index.json, or its folder", path)
	}
	dir, _ := filepath.Split(path)
	for name, shard := range content.WeightMap {
		if !filepath.IsLocal(shard) {
			return nil, badinput.Errorf("%s: the shard %q is outside its folder; keep the shards beside the index", path, shard)
		}
		content.WeightMap[name] = dir + shard
	}
	return content.WeightMap, nil
}

func (x index) shards() []string { return slices.Compact(slices.Sorted(maps.Values(x))) }

// readShards takes every tensor of every shard, as transformers does. Of two with one name, the index chooses.
func (w *Weights) readShards() error {
	index, err := readIndex(w.Path)
	if err != nil {
		return err
	}
	w.Tensors = map[string]*ir.Tensor{}
	for _, shard := range index.shards() {
		file, err := safetensors.Open(shard)
		if err != nil {
			return badinput.Errorf("a shard of %s: %w", w.Path, err)
		}
		w.close = append(w.close, file.Close)
		for name, t := range file.Tensors {
			if home, listed := index[name]; home == shard || !listed {
				w.Tensors[name] = t
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(index)) {
		if w.Tensors[name] == nil {
			return badinput.Errorf("%s says that %q is in %s, which lacks it; copy the index and all its shards from one save", w.Path, name, index[name])
		}
	}
	return nil
}
