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
	"github.com/dscc-dev/dscc/internal/weights"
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
func readShards(path string) (*weights.File, error) {
	index, err := readIndex(path)
	if err != nil {
		return nil, err
	}
	tensors := map[string]ir.Source{}
	for _, shard := range index.shards() {
		file, err := safetensors.Open(shard)
		if err != nil {
			return nil, badinput.Errorf("a shard of %s: %w", path, err)
		}
		for name, source := range file.Sources(originOf(path)) {
			if home, listed := index[name]; home == shard || !listed {
				tensors[name] = source
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(index)) {
		if tensors[name] == nil {
			return nil, badinput.Errorf("%s says that %q is in %s, which lacks it; copy the index and all its shards from one save", path, name, index[name])
		}
	}
	return &weights.File{Path: path, Tensors: tensors}, nil
}
