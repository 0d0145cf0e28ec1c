package config

import (
	"cmp"
	"fmt"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/option"
)

const (
	maxRanks = 1 << 16
	maxSteps = 1 << 50
)

// Options is what a config depends on beyond its file.
type Options struct {
	Ranks             int      // 0 means 1
	Set               []string // KEY=VALUE with dotted keys, applied in order; null removes a key
	Defaults          Defaults // the model's own
	LR                float64  // if not 0, sets optimizer.params.lr, and a scheduler's own rates to match
	BatchSize         int      // if not 0, sets train_batch_size, and the micro-batch and accumulation to match
	DefaultMicroBatch int      // the model's fixed batch, or 0
	TotalSteps        int      // 0 if unknown
	Epochs, Samples   int      // if both are known, the run also ends after so many passes over so many samples

	// OpenEnded accepts a schedule that needs the length of the run when nothing gives it. See [Config.CheckEnd].
	OpenEnded bool

	// Note, if not nil, hears of each value that was filled in and each key that has no effect.
	Note func(string)
}

// Defaults is what suits a model better than the usual defaults.
type Defaults struct {
	Set []string // as [Options.Set], in place of a file when there is none

	// Unless they are 0, these are the rate of Adam and its relatives where no key gives one, even in a file: without LoRA, and with it.
	LR, LoRALR float64
}

// Load reads and resolves a config file. An empty path gives the defaults: AdamW in float32.
func Load(path string, o Options) (Config, error) {
	if path == "" {
		settings, err := defaultSettings(o.Defaults.Set)
		if err != nil {
			return Config{}, err
		}
		return resolveSettings("", settings, o)
	}
	file, err := mapfile.Open(path)
	if err != nil {
		return Config{}, err
	}
	defer func() { _ = file.Close() }()
	return Parse(path, file.Bytes, o)
}

func defaultSettings(assignments []string) (settings []setting, err error) {
	for _, assignment := range assignments {
		if settings, err = applySet(settings, assignment); err != nil {
			return nil, fmt.Errorf("the default %s: %w", assignment, err)
		}
	}
	for i := range settings {
		settings[i].fromSet, settings[i].isDefault = false, true
	}
	return settings, nil
}

// Parse resolves the text of a config file. The name is for messages.
func Parse(name string, text []byte, o Options) (Config, error) {
	name = cmp.Or(printable(name), "config")
	settings, err := readFile(text)
	if err != nil {
		return Config{}, badinput.Errorf("%s: %w", name, err)
	}
	return resolveSettings(name, settings, o)
}

// resolveSettings takes an empty file name to mean that there is no file.
func resolveSettings(file string, settings []setting, o Options) (c Config, err error) {
	if o.Ranks = cmp.Or(o.Ranks, 1); o.Ranks < 1 || o.Ranks > maxRanks {
		return Config{}, badinput.Errorf("%v is %d; it must be from 1 to %d", option.Ranks, o.Ranks, maxRanks)
	}
	for _, assignment := range o.assignments() {
		if settings, err = applySet(settings, assignment); err != nil {
			return Config{}, badinput.Errorf("%v %s: %w", option.Set, printable(assignment), err)
		}
	}
	name := cmp.Or(file, "config")
	v, err := check(settings)
	if err == nil {
		c, err = resolver{v, o, file != ""}.resolve()
	}
	if err != nil {
		return Config{}, badinput.Errorf("%s: %w", name, err)
	}
	if o.Note != nil {
		for _, note := range v.allNotes() {
			o.Note(name + ": " + note)
		}
	}
	return c, nil
}
