package hf

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/store/modelfolder"
	"github.com/dscc-dev/dscc/internal/textfile"
	"github.com/dscc-dev/dscc/ir"
)

// This file says what goes in a folder that transformers loads.

// companions are the files that go with a model as they are: its tokenizer, its chat template and its settings for generation.
var companions = strings.Fields(`tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json vocab.json vocab.txt merges.txt
	tokenizer.model spiece.model sentencepiece.bpe.model chat_template.jinja chat_template.json generation_config.json`)

// Changes are the ways in which a saved model differs from the one that was opened.
type Changes struct {
	DType       ir.DType // of its weights, which transformers rounds to the type that the config gives
	Classes     []string // that it was built with, or nil
	ProblemType string   // goes with Classes
	Untied      bool     // its head no longer has the embedding's weight
}

var dtypeNames = map[ir.DType]string{ir.F32: "float32", ir.BF16: "bfloat16", ir.F16: "float16"}

// Describe returns every file of a saved model but its weights, by name.
func (m *Model) Describe(c Changes) (map[string][]byte, error) {
	files := map[string][]byte{}
	for _, name := range append([]string{ConfigFile}, companions...) {
		if content, err := os.ReadFile(filepath.Join(m.dir, name)); err == nil {
			files[name] = content
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, badinput.Errorf("%w; copy the model again", err)
		}
	}
	var stored fields
	if err := json.NewDecoder(textfile.NewReader(bytes.NewReader(files[ConfigFile]))).Decode(&stored); err != nil {
		return nil, badinput.Errorf("%s has changed since it was opened: %w", filepath.Join(m.dir, ConfigFile), err)
	}
	changed := map[string]any{"architectures": []string{m.Architecture(c.Classes)}, "dtype": dtypeNames[c.DType]}
	if stored["torch_dtype"] != nil { // which earlier releases of transformers read
		changed["torch_dtype"] = changed["dtype"]
	}
	if c.Untied {
		changed["tie_word_embeddings"] = false
	}
	if c.Classes != nil {
		names, ids := map[int]string{}, map[string]int{}
		for id, name := range c.Classes {
			names[id], ids[name] = name, id
		}
		changed["id2label"], changed["label2id"], changed["problem_type"] = names, ids, c.ProblemType
		delete(stored, "num_labels")
		delete(files, "generation_config.json")
	}
	delete(stored, "auto_map") // it names code that is not copied
	for name, value := range changed {
		stored[name], _ = json.Marshal(value) // none can fail
	}
	text, err := json.MarshalIndent(stored, "", "  ")
	files[ConfigFile] = append(text, '\n')
	return files, err
}

// Shards spreads some tensors over files of about a size at most, with an index if there are several.
func Shards(tensors map[string]ir.Source, shardBytes int, metadata map[string]string) modelfolder.Contents {
	shards, size, total := []map[string]ir.Source{{}}, 0, 0
	for _, name := range slices.Sorted(maps.Keys(tensors)) {
		bytes := tensors[name].Stored().Bytes()
		if size > 0 && size+bytes > shardBytes {
			shards, size = append(shards, map[string]ir.Source{}), 0
		}
		shards[len(shards)-1][name], size, total = tensors[name], size+bytes, total+bytes
	}
	contents, homes := modelfolder.Contents{}, map[string]string{}
	for i, shard := range shards {
		file := WeightsFile
		if len(shards) > 1 {
			file = fmt.Sprintf("model-%05d-of-%05d.safetensors", i+1, len(shards))
		}
		contents[file] = func(w io.Writer) error { return safetensors.WriteSources(w, shard, metadata) }
		for name := range shard {
			homes[name] = file
		}
	}
	if len(shards) > 1 {
		index, _ := json.MarshalIndent(map[string]any{"metadata": map[string]int{"total_size": total}, "weight_map": homes}, "", "  ") // it cannot fail
		contents.Add(map[string][]byte{indexFile: append(index, '\n')})
	}
	return contents
}

// HubID is the OWNER/NAME of the model whose part of the hub's cache a path lies in, or "".
func HubID(path string) string {
	for dir := atomicfile.Resolve(path); dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if id, ok := strings.CutPrefix(filepath.Base(dir), "models--"); ok {
			return strings.ReplaceAll(id, "--", "/")
		}
	}
	return ""
}
