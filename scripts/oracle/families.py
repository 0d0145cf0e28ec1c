"""Compares dscc's Hugging Face front end with transformers: the loss and every gradient of small random models.

    families.py DSCC [NAME...]
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import Tensor

BATCH, LENGTH, VOCAB, CLASSES, PAD = 3, 24, 61, 3, 1
TOLERANCE = 2e-4

SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {**SIZES, "num_key_value_heads": 2, "max_position_embeddings": 64}
GEMMA = {**LLAMA, "head_dim": 12, "sliding_window": 5, "query_pre_attn_scalar": 7}
GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
BERT = {**SIZES, "max_position_embeddings": 32, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
DISTILBERT = {"dim": 32, "hidden_dim": 40, "n_layers": 2, "n_heads": 4, "dropout": 0, "attention_dropout": 0, "seq_classif_dropout": 0}
LONGROPE = {"type": "longrope", "short_factor": [1, 1.5, 2], "long_factor": [2, 5, 9]}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@dataclass
class Case:
    model_type: str
    fields: dict[str, Any]  # config.json has only these, so the defaults are compared too
    task: str = "CausalLM"
    rows: str = "full"  # or padded on the "right" or the "left", or "packed"
    dtype: torch.dtype = torch.float32


CASES = {
    "llama-biases": Case("llama", {**LLAMA, "attention_bias": True, "mlp_bias": True, "head_dim": 6, "sliding_window": 3}, rows="left"),
    "llama-linear": Case("llama", {**LLAMA, "rope_scaling": {"type": "linear", "factor": 3.0}}, rows="packed", dtype=torch.float16),
    "llama-dynamic": Case("llama", {**LLAMA, "max_position_embeddings": 16, "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
    "llama-classifier": Case("llama", LLAMA, "SequenceClassification", "right"),
    "mistral": Case("mistral", {**LLAMA, "sliding_window": 5, "attention_bias": True}, rows="packed", dtype=torch.bfloat16),
    "smollm3": Case("smollm3", {**LLAMA, "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 4}),
    "qwen2": Case("qwen2", {**LLAMA, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "rope_scaling": YARN}, rows="right"),
    "qwen2-unused-window": Case("qwen2", {**LLAMA, "sliding_window": 5, "max_window_layers": 0, "tie_word_embeddings": True}),
    "qwen3": Case("qwen3", {**LLAMA, "attention_bias": True, "rope_scaling": {**YARN, "beta_fast": 2, "mscale": 2, "mscale_all_dim": 1}}),
    "phi3-long": Case("phi3", {**LLAMA, "original_max_position_embeddings": 16, "partial_rotary_factor": 0.75, "rope_scaling": LONGROPE}),
    "phi3-short": Case(
        "phi3",
        {**LLAMA, "original_max_position_embeddings": 20, "partial_rotary_factor": 0.75, "rope_scaling": LONGROPE, "sliding_window": 6},
        rows="packed",
    ),
    "gemma": Case("gemma", {**LLAMA, "head_dim": 12, "hidden_act": "gelu"}),
    "gemma2": Case("gemma2", {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}, rows="packed"),
    "gemma3": Case(
        "gemma3_text",
        {**GEMMA, "sliding_window_pattern": 2, "rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        rows="right",
    ),
    "gemma3-capped": Case("gemma3_text", {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gpt2": Case("gpt2", {**GPT2, "scale_attn_by_inverse_layer_idx": True, "n_inner": 24}, rows="packed"),
    "gpt2-unscaled": Case(
        "gpt2",
        {**GPT2, "num_attention_heads": 2, "scale_attn_weights": False, "tie_word_embeddings": False, "activation_function": "relu2"},
        rows="left",
    ),
    "neox": Case("gpt_neox", {**SIZES, "rotary_pct": 0.5, "rotary_emb_base": 300}, rows="packed"),
    "neox-serial": Case("gpt_neox", {**SIZES, "use_parallel_residual": False, "attention_bias": False, "hidden_act": "quick_gelu"}),
    "mixtral": Case("mixtral", {**LLAMA, "num_local_experts": 4, "sliding_window": 7}, rows="packed"),
    "qwen3-moe": Case("qwen3_moe", {**LLAMA, "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 12, "mlp_only_layers": [0]}),
    "mixtral-balanced": Case("mixtral", {**LLAMA, **BALANCED, "num_local_experts": 5}, rows="right"),
    "qwen3-moe-balanced": Case(
        "qwen3_moe",
        {**LLAMA, **BALANCED, "num_hidden_layers": 4, "decoder_sparse_step": 2, "num_experts": 20, "norm_topk_prob": True},
    ),
    "bert-masked": Case("bert", BERT, "MaskedLM", "right"),
    "bert-tokens": Case("bert", {**BERT, "hidden_act": "gelu_new"}, "TokenClassification", "right"),
    "bert-multi-label": Case("bert", {**BERT, "problem_type": "multi_label_classification"}, "SequenceClassification", "right"),
    "roberta": Case("roberta", BERT, "SequenceClassification", "left"),
    "roberta-masked": Case("roberta", BERT, "MaskedLM", "right"),
    "xlm-roberta-regression": Case("xlm-roberta", {**BERT, "problem_type": "regression"}, "SequenceClassification", "right"),
    "distilbert": Case("distilbert", DISTILBERT, "SequenceClassification", "right"),
    "distilbert-masked": Case("distilbert", {**DISTILBERT, "activation": "relu"}, "MaskedLM", "right"),
}


def make_model(case: Case, folder: Path) -> Any:
    """Saves a random model under the case's own config.json, and loads it as a user would."""
    fields = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": 2, "eos_token_id": 2, "num_labels": CLASSES, **case.fields}
    auto = getattr(hf, f"AutoModelFor{case.task}")
    model = auto.from_config(hf.AutoConfig.for_model(case.model_type, **json.loads(json.dumps(fields))))
    for p in model.parameters():
        p.data += 0.2 * torch.randn_like(p)
    model.to(case.dtype).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": case.model_type, "architectures": [type(model).__name__], **fields}))
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def make_batch(case: Case) -> dict[str, Tensor]:
    ids, places = torch.randint(0, VOCAB, (BATCH, LENGTH)), torch.arange(LENGTH)
    batch = {"input_ids": ids, "labels": ids.clone()}
    if case.rows == "packed":
        batch["position_ids"] = torch.stack([places % 9, places % 17, (places + 7) % 10 - 7 * (places < 3)])
        batch["labels"][batch["position_ids"] == 0] = -100
    elif case.rows != "full":
        real = places < torch.tensor([[LENGTH], [7], [15]])
        real = real.flip(1) if case.rows == "left" else real
        follows_real = real & real.roll(1, 1)  # what a padding token predicts depends on the attention's implementation
        batch = {"input_ids": ids.where(real, PAD), "attention_mask": real.long(), "labels": ids.where(follows_real, -100)}
    if case.model_type == "bert":
        batch["token_type_ids"] = torch.randint(0, 2, (BATCH, LENGTH))
    if case.task == "TokenClassification":
        batch["labels"] = (batch["labels"] % CLASSES).where(batch["labels"] >= 0, -100)
    elif case.task == "SequenceClassification":
        batch["labels"] = torch.rand(BATCH, CLASSES) if "problem_type" in case.fields else torch.arange(BATCH)
    return batch


def compare(dscc: str, case: Case, folder: Path) -> float:
    """Takes one step of plain gradient descent on each side, and returns the largest relative difference."""
    model, batch = make_model(case, folder / "model"), make_batch(case)
    loss = model(**batch, use_cache=False).loss
    loss.backward()
    model.save_pretrained(folder / "before")
    torch.optim.SGD(model.parameters(), lr=1).step()
    model.save_pretrained(folder / "after")

    save_file(batch, folder / "data.safetensors")
    (folder / "ds.json").write_text(json.dumps({"train_batch_size": BATCH, "optimizer": {"type": "SGD", "params": {"lr": 1}}}))
    command = "train model --config ds.json --data data.safetensors --steps 1 --log log --save got.safetensors"
    subprocess.run([dscc, *command.split()], cwd=folder, check=True, capture_output=True, text=True)

    got, before, after = (load_file(folder / name) for name in ("got.safetensors", "before/model.safetensors", "after/model.safetensors"))
    floor = 1e-2 * max((after[name] - before[name]).norm() for name in after)  # some gradients are zero but for rounding
    errors = [float((got[name] - after[name]).norm() / max((after[name] - before[name]).norm(), floor)) for name in after]
    return float(torch.tensor([*errors, abs(json.loads((folder / "log").read_text())["loss"] / loss.item() - 1)]).max())


def main() -> int:
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    failed = 0
    for name in sys.argv[2:] or CASES:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            try:
                error = compare(str(Path(sys.argv[1]).resolve()), CASES[name], Path(folder))
                result = f"{error:.0e}"
            except subprocess.CalledProcessError as e:
                error, result = float("inf"), e.stderr.strip()
        failed += not error < TOLERANCE
        print("ok  " if error < TOLERANCE else "FAIL", name, result, flush=True)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
