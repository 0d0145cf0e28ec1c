"""Export a Hugging Face language model for dscc, and tokenise a text file for it.

    python scripts/export_hf.py distilbert/distilgpt2 book.txt out

writes out/model.onnx with its record; out/train.safetensors and out/held-out.safetensors, which is the
last part of the text; and the config and the tokenizer, so that transformers can load the folder once
dscc has saved out/model.safetensors. It needs torch, transformers and onnxscript.
"""

import argparse
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))
from dscc_export import export


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("out", type=Path, help="the folder to write")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sample (128)")
    parser.add_argument("--held-out", type=int, default=32, help="samples that are kept for evaluation (32)")
    parser.add_argument("--no-dropout", action="store_true", help="leave the model's dropout out")
    args = parser.parse_args()
    if args.length < 2 or args.held_out < 1:
        parser.error("--length must be at least 2, and --held-out at least 1")
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"{args.text}: {error}")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    count = len(ids) // args.length
    if count <= args.held_out:
        parser.error(f"{args.text} has only {count} samples of {args.length} tokens; lower --length or --held-out")
    samples = ids[: count * args.length].view(count, args.length)
    args.out.mkdir(parents=True, exist_ok=True)
    save_file({"input_ids": samples[: -args.held_out]}, args.out / "train.safetensors")
    save_file({"input_ids": samples[-args.held_out :]}, args.out / "held-out.safetensors")

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.config.save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)
    model.train(not args.no_dropout)
    export(model, {"input_ids": samples[:2], "use_cache": False}, args.out / "model.onnx", "causal_lm", allow_eval_mode=args.no_dropout)
    print(f"{args.out}: model.onnx, {count - args.held_out} samples to train on and {args.held_out} held out")


if __name__ == "__main__":
    main()
