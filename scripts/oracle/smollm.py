"""Fine-tune SmolLM2-135M on padded sentences, on two ranks, and compare each loss with transformers' in the same precision.

    PYTHONPATH=python python scripts/oracle/smollm.py ./dscc "$(go env GOROOT)/src/testdata/Isaac.Newton-Opticks.txt" out/smollm
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch
from dscc_export import export
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, STEPS, BATCH, LENGTH, LR, DECAY, TOLERANCE = "HuggingFaceTB/SmolLM2-135M", 20, 4, 64, 1e-4, 0.01, 0.01
CONFIG = {
    "train_batch_size": BATCH,
    "train_micro_batch_size_per_gpu": BATCH // 2,
    "zero_optimization": {"stage": 2},
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": LR, "weight_decay": DECAY}},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dscc")
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--side", choices=["right", "left"], default="right", help="of the padding")
    parser.add_argument("--precision", choices=["bf16", "float32"], default="bf16", help="of both sides; bf16 is autocast, as in Trainer")
    args = parser.parse_args()
    out, bf16 = args.out, args.precision == "bf16"

    sentences = [sentence + "." for sentence in " ".join(args.text.read_text().split()).split(". ") if len(sentence) > 40]
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side=args.side)
    tokenizer.pad_token = tokenizer.eos_token
    data = dict(tokenizer(sentences[: STEPS * BATCH], padding="max_length", truncation=True, max_length=LENGTH, return_tensors="pt"))
    print(f"{(data['attention_mask'] == 0).float().mean():.0%} of the positions are padding")

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    export(model, {name: x[:2] for name, x in data.items()} | {"use_cache": False}, out / "model.onnx", "causal_lm")
    save_file(data, out / "train.safetensors")
    (out / "ds.json").write_text(json.dumps(CONFIG | {"bf16": {"enabled": bf16}}))
    (out / "log.jsonl").unlink(missing_ok=True)
    subprocess.run([args.dscc, "train", out / "model.onnx", "--config", out / "ds.json", "--ranks", "2", "--loss", "causal_lm", "--no-shuffle",
                    "--data", out / "train.safetensors", "--log", out / "log.jsonl", "--save", out / "model.safetensors"], check=True)
    losses = [json.loads(line)["loss"] for line in (out / "log.jsonl").read_text().splitlines()]

    optimizer, deviations = torch.optim.AdamW(model.parameters(), LR, weight_decay=DECAY), []
    for ids, mask, got in zip(data["input_ids"].split(BATCH), data["attention_mask"].split(BATCH), losses, strict=True):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = model(ids, mask, labels=ids.masked_fill(mask == 0, -100)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        deviations.append(abs(got / loss.item() - 1))
        print(f"step {len(deviations):2}: {got:.4f} in dscc, {loss.item():.4f} in transformers, {deviations[-1]:.2%} apart", flush=True)
    print(f"the largest deviation is {100 * max(deviations):.2g}%")
    sys.exit(len(deviations) != STEPS or not all(d < TOLERANCE for d in deviations))


if __name__ == "__main__":
    main()
