package hf

import (
	"fmt"
	"strings"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
)

// Task is what a model's head does. Its value ends the name of the model's class in transformers.
type Task string

// The tasks.
const (
	CausalLM            Task = "ForCausalLM"
	MaskedLM            Task = "ForMaskedLM"
	Classification      Task = "ForSequenceClassification"
	TokenClassification Task = "ForTokenClassification"
	Embedding           Task = "Model" // there is no head
)

// The values of a classifier's problem_type.
const (
	SingleLabel = "single_label_classification"
	MultiLabel  = "multi_label_classification"
	Regression  = "regression"
)

func (t Task) classifies() bool { return t == Classification || t == TokenClassification }

func taskOf(f *family, c *config) (Task, error) {
	pretraining := CausalLM
	if f.encoder {
		pretraining = MaskedLM
	}
	if len(c.Architectures) == 0 {
		return pretraining, nil
	}
	class := c.Architectures[0]
	ends := func(suffix Task) bool { return strings.HasSuffix(class, string(suffix)) }
	switch {
	case ends(pretraining), ends("LMHeadModel") && !f.encoder, ends("ForPreTraining") && f.encoder:
		return pretraining, nil
	case ends(Classification):
		return Classification, nil
	case ends(TokenClassification) && f.encoder:
		return TokenClassification, nil
	case ends(Embedding) && !strings.Contains(class, "Head"):
		return Embedding, nil
	}
	return "", fmt.Errorf("architectures has %.80q, whose head is not built; %s", class, exportIt)
}

// Architecture is transformers' class for the model, given the classes that it was built with, or nil.
func (m *Model) Architecture(classes []string) string {
	if len(m.config.Architectures) > 0 && (classes == nil || m.task.classifies()) {
		return m.config.Architectures[0]
	} else if classes != nil {
		return m.family.class + string(Classification)
	}
	return m.family.class + string(m.task)
}

// head declares the model's output, given its last hidden state.
func (g *graph) head(x *ir.Value) {
	switch g.task {
	case Embedding:
		g.Output("last_hidden_state", x)
		if g.stored.find("pooler.dense.weight", g.family.base) != "" { // so that a saved model is whole
			g.Output("pooler_output", g.pooler(x))
		}
	case CausalLM:
		g.Output("logits", g.nextTokenLogits(x))
		g.balanceExperts()
	case MaskedLM:
		g.Output("logits", g.family.predictMLM(g, x))
	case TokenClassification:
		rate := g.classifierDropout()
		if g.family.keepsAttentionOutput { // DistilBERT's own rate is for sequences alone
			rate = g.config.ResidualDropout
		}
		g.Output("logits", g.classify("classifier", g.Dropout(x, rate), true))
	case Classification:
		if g.family.encoder {
			g.Output("logits", g.family.pool(g, x))
		} else {
			g.Output("logits", g.classify("score", g.lastToken(x), false))
		}
	}
}

func (g *graph) nextTokenLogits(x *ir.Value) *ir.Value {
	return g.softCap(g.unembed(g.family.names.head, g.family.names.tokens, x), g.config.LogitCap)
}

// unembed projects onto the vocabulary with no bias, by the weight of a token embedding if the two are tied.
func (g *graph) unembed(name, embedding string, x *ir.Value) *ir.Value {
	table := g.base + "." + embedding + ".weight"
	if !g.config.Tied || g.storedApart(table, name+".weight") {
		return g.dense(name, x, g.config.Vocabulary, false)
	}
	return g.Linear(name, x, g.config.Vocabulary, nn.Tie(table), nn.NoBias())
}

// predictTokens ends a masked language model. Its bias has a name of its own, beside that of its layer.
// Where the two are not tied, transformers reads only the layer's.
func (g *graph) predictTokens(name, bias string, x *ir.Value) *ir.Value {
	logits, alias := g.unembed(name, "embeddings."+g.family.names.tokens, x), name+".bias"
	if !g.config.Tied {
		bias, alias = alias, bias
	}
	offsets := g.Param(bias, nn.Constant(0), g.config.Vocabulary)
	if alias != bias {
		offsets.Global.Aliases = []string{alias}
	}
	return g.Add(logits, offsets)
}

func (g *graph) predictBERT(x *ir.Value) *ir.Value {
	x = g.activate(g.dense("cls.predictions.transform.dense", x, g.config.Width, true))
	return g.predictTokens("cls.predictions.decoder", "cls.predictions.bias", g.norm("cls.predictions.transform.LayerNorm", x))
}

func (g *graph) predictRoBERTa(x *ir.Value) *ir.Value {
	x = g.GELU(g.dense("lm_head.dense", x, g.config.Width, true))
	return g.predictTokens("lm_head.decoder", "lm_head.bias", g.norm("lm_head.layer_norm", x))
}

func (g *graph) predictDistilBERT(x *ir.Value) *ir.Value {
	x = g.activate(g.dense("vocab_transform", x, g.config.Width, true))
	return g.predictTokens("vocab_projector", "vocab_projector.bias", g.norm("vocab_layer_norm", x))
}

func (g *graph) poolBERT(x *ir.Value) *ir.Value {
	return g.classify("classifier", g.Dropout(g.pooler(x), g.classifierDropout()), true)
}

func (g *graph) poolRoBERTa(x *ir.Value) *ir.Value {
	x = g.Op(ir.OpTanh, g.headLayer("classifier.dense", g.Dropout(g.firstToken(x), g.classifierDropout())))
	return g.classify("classifier.out_proj", g.Dropout(x, g.classifierDropout()), true)
}

func (g *graph) poolDistilBERT(x *ir.Value) *ir.Value {
	x = g.ReLU(g.headLayer("pre_classifier", g.firstToken(x)))
	return g.classify("classifier", g.Dropout(x, g.classifierDropout()), true)
}

func (g *graph) pooler(x *ir.Value) *ir.Value {
	return g.Op(ir.OpTanh, g.headLayer(strings.TrimPrefix(g.base+".pooler.dense", "."), g.firstToken(x)))
}

// headLayer is a square layer of a classifier, which a model that was pretrained for another task may lack.
func (g *graph) headLayer(name string, x *ir.Value) *ir.Value {
	if !g.model.task.classifies() {
		g.fresh = append(g.fresh, name)
	}
	return g.dense(name, x, g.config.Width, true)
}

// classify is a classifier's last layer. It is new unless the model has one for as many classes.
func (g *graph) classify(name string, x *ir.Value, bias bool) *ir.Value {
	classes := len(g.model.Classes())
	if wanted := len(g.options.Classes); wanted > 0 && wanted != classes {
		classes, g.fresh = wanted, append(g.fresh, name)
	}
	return g.dense(name, x, classes, bias)
}

func (g *graph) classifierDropout() float64 {
	if rate := g.config.ClassifierDropout; rate != nil {
		return *rate
	}
	return g.config.ResidualDropout
}

func (g *graph) firstToken(x *ir.Value) *ir.Value {
	return g.Reshape(g.Narrow(x, 1, 0, 1), x.Dim(0), x.Dim(2))
}

// lastToken is the hidden state of each row's last token that is not padding, which alone has seen the whole sample.
func (g *graph) lastToken(x *ir.Value) *ir.Value {
	_, places := g.indices()
	candidates := g.Broadcast(places, g.tokens.Shape)
	if _, ok := g.model.PadToken(); ok {
		candidates = g.Where(g.Op(ir.OpNot, g.isPadding(g.tokens)), candidates)
	}
	if g.mask != nil {
		candidates = g.Where(g.Cast(g.mask, ir.Bool), candidates)
	}
	chosen := g.Op(ir.OpEq, places, g.Reduce(ir.OpReduceMax, candidates, 1))
	return g.Reshape(g.Sum(g.Where(g.Reshape(chosen, x.Dim(0), x.Dim(1), 1), x), 1), x.Dim(0), x.Dim(2))
}
