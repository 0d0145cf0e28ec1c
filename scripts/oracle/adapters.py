"""Checks that PEFT and transformers load what dscc saves, and that dscc loads what PEFT saves, with the same loss.

adapters.py DSCC [NAME...]
"""

import json
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf
from families import BERT, DISTILBERT, GEMMA, GPT2, LLAMA, Case, make_batch, make_model
from safetensors.torch import load_file, save_file

TOLERANCE = 2e-5
RATE = 0.1
CONFIG = {"train_batch_size": 3, "optimizer": {"type": "SGD", "params": {"lr": RATE}}}
TIED = {**LLAMA, "tie_word_embeddings": True}


@dataclass
class Pair:
    model: Case
    theirs: dict[str, Any]  # the settings of an adapter that PEFT makes
    ours: dict[str, Any] = field(default_factory=dict)  # and of one that dscc makes
    dtype: torch.dtype = torch.float32  # of PEFT's file


PAIRS = {
    "llama": Pair(
        Case("llama", TIED, dtype=torch.bfloat16),
        {
            "target_modules": "all-linear",
            "rank_pattern": {"0.mlp.up_proj": 2, "up_proj": 6},
            "alpha_pattern": {"^model.layers.1.*": 3},
            "use_rslora": True,
        },
        dtype=torch.bfloat16,
    ),
    "llama-layers": Pair(
        Case("llama", LLAMA, rows="right"),
        {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1], "layers_pattern": "layers", "modules_to_save": ["norm"]},
        {"target_modules": r".*\.(?!k_)\w+_proj", "modules_to_save": ["input_layernorm"], "lora_alpha": 5, "use_rslora": True},
        torch.float16,
    ),
    "llama-tied-copies": Pair(
        Case("llama", TIED),
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"], "lora_dropout": 0.1},
    ),
    "gemma-embedding": Pair(
        Case("gemma3_text", GEMMA, rows="right"),
        {"target_modules": ["embed_tokens", "lm_head", "o_proj"]},
        {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    ),
    "gpt2": Pair(Case("gpt2", GPT2), {"target_modules": r".*\.c_(attn|proj)", "exclude_modules": ["h.0.mlp.c_proj"], "fan_in_fan_out": True}),
    "mixtral": Pair(Case("mixtral", {**LLAMA, "num_local_experts": 4}), {"target_modules": ["q_proj", "v_proj"]}),
    "bert": Pair(Case("bert", BERT, "SequenceClassification", "right"), {"target_modules": ["query", "dense"]}),
    "roberta": Pair(Case("roberta", BERT, "SequenceClassification", "right"), {"target_modules": ["value"]}),
    "distilbert": Pair(Case("distilbert", DISTILBERT, "SequenceClassification", "right"), {"target_modules": ["q_lin"]}),
}


def run_in(folder: Path, dscc: str, command: str, *more: str) -> str:
    return subprocess.run([dscc, *command.split(), *more], cwd=folder, check=True, capture_output=True, text=True).stdout


def compare(dscc: str, pair: Pair, folder: Path) -> Iterator[tuple[str, float]]:
    """Yields the relative difference for each way in which weights travel."""
    make_model(pair.model, folder / "model")
    batch = make_batch(pair.model)
    save_file(batch, folder / "data.safetensors")
    (folder / "ds.json").write_text(json.dumps(CONFIG))
    run = partial(run_in, folder, dscc)

    def load(name: str) -> Any:
        model, report = getattr(hf, f"AutoModelFor{pair.model.task}").from_pretrained(
            folder / name, output_loading_info=True, attn_implementation="eager"
        )
        assert not any(report.values()), report
        return model

    def off(model: Any, flags: str) -> float:
        ours: float = json.loads(run(f"eval {flags} --config ds.json --data data.safetensors --json"))["loss"]
        return abs(ours / float(model.eval()(**batch).loss.detach()) - 1)

    task = "CAUSAL_LM" if pair.model.task == "CausalLM" else "SEQ_CLS"
    theirs = peft.get_peft_model(load("model").float(), peft.LoraConfig(r=4, lora_alpha=6, task_type=task, **pair.theirs))
    trained = [p for p in theirs.parameters() if p.requires_grad]
    for p in trained:
        p.data = (p.data + 0.1 * torch.randn_like(p)).to(pair.dtype).float()
    theirs.save_pretrained(str(folder / "theirs"))
    file = folder / "theirs" / "adapter_model.safetensors"
    save_file({name: t.to(pair.dtype) for name, t in load_file(file).items()}, file)
    yield "read", off(theirs, "model --adapter theirs")
    run("export model --adapter theirs -o merged")
    yield "merged", off(load("merged"), "model --adapter theirs")

    train = "train model --config ds.json --data data.safetensors --steps"
    theirs(**batch).loss.backward()
    torch.optim.SGD(trained, lr=RATE).step()
    run(f"{train} 1 --adapter theirs --save further")
    yield "step", off(theirs, "model --adapter further")

    run(f"{train} 3 --save ours --set", "dscc.lora=" + json.dumps({"r": 4, **pair.ours}))
    for name in ("further", "ours"):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*(missing|Unexpected).*")
            loaded = peft.PeftModel.from_pretrained(load("model").float(), folder / name)
        yield name, off(loaded, f"model --adapter {name}")

    run(f"{train} 1 --save whole")
    run(f"{train} 1 --save whole.safetensors")
    yield "whole", off(load("whole"), "model --weights whole.safetensors")


def compare_new_head(dscc: str, folder: Path) -> Iterator[tuple[str, float]]:
    """Makes a classifier of a masked language model, which has no pooler either."""
    make_model(Case("bert", BERT, "MaskedLM"), folder / "model")
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "red", "green", "blue"]
    hf.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(folder / "model")
    rows = {"red red blue": "warm", "green": "cool", "blue green": "cold"}
    (folder / "data.csv").write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in rows.items()))
    run, data = partial(run_in, folder, dscc), "--data data.csv --text text --label label"
    run(f"train model {data} --steps 3 --lr 0.01 --lora 2 --save adapter")
    run(f"train model {data} --steps 3 --lr 0.01 --save whole")
    run("export model --adapter adapter -o merged")

    auto = hf.AutoModelForSequenceClassification
    merged, batch = (
        auto.from_pretrained(folder / "merged"),
        hf.AutoTokenizer.from_pretrained(folder / "whole")([*rows], padding=True, return_tensors="pt"),
    )
    labels = torch.tensor([merged.config.label2id[label] for label in rows.values()])
    for way, model, flags in (
        (
            "ours",
            peft.PeftModel.from_pretrained(auto.from_pretrained(folder / "model", num_labels=len(rows)), folder / "adapter"),
            "model --adapter adapter",
        ),
        ("merged", merged, "model --adapter adapter"),
        ("whole", auto.from_pretrained(folder / "whole"), "whole"),
    ):
        yield way, abs(json.loads(run(f"eval {flags} {data} --json"))["loss"] / model.eval()(**batch, labels=labels).loss.item() - 1)


def main() -> int:
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    dscc, failed = str(Path(sys.argv[1]).resolve()), 0
    for name in sys.argv[2:] or [*PAIRS, "new-head"]:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            try:
                errors = dict(compare_new_head(dscc, Path(folder)) if name == "new-head" else compare(dscc, PAIRS[name], Path(folder)))
                ok, result = all(e < TOLERANCE for e in errors.values()), " ".join(f"{way} {e:.0e}" for way, e in errors.items())
            except subprocess.CalledProcessError as e:
                ok, result = False, e.stderr.strip()
        failed += not ok
        print("ok  " if ok else "FAIL", name, result, flush=True)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
