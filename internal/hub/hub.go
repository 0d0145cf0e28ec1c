// Package hub downloads models from the Hugging Face hub into the cache that its Python client keeps, so that each
// uses what the other has downloaded.
//
// It fetches data and never code: the config, the tokenizer and weights in safetensors. Every download is checked
// against the hash that the hub gives for it before it gets its name.
package hub

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
)

// Options say how much of a model to fetch, and whom to tell.
type Options struct {
	ConfigOnly bool // Fetch only config.json.
	NoWeights  bool // Fetch all but the weights.

	// Progress is called as a file arrives, and last with done equal to total. Until then total is -1 if it is unknown.
	Progress func(file string, done, total int64)
	// Warn is told when the hub fails and the cache is used instead, and when it gives no hashes.
	Warn func(message string)
}

// Fetch returns a folder that holds the model or adapter hf://OWNER/NAME[@REVISION], and downloads what the cache lacks.
// Several processes may call it at once.
func Fetch(ctx context.Context, ref string, o Options) (dir string, err error) {
	s, err := settingsFromEnvironment()
	if err != nil {
		return "", err
	}
	return s.fetch(ctx, ref, o)
}

func (s settings) fetch(ctx context.Context, ref string, o Options) (string, error) {
	r, err := parseRef(ref)
	if err != nil {
		return "", err
	}
	cache := newCache(s.cache, r.repository)
	cached := &snapshot{ref: r, cache: cache, commit: cache.commit(r.revision)}
	complete := cached.commit != "" && cached.fill(ctx, o) == nil
	if o.NoWeights && !o.ConfigOnly && cached.awaits(tokenizerFile) { // only the config was ever fetched
		complete = false
	}
	if s.offline {
		if !complete {
			return "", badinput.Errorf("HF_HUB_OFFLINE is set, and the cache in %s does not have all of %s. Unset it to download the rest", s.cache, ref)
		}
		return cached.dir(), nil
	}

	hub := newClient(s, r)
	if complete {
		hub.attempts = 1 // There is no need to keep the user waiting for a hub that is down.
	}
	commit, err := hub.resolve(ctx)
	if err != nil && complete && ctx.Err() == nil {
		if o.Warn != nil {
			o.Warn(fmt.Sprintf("using the cached copy of %s, which may be out of date: %v", ref, err))
		}
		return cached.dir(), nil
	} else if err != nil {
		return "", err
	}
	hub.attempts = attempts
	latest := &snapshot{ref: r, cache: cache, commit: commit, hub: hub}
	if err := latest.fill(ctx, o); err != nil {
		return "", err
	}
	if latest.unchecked && o.Warn != nil {
		o.Warn(fmt.Sprintf("%s gives no hashes for %s, so only the sizes of its files were checked", s.endpoint.Host, ref))
	}
	// A revision moves on only to a whole snapshot, so that what worked offline still does.
	if cached.commit == "" || cached.commit != commit && !o.ConfigOnly && !o.NoWeights {
		cache.setCommit(r.revision, commit)
	}
	return latest.dir(), nil
}

const (
	configFile     = "config.json"
	tokenizerFile  = "tokenizer.json"
	weightsFile    = "model.safetensors"
	indexFile      = "model.safetensors.index.json"
	adapterConfig  = "adapter_config.json"
	adapterWeights = "adapter_model.safetensors"
)

// optionalFiles are fetched in this order, and before the weights. So if an interrupted download leaves tokenizer.json
// or the weights, it also leaves every file that changes what they mean.
var optionalFiles = []string{
	"generation_config.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja",
	"special_tokens_map.json", "tokenizer_config.json", tokenizerFile,
}

var pickles = []string{"pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin"}

// A snapshot is the cache's copy of one commit.
type snapshot struct {
	ref    ref
	cache  cache
	commit string
	hub    *client // nil to make do with the cache

	unchecked bool // a file came with no hash
}

func (s *snapshot) dir() string { return s.cache.file(s.commit, "") }

// fill gets the files that the options ask for.
func (s *snapshot) fill(ctx context.Context, o Options) error {
	isModel, err := s.get(ctx, configFile, o)
	if err != nil || isModel && o.ConfigOnly {
		return err
	}
	var needed []string
	if !isModel || !o.NoWeights {
		if needed, err = s.weights(ctx, isModel, o); err != nil {
			return err
		}
	}
	if !slices.Contains(needed, adapterWeights) {
		for _, name := range optionalFiles {
			if _, err := s.get(ctx, name, o); err != nil {
				return err
			}
		}
	}
	for _, name := range needed {
		if found, err := s.get(ctx, name, o); err != nil {
			return err
		} else if !found {
			return badinput.Errorf("%s needs the file %q, and does not have it. Try another revision", s.ref, name)
		}
	}
	return nil
}

// weights lists the files that hold the model's weights, or else the adapter.
func (s *snapshot) weights(ctx context.Context, isModel bool, o Options) ([]string, error) {
	if isModel {
		if found, err := s.has(ctx, weightsFile); found || err != nil {
			return []string{weightsFile}, err
		}
		if found, err := s.get(ctx, indexFile, o); err != nil {
			return nil, err
		} else if found {
			return s.shards()
		}
	}
	if found, err := s.has(ctx, adapterWeights); found || err != nil {
		return []string{adapterConfig, adapterWeights}, err
	}
	for _, name := range pickles {
		if found, _ := s.has(ctx, name); found { // This only chooses the message.
			return nil, badinput.Errorf("%s has its weights only as a pickle (%s), which can run code, so dscc does not read it. "+
				"Name a revision that has safetensors, such as a conversion's @refs/pr/N, or load it in transformers and save_pretrained to a folder", s.ref, name)
		}
	}
	return nil, badinput.Errorf("%s has no %s with a %s or %s, and no %s. Name a model or an adapter in transformers' format",
		s.ref, configFile, weightsFile, indexFile, adapterWeights)
}

func (s *snapshot) shards() ([]string, error) {
	data, err := os.ReadFile(s.cache.file(s.commit, indexFile))
	if err != nil {
		return nil, err
	}
	var index struct {
		Files map[string]string `json:"weight_map"`
	}
	if err := json.Unmarshal(data, &index); err != nil || len(index.Files) == 0 {
		return nil, badinput.Errorf("the %s of %s has no weight_map. Try another revision", indexFile, s.ref)
	}
	names := slices.Compact(slices.Sorted(maps.Values(index.Files)))
	for _, name := range names {
		if !isInside(name) || !strings.HasSuffix(name, ".safetensors") {
			return nil, badinput.Errorf("the %s of %s names %q, which is not a safetensors file of that repository. Try another revision", indexFile, s.ref, name)
		}
	}
	return names, nil
}

// awaits reports whether the cache lacks a file that the commit may have.
func (s *snapshot) awaits(name string) bool {
	return !s.cache.has(s.commit, name) && !s.cache.lacks(s.commit, name)
}

// isSettled reports whether the hub has nothing to add to what the cache says of a file.
func (s *snapshot) isSettled(name string) bool {
	return s.hub == nil || !s.hub.unpinned && !s.awaits(name)
}

// has reports whether the commit has a file. Without the hub, it has only what is cached.
func (s *snapshot) has(ctx context.Context, name string) (bool, error) {
	if s.isSettled(name) {
		return s.cache.has(s.commit, name), nil
	}
	_, err := s.hub.stat(ctx, s.commit, name)
	if missing, ok := errors.AsType[missingFile](err); ok {
		if s.hub.unpinned {
			_ = os.Remove(s.cache.file(s.commit, name)) // it is seldom there
		} else if missing.commit == s.commit { // A mirror that does not say so may only lack a copy.
			s.cache.noteMissing(s.commit, name)
		}
		return false, nil
	}
	return err == nil, err
}

// get is has, and also downloads the file.
func (s *snapshot) get(ctx context.Context, name string, o Options) (bool, error) {
	if found, err := s.has(ctx, name); !found || s.isSettled(name) {
		return found, err
	}
	file, err := s.hub.stat(ctx, s.commit, name)
	if err != nil {
		return false, err
	}
	progress := func(done, total int64) {
		if o.Progress != nil {
			o.Progress(name, done, total)
		}
	}
	err = s.cache.add(ctx, file, progress, func(partial *os.File) error {
		s.unchecked = s.unchecked || file.unhashed
		return s.hub.download(ctx, file, partial, progress)
	})
	if isLocalFailure(err) {
		err = fmt.Errorf("cannot store %s of %s: %w. Set HF_HOME to a folder that can be written and has room", name, s.ref, err)
	}
	return err == nil, err
}

func isLocalFailure(err error) bool {
	return errors.As(err, new(*os.PathError)) || errors.As(err, new(*os.LinkError))
}
