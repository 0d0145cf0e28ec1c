"""Small instances of the classes of transformers and timm, with their dropout."""

from typing import Any

import timm
import torch
import transformers
from zoo import BATCH, LENGTH, VOCAB, Case, case, classes, padded, tokens


def from_transformers(auto: str, kind: str, batch: dict[str, Any], loss: Any = None, **sizes: Any) -> Case:
    return Case(getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(kind, **sizes)).train(), batch, loss)


LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
IDS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


@case
def bert() -> Case:
    return from_transformers("AutoModelForSequenceClassification", "bert", {**padded(), "labels": classes(2)}, **LAYERS, **IDS)


@case
def gpt2() -> Case:
    return from_transformers("AutoModelForCausalLM", "gpt2", padded(), "causal_lm", n_embd=16, n_layer=1, n_head=2, n_positions=LENGTH, **IDS)


@case
def llama() -> Case:
    sizes = {**LAYERS, **IDS, "num_key_value_heads": 1, "attention_dropout": 0.1, "tie_word_embeddings": True}
    own = from_transformers("AutoModelForCausalLM", "llama", {**padded(left=True), "use_cache": False}, "causal_lm", **sizes)
    own.options["dynamic_axes"] = {"input_ids": {1: "sequence"}, "attention_mask": {1: "sequence"}}
    return own


@case
def mixtral() -> Case:
    sizes = {**LAYERS, **IDS, "num_key_value_heads": 1, "num_local_experts": 4, "experts_implementation": "batched_mm"}
    return from_transformers("AutoModelForCausalLM", "mixtral", padded(), "causal_lm", **sizes)


@case
def t5() -> Case:
    labels = padded()["input_ids"]
    batch = {**padded(), "labels": labels.masked_fill(labels == 0, -100), "use_cache": False}
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    return from_transformers("AutoModelForSeq2SeqLM", "t5", batch, **sizes, **IDS)


@case
def vit() -> Case:
    batch = {"pixel_values": torch.randn(BATCH, 3, 8, 8), "labels": classes(2)}
    return from_transformers("AutoModelForImageClassification", "vit", batch, **LAYERS, image_size=8, patch_size=4)


@case
def whisper() -> Case:
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))}
    batch = {"input_features": torch.randn(BATCH, 8, 12), "labels": tokens(), "use_cache": False}
    return from_transformers("AutoModelForSpeechSeq2Seq", "whisper", batch, **sizes, **IDS, d_model=16, decoder_start_token_id=1, dropout=0.1,
                             num_mel_bins=8, max_source_positions=6, max_target_positions=LENGTH)


def from_timm(name: str, **options: Any) -> Case:
    return Case(timm.create_model(name, num_classes=3, **options), {"x": torch.randn(BATCH, 3, 32, 32), "labels": classes()}, "cross_entropy")


@case
def timm_resnet() -> Case:
    return from_timm("test_resnet", zero_init_last=False, drop_rate=0.1)


@case
def timm_convnext() -> Case:
    return from_timm("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16), drop_path_rate=0.4, ls_init_value=0.5)
