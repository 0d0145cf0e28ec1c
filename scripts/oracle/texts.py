"""Compares the samples that dscc makes of text with transformers', from files that pyarrow and Python write; and the loss on them, packed and not.

    texts.py DSCC "$(go env GOROOT)/src/testdata/Isaac.Newton-Opticks.txt"
"""

import csv
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

CHAT, BASE, ENCODERS = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"]
ROWS, IGNORED, TOLERANCE = 500, -100, 1e-4

Row = dict[str, Any]


def run(*args: object) -> str:
    return subprocess.run([sys.argv[1], *map(str, args)], check=True, stdout=subprocess.PIPE, text=True).stdout


def tokenize(model: str, path: Path, *flags: object) -> list[Row]:
    return [json.loads(line) for line in run("tokenize", f"hf://{model}", "--data", path, *flags).splitlines()]


def write(rows: list[Row], folder: Path) -> list[Path]:
    """Saves the rows in every format."""
    jsonl, array, table, snappy, zstd = (folder / name for name in ("a.jsonl", "a.json", "a.csv", "a.parquet", "b.parquet"))
    jsonl.write_text("".join(json.dumps(row) + "\n" for row in rows))
    array.write_text(json.dumps(rows, indent=2, ensure_ascii=False))
    with table.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows({key: json.dumps(x) if isinstance(x, list) else x for key, x in row.items()} for row in rows)
    pq.write_table(pa.Table.from_pylist(rows), snappy)
    pq.write_table(pa.Table.from_pylist(rows), zstd, compression="zstd", data_page_version="2.0", use_dictionary=False, row_group_size=170,
                   data_page_size=2048, write_batch_size=7, use_compliant_nested_type=False)
    return [jsonl, array, table, snappy, zstd]


def expect(what: str, got: list[Any], want: list[Any]) -> None:
    wrong = [i for i, (a, b) in enumerate(zip(got, want, strict=True)) if a != b]
    if wrong:
        sys.exit(f"{what}: {len(wrong)} differ, first {wrong[0]}:\n{got[wrong[0]]}\n{want[wrong[0]]}")
    print(f"{what}: all {len(want)} are equal")


def check_chats(sentences: list[str], folder: Path) -> None:
    tokenizer = PreTrainedTokenizerFast.from_pretrained(CHAT)

    def ids(messages: list[Row], prompt: bool = False) -> list[int]:
        text = str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt))
        return list(tokenizer(text, add_special_tokens=False)["input_ids"])

    chats = [[{"role": role, "content": random.choice(sentences)} for role in ["user", "assistant"] * random.randint(1, 3)] for _ in range(ROWS)]
    want = []
    for chat in chats:
        tokens = ids(chat)
        labels = [IGNORED] * len(tokens)
        for turn in range(1, len(chat), 2):
            span = slice(len(ids(chat[:turn], prompt=True)), len(ids(chat[: turn + 1])) - 1)  # a line feed follows the end of a turn
            labels[span] = tokens[span]
        want.append({"input_ids": tokens, "labels": labels})
    for path in write([{"id": i, "messages": chat} for i, chat in enumerate(chats)], folder):
        expect(f"chats in {path.name}", tokenize(CHAT, path, "--max-length", 8192), want)


def check_plain(path: Path) -> None:
    for model in CHAT, BASE:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
        got = [token for sample in tokenize(model, path) for token in sample["input_ids"]]
        expect(f"a plain text's tokens for {model}", got, [*tokenizer(path.read_text())["input_ids"], tokenizer.eos_token_id])


def check_pairs(sentences: list[str], folder: Path) -> None:
    rows: list[Row] = [{"a": random.choice(sentences), "b": random.choice(sentences), "y": i % 3} for i in range(ROWS)]
    paths = write(rows, folder)
    for model in ENCODERS:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
        pairs = [tokenizer(row["a"], row["b"], truncation=True, max_length=64, return_token_type_ids=True) for row in rows]
        want = [(pair["input_ids"], sum(pair["token_type_ids"]), row["y"]) for pair, row in zip(pairs, rows, strict=True)]
        for path in paths[2:4]:
            got = tokenize(model, path, "--text", "a", "--text", "b", "--label", "y", "--max-length", 64)
            expect(f"pairs in {path.name} for {model}", [(s["input_ids"], sum(s.get("token_type_ids", [])), s["labels"]) for s in got], want)


def check_loss(sentences: list[str], folder: Path) -> None:
    tokenizer, model = PreTrainedTokenizerFast.from_pretrained(BASE), AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    rows = [{"prompt": sentences[i], "completion": " " + sentences[i + 1]} for i in range(100, 124)]
    total, count = 0.0, 0
    for row in rows:  # as TRL does it
        tokens = torch.tensor([[*tokenizer(row["prompt"] + row["completion"])["input_ids"], tokenizer.eos_token_id]])
        labels = tokens.clone()
        labels[:, : len(tokenizer(row["prompt"])["input_ids"])] = IGNORED
        counted = int((labels != IGNORED).sum())
        with torch.no_grad():
            total, count = total + counted * float(model(tokens, labels=labels).loss), count + counted
    path = write(rows, folder)[0]
    for flags in [], ["--packing"]:
        result = json.loads(run("eval", f"hf://{BASE}", "--data", path, "--json", "--batch-size", 2, "--set", "bf16.enabled=false", *flags))
        print(f"the loss with {flags} is {result['loss']:.6f}, and transformers' is {total / count:.6f}")
        if abs(result["loss"] - total / count) > TOLERANCE * total / count or result["samples"] != len(rows):
            sys.exit(f"{result} is not transformers' result")


def main() -> None:
    random.seed(0)
    text = Path(sys.argv[2])
    sentences = [sentence.strip() + "." for sentence in text.read_text().split(". ") if 0 < len(sentence.strip()) < 600]
    with tempfile.TemporaryDirectory() as folder:
        check_chats(sentences, Path(folder))
        check_plain(text)
        check_pairs(sentences, Path(folder))
        check_loss(sentences, Path(folder))


if __name__ == "__main__":
    main()
