// Package hf builds IR straight from a Hugging Face model's config.json, and binds it to the model's safetensors files.
//
// There are two skeletons: a decoder, which normalises before each block, and an encoder, which normalises after it.
// A family is a row of families.go, which says how it differs from its skeleton. docs/huggingface.md is the manual.
package hf

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/store/weightfile"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
)

// The inputs, and their symbolic axis.
const (
	InputIDs      = "input_ids"
	AttentionMask = "attention_mask"
	PositionIDs   = "position_ids"
	TokenTypeIDs  = "token_type_ids"
	Sequence      = "sequence"
)

// The files of a model's folder.
const (
	ConfigFile  = "config.json"
	WeightsFile = "model.safetensors"
	indexFile   = WeightsFile + ".index.json" // of weights in several files
)

// Model is a folder with a config.json. Its weights are opened when it is first built, and may be absent.
type Model struct {
	dir     string
	family  *family
	config  *config
	task    Task
	weights func() (*opened, error)
}

// IsModel reports whether a folder has a config.json.
func IsModel(dir string) bool {
	_, err := os.Stat(filepath.Join(dir, ConfigFile))
	return err == nil
}

// Open reads a model's config, and refuses by name whatever in it is not built.
func Open(dir string) (*Model, error) {
	path := filepath.Join(dir, ConfigFile)
	m := &Model{dir: dir, weights: sync.OnceValues(func() (*opened, error) { return openWeights(dir) })}
	var err error
	if m.family, m.config, err = readConfig(path); err == nil {
		m.task, err = taskOf(m.family, m.config)
	}
	if err != nil {
		return nil, badinput.Errorf("%s: %w", path, err)
	}
	return m, nil
}

// Files lists what building the model in a folder reads.
func Files(dir string) []string {
	return append(weightfile.Files(weightsPath(dir)), filepath.Join(dir, ConfigFile))
}

// Dir is the model's folder.
func (m *Model) Dir() string { return m.dir }

// Task is what the model's own head does.
func (m *Model) Task() Task { return m.task }

// IsEncoder reports whether each token sees those after it too.
func (m *Model) IsEncoder() bool { return m.family.encoder }

// Classes names the outputs of the model's own classifier. It is nil for any other task.
func (m *Model) Classes() []string {
	if !m.task.classifies() {
		return nil
	}
	return m.config.classes()
}

// ProblemType is a classifier's problem_type, as transformers infers it where the config has none.
func (m *Model) ProblemType() string {
	if m.config.ProblemType == "" && len(m.Classes()) == 1 {
		return Regression
	}
	return m.config.ProblemType
}

// MaxLength is the most tokens that the model was made for.
func (m *Model) MaxLength() int { return m.config.MaxPositions - m.firstPosition() }

// PadToken is the config's pad_token_id, if it has one.
func (m *Model) PadToken() (id int, ok bool) {
	if m.config.PadToken == nil {
		return 0, false
	}
	return (*m.config.PadToken + m.config.Vocabulary) % m.config.Vocabulary, true // -1 is the last, as in PyTorch
}

// firstPosition is the row of the position embedding that the first token takes.
func (m *Model) firstPosition() int {
	if pad, _ := m.PadToken(); m.family.positionsSkipPadding {
		return pad + 1
	}
	return 0
}

// Options settles what a config leaves open.
type Options struct {
	Batch, Length int
	Supplied      []string // the tensors that the data has; the model takes those that it knows
	Classes       []string // if not nil, the model classifies, with a new head unless its own has as many outputs

	Warn func(message string) // may be nil
}

// Build returns a new module with one function, [ir.Model]. Its parameters have the names that transformers saves them under.
func (m *Model) Build(o Options) (*ir.Module, error) {
	return m.build(o, func(g *graph) {
		g.readInputs()
		g.head(g.body())
	})
}

// build runs define on an empty graph, and gives the parameters that it declares their values.
func (m *Model) build(o Options, define func(*graph)) (*ir.Module, error) {
	if m.family.names.positions != "" && o.Length > m.MaxLength() && !slices.Contains(o.Supplied, PositionIDs) {
		return nil, badinput.Errorf("%s has embeddings for %d positions, and a sample has %d tokens; use shorter samples, or a smaller %v",
			m.dir, m.MaxLength(), o.Length, option.Dims.Taking(Sequence+"=N"))
	}
	files, err := m.weights()
	if err != nil {
		return nil, err
	}
	g := &graph{model: m, family: m.family, config: m.config, options: o, opened: files, task: m.task, base: m.family.base}
	if o.Classes != nil && !g.task.classifies() {
		g.task = Classification
	} else if g.task == Embedding {
		g.base = ""
	}
	module, err := nn.Build(0, func(b *nn.Builder) {
		g.Builder = b
		define(g)
	})
	if err == nil {
		err = g.bindWeights()
	}
	if err != nil {
		return nil, badinput.Errorf("%s: %w", m.dir, err)
	}
	return module, nil
}

// graph is a model while it is being built.
type graph struct {
	*nn.Builder
	*opened
	model   *Model
	family  *family
	config  *config
	options Options
	task    Task
	base    string // the path of the module that has all but the head

	inputs
	rotations map[layerType]rotation
	masks     map[int]*ir.Value // by sliding window
	load      load              // of the experts, if the loss is to balance it
	fresh     []string          // the modules that the weights need not have: a new head
}

func (g *graph) warn(format string, args ...any) {
	if g.options.Warn != nil {
		g.options.Warn(fmt.Sprintf(format, args...))
	}
}

// module runs define inside a submodule. An empty name stays in the current one, and an empty class is not recorded.
func (g *graph) module(class, name string, define func() *ir.Value) (y *ir.Value) {
	if name == "" {
		return define()
	}
	g.In(name, func() {
		if class != "" {
			g.Module.SetClass(g.Scope, class)
		}
		y = define()
	})
	return y
}

// body is the last hidden state, [batch, length, width].
func (g *graph) body() *ir.Value {
	return g.module(g.family.class+"Model", g.base, func() *ir.Value {
		if g.family.encoder {
			return g.encoder()
		}
		return g.decoder()
	})
}

// layers passes x through each layer's module.
func (g *graph) layers(x *ir.Value, layer func(i int, x *ir.Value) *ir.Value) *ir.Value {
	class := cmp.Or(g.family.layerClass, g.family.class+"DecoderLayer")
	for i := range g.config.Layers {
		x = g.module(class, fmt.Sprint(g.family.names.layers, ".", i), func() *ir.Value { return layer(i, x) })
	}
	return x
}
