"""Checks that a model on an NF4 base has transformers' loss for the same weights, quantized and dequantized in plain PyTorch.

nf4.py DSCC
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

MODELS = Path(__file__).parents[2] / "testdata/hub/models"
TOLERANCE = 2e-6


def levels() -> torch.Tensor:
    """QLoRA's definition: evenly spaced quantiles of a normal distribution, 8 above zero and 7 below."""
    outermost, normal = 0.9677083, torch.distributions.Normal(0.0, 1.0)
    above, below = (normal.icdf(torch.linspace(outermost, 0.5, n + 1, dtype=torch.float64)[:-1]) for n in (8, 7))
    return (torch.cat([-below, torch.zeros(1), above.flip(0)]) / above[0]).float()


def as_stored(name: str, weight: torch.Tensor) -> torch.Tensor:
    if weight.dim() < 2 or name.endswith(("embed_tokens.weight", "lm_head.weight", ".gate.weight")):
        return weight.bfloat16().float()
    blocks, table = weight.float().reshape(-1, 64), levels()
    absmax = blocks.abs().amax(1, keepdim=True)
    codes = ((blocks / absmax)[..., None] - table).abs().argmin(-1)
    return (table[codes] * absmax.bfloat16().float()).reshape(weight.shape)


def main() -> int:
    hf.logging.disable_progress_bar()
    torch.manual_seed(0)
    ids, failed = torch.randint(256, (2, 24)), 0
    for name in ("llama", "mixtral"):
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(MODELS / name / "config.json", folder)
            stored = {key: weight for path in (MODELS / name).glob("*.safetensors") for key, weight in load_file(path).items()}
            save_file({key: as_stored(key, weight) for key, weight in stored.items()}, f"{folder}/model.safetensors", {"format": "pt"})
            want = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids, labels=ids).loss.item()
            save_file({"input_ids": ids}, f"{folder}/data.safetensors")
            command = [sys.argv[1], "eval", str(MODELS / name), "--data", f"{folder}/data.safetensors", "--set", "dscc.frozen_dtype=nf4", "--json"]
            error = abs(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["loss"] / want - 1)
        failed += not error < TOLERANCE
        print("ok  " if error < TOLERANCE else "FAIL", name, f"{error:.0e}", flush=True)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
