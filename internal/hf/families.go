package hf

import (
	"maps"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/ir"
)

// family is how one model_type differs from its skeleton. The zero value of each trait is Llama's.
type family struct {
	class      string // begins the names of its classes in transformers
	layerClass string // if not class + "DecoderLayer"
	base       string // the module that has all but the head
	names      names

	fields string        // the members of config.json that it reads, as JSON, with transformers' defaults; a later one wins
	fixed  string        // the members of [config] that it has no field for, likewise
	adjust func(*config) // settles what neither can say

	aliases map[string]string // other spellings of its fields, which win over them, as transformers' attribute_map

	encoder              bool
	norm                 normKind
	qkvByHead            bool // a fused projection has each head's query, key and value together
	plainOutput          bool // attention's output has no bias, even if the query has one
	conv1D               bool // weights are [in, out]
	scaledEmbedding      bool // by the square root of the width
	trainsPadding        bool // the pad token's embedding gets a gradient like any other
	positionsSkipPadding bool // they count the tokens that are not padding, from after the pad token's id
	partialRotary        bool // partial_rotary_factor applies
	keepsAttentionOutput bool // there is no dropout on it

	pool       func(*graph, *ir.Value) *ir.Value // of an encoder's classifier
	predictMLM func(*graph, *ir.Value) *ir.Value // likewise of its masked language model
}

// names are the paths of a family's modules, each inside its parent. A family lacks those that are empty.
type names struct {
	tokens, positions, layers, finalNorm, head string

	attention, query, key, value, fusedQKV, queryNorm, keyNorm, output string
	mlp, gate, up, fusedGateUp, down                                   string
	sparse, expertGate, expertUp, expertDown                           string

	attentionNorm, mlpNorm         string // before each block of a decoder, and after each of an encoder
	attentionPostNorm, mlpPostNorm string // after each block of a decoder, before the residual is added
}

// families has a row for each model_type.
var families = map[string]*family{
	"llama": &llama,
	"mistral": llama.but("Mistral", func(f *family) {
		f.fields = rotaryFields + "," + mistralFields + `, "sliding_window": 4096, "layer_types": null`
	}),
	"mixtral": llama.but("Mixtral", func(f *family) {
		f.fields = rotaryFields + "," + mistralFields + "," + expertFields + `, "sliding_window": null, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
			"num_local_experts": 8, "num_experts_per_tok": 2, "router_jitter_noise": 0`
		f.fixed, f.aliases = `"norm_topk_prob": true`, map[string]string{"num_experts": "num_local_experts"}
		f.names.sparse, f.names.expertGate, f.names.expertUp, f.names.expertDown = "block_sparse_moe", "w1", "w3", "w2"
	}),
	"smollm3": llama.but("SmolLM3", func(f *family) {
		f.fields += `, "vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16, "num_key_value_heads": 4,
			"max_position_embeddings": 32768, "rope_theta": 2e6, "pad_token_id": 128004, "tie_word_embeddings": true,
			"use_sliding_window": false, "sliding_window": null, "layer_types": null, "no_rope_layers": null, "no_rope_layer_interval": 4`
	}),
	"qwen2": llama.but("Qwen2", func(f *family) {
		f.fields = rotaryFields + "," + qwenFields + `, "max_window_layers": 28, "layer_types": null`
		f.fixed, f.plainOutput = `"attention_bias": true`, true
	}),
	"qwen3": llama.but("Qwen3", func(f *family) {
		f.fields = rotaryFields + "," + qwenFields + `, "max_window_layers": 28, "layer_types": null, "head_dim": 128, "attention_bias": false`
		f.names.queryNorm, f.names.keyNorm = "q_norm", "k_norm"
	}),
	"qwen3_moe": llama.but("Qwen3Moe", func(f *family) {
		f.fields = rotaryFields + "," + qwenFields + "," + expertFields + `, "attention_bias": false, "hidden_size": 2048, "intermediate_size": 6144,
			"num_hidden_layers": 24, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
			"moe_intermediate_size": 768, "norm_topk_prob": false, "decoder_sparse_step": 1, "mlp_only_layers": null`
		f.aliases = map[string]string{"num_local_experts": "num_experts"}
		f.names.queryNorm, f.names.keyNorm = "q_norm", "k_norm"
		f.names.sparse, f.names.expertGate, f.names.expertUp, f.names.expertDown = "mlp", "gate_proj", "up_proj", "down_proj"
	}),
	"phi3": llama.but("Phi3", func(f *family) {
		f.fields = rotaryFields + `, "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "max_position_embeddings": 4096,
			"original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "pad_token_id": 32000, "sliding_window": null, "resid_pdrop": 0`
		f.names.fusedQKV, f.names.fusedGateUp, f.partialRotary = "qkv_proj", "gate_up_proj", true
		f.adjust = func(c *config) { c.renameRope("longrope", "su", "yarn") }
	}),
	"gemma": gemma.but("Gemma", func(f *family) {
		f.fields += `, "hidden_size": 3072, "intermediate_size": 24576, "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 16`
		f.adjust = func(c *config) {
			if c.Activation == "gelu" { // the first releases meant the approximation by it
				c.Activation = "gelu_pytorch_tanh"
			}
		}
	}),
	"gemma2": gemma2.but("Gemma2", func(f *family) {
		f.fields += `, "final_logit_softcapping": 30, "attn_logit_softcapping": 50`
		f.fixed = `"sliding_window_pattern": 2`
	}),
	"gemma3_text": gemma2.but("Gemma3", func(f *family) {
		f.fields += `, "vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
			"sliding_window_pattern": 6, "final_logit_softcapping": null`
		f.names.queryNorm, f.names.keyNorm = "q_norm", "k_norm"
	}),
	"gpt2": {
		class: "GPT2", layerClass: "GPT2Block", base: "transformer", norm: layerNorm, conv1D: true, trainsPadding: true,
		names: names{
			tokens: "wte", positions: "wpe", layers: "h", finalNorm: "ln_f", head: "lm_head", attentionNorm: "ln_1", mlpNorm: "ln_2",
			attention: "attn", fusedQKV: "c_attn", output: "c_proj", mlp: "mlp", up: "c_fc", down: "c_proj",
		},
		fields: `"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_inner": null, "activation_function": "gelu_new",
			"resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true,
			"scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false`,
		aliases: map[string]string{"hidden_size": "n_embd", "max_position_embeddings": "n_positions", "num_attention_heads": "n_head", "num_hidden_layers": "n_layer"},
		fixed:   biased,
	},
	"gpt_neox": {
		class: "GPTNeoX", layerClass: "GPTNeoXLayer", base: "gpt_neox", norm: layerNorm, qkvByHead: true, trainsPadding: true, partialRotary: true,
		names: names{
			tokens: "embed_in", layers: "layers", finalNorm: "final_layer_norm", head: "embed_out",
			attentionNorm: "input_layernorm", mlpNorm: "post_attention_layernorm",
			attention: "attention", fusedQKV: "query_key_value", output: "dense", mlp: "mlp", up: "dense_h_to_4h", down: "dense_4h_to_h",
		},
		fields: `"vocab_size": 50432, "hidden_size": 6144, "num_hidden_layers": 44, "num_attention_heads": 64, "intermediate_size": 24576,
			"hidden_act": "gelu", "attention_dropout": 0, "hidden_dropout": 0, "max_position_embeddings": 2048, "layer_norm_eps": 1e-5,
			"use_parallel_residual": true, "attention_bias": true, "rope_parameters": null, "rope_scaling": null, "rotary_emb_base": 1e4, "rotary_pct": 0.25`,
		fixed: `"mlp_bias": true`,
	},
	"bert":        &bert,
	"roberta":     &roberta,
	"xlm-roberta": roberta.but("XLMRoberta", func(f *family) { f.layerClass = "XLMRobertaLayer" }),
	"distilbert": {
		class: "DistilBert", layerClass: "TransformerBlock", base: "distilbert", encoder: true, norm: layerNorm, keepsAttentionOutput: true,
		pool: (*graph).poolDistilBERT, predictMLM: (*graph).predictDistilBERT,
		names: names{
			tokens: "word_embeddings", positions: "position_embeddings", layers: "transformer.layer",
			attention: "attention", query: "q_lin", key: "k_lin", value: "v_lin", output: "out_lin", attentionNorm: "sa_layer_norm",
			mlp: "ffn", up: "lin1", down: "lin2", mlpNorm: "output_layer_norm",
		},
		fields: `"vocab_size": 30522, "max_position_embeddings": 512, "n_layers": 6, "n_heads": 12, "dim": 768, "hidden_dim": 3072, "activation": "gelu",
			"dropout": 0.1, "attention_dropout": 0.1, "seq_classif_dropout": 0.2, "pad_token_id": 0, "tie_word_embeddings": true`,
		fixed:   biased + `, "rms_norm_eps": 1e-12`,
		aliases: map[string]string{"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"},
	},
}

var (
	llama = family{
		class: "Llama", base: "model",
		names: names{
			tokens: "embed_tokens", layers: "layers", finalNorm: "norm", head: "lm_head", attentionNorm: "input_layernorm", mlpNorm: "post_attention_layernorm",
			attention: "self_attn", query: "q_proj", key: "k_proj", value: "v_proj", output: "o_proj",
			mlp: "mlp", gate: "gate_proj", up: "up_proj", down: "down_proj",
		},
		fields: rotaryFields + `, "attention_bias": false, "mlp_bias": false`,
	}
	gemma = llama.but("Gemma", func(f *family) {
		f.norm, f.scaledEmbedding = offsetRMSNorm, true
		f.fields = rotaryFields + `, "vocab_size": 256000, "head_dim": 256, "hidden_act": "gelu_pytorch_tanh", "max_position_embeddings": 8192,
			"pad_token_id": 0, "tie_word_embeddings": true, "attention_bias": false`
	})
	gemma2 = gemma.but("Gemma2", func(f *family) {
		f.names.attentionPostNorm, f.names.mlpNorm, f.names.mlpPostNorm = "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
		f.fields += `, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
			"hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "sliding_window": 4096, "layer_types": null`
	})
	bert = family{
		class: "Bert", layerClass: "BertLayer", base: "bert", encoder: true, norm: layerNorm,
		pool: (*graph).poolBERT, predictMLM: (*graph).predictBERT,
		names: names{
			tokens: "word_embeddings", positions: "position_embeddings", layers: "encoder.layer",
			attention: "attention", query: "self.query", key: "self.key", value: "self.value", output: "output.dense", attentionNorm: "attention.output.LayerNorm",
			up: "intermediate.dense", down: "output.dense", mlpNorm: "output.LayerNorm",
		},
		fields: `"vocab_size": 30522, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072, "hidden_act": "gelu",
			"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1, "classifier_dropout": null, "max_position_embeddings": 512,
			"type_vocab_size": 2, "layer_norm_eps": 1e-12, "pad_token_id": 0, "tie_word_embeddings": true`,
		fixed: biased,
	}
	roberta = *bert.but("Roberta", func(f *family) {
		f.layerClass, f.base, f.positionsSkipPadding = "RobertaLayer", "roberta", true
		f.pool, f.predictMLM = (*graph).poolRoBERTa, (*graph).predictRoBERTa
		f.fields += `, "vocab_size": 50265, "pad_token_id": 1`
	})
)

// Fields that several families read.
const (
	commonFields = `"architectures": null, "dtype": null, "torch_dtype": null, "id2label": null, "num_labels": null, "problem_type": null,
		"initializer_range": 0.02, "pad_token_id": null, "tie_word_embeddings": false`
	rotaryFields = `"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32,
		"num_key_value_heads": null, "head_dim": null, "hidden_act": "silu", "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "attention_dropout": 0,
		"rope_parameters": null, "rope_scaling": null, "rope_theta": 1e4, "partial_rotary_factor": null, "original_max_position_embeddings": null`
	mistralFields = `"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072`
	qwenFields    = `"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_position_embeddings": 32768,
		"use_sliding_window": false, "sliding_window": 4096`
	expertFields = `"output_router_logits": false, "router_aux_loss_coef": 0.001`
	biased       = `"attention_bias": true, "mlp_bias": true`
)

// synonyms gives the members of [config] that a field stands for, where it has another name.
// Fields are read in alphabetical order, so of two with one meaning the later wins, unless it is null.
var synonyms = map[string]string{
	"n_embd": "hidden_size", "dim": "hidden_size", "n_inner": "intermediate_size", "hidden_dim": "intermediate_size",
	"n_layer": "num_hidden_layers", "n_layers": "num_hidden_layers", "n_head": "num_attention_heads", "n_heads": "num_attention_heads",
	"n_positions": "max_position_embeddings", "num_experts": "num_local_experts",
	"activation": "hidden_act", "activation_function": "hidden_act", "hidden_activation": "hidden_act",
	"layer_norm_eps": "rms_norm_eps", "layer_norm_epsilon": "rms_norm_eps",
	"rotary_emb_base": "rope_theta", "rotary_pct": "partial_rotary_factor",
	"attn_pdrop": "attention_dropout", "attention_probs_dropout_prob": "attention_dropout", "seq_classif_dropout": "classifier_dropout",
	"dropout": "embd_pdrop resid_pdrop", "hidden_dropout": "embd_pdrop resid_pdrop", "hidden_dropout_prob": "embd_pdrop resid_pdrop",
}

// but returns a family that differs from f.
func (f family) but(class string, change func(*family)) *family {
	f.class = class
	change(&f)
	return &f
}

// spelling is the family's own name for a member of [config].
func (f *family) spelling(canonical string) string {
	for _, name := range slices.Sorted(maps.Keys(synonyms)) {
		if synonyms[name] == canonical && strings.Contains(f.fields, `"`+name+`"`) {
			return name
		}
	}
	return canonical
}
