"""Check that the models of docs/recipes.md have learnt, and that transformers gets dscc's results from their weights.

    python scripts/oracle/recipes.py out/recipes
"""

import csv
import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer


def log(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def column(path: Path, name: str) -> list[str]:
    return [row[name] for row in csv.DictReader(path.read_text().splitlines())]


def text_classifier(out: Path) -> None:
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(out / "tickets"), AutoTokenizer.from_pretrained(out / "tickets")
    logits = model(**tokenizer(column(out / "tickets-test.csv", "message"), padding=True, return_tensors="pt")).logits
    predicted = column(out / "teams.csv", "label")
    right = sum(got == want for got, want in zip(predicted, column(out / "tickets-test.csv", "team"), strict=True))
    print(f"text classifier: {right} of {len(predicted)} are right")
    assert predicted == [model.config.id2label[i] for i in logits.argmax(-1).tolist()] and right >= 0.85 * len(predicted)


def image_classifier(out: Path) -> None:
    accuracy = log(out / "resnet.jsonl")[-1]["eval_accuracy"]
    print(f"image classifier: {accuracy:.0%} are right")
    assert accuracy >= 0.9


def embedding_model(out: Path) -> None:
    encoder, pairs = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"), load_file(out / "pairs-test.safetensors")

    def embed(ids: torch.Tensor) -> torch.Tensor:
        return F.normalize((encoder(ids, ids != 0).last_hidden_state * (ids != 0)[..., None]).sum(1))

    def loss(queries: torch.Tensor, answers: torch.Tensor) -> float:
        return F.cross_entropy(20 * queries @ answers.T, torch.arange(len(queries))).item()

    trained = load_file(out / "embeddings.safetensors")
    old, new = loss(embed(pairs["query"]), embed(pairs["answer"])), loss(trained["queries"], trained["answers"])
    print(f"embedding model: held-out loss {old:.3f} before, {new:.3f} after")
    assert new < 0.85 * old
    encoder.load_state_dict({name.removeprefix("encoder."): w for name, w in load_file(out / "pairs-trained.safetensors").items()})
    torch.testing.assert_close(trained["queries"], embed(pairs["query"]))


def language_model(out: Path) -> None:
    before, after = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), AutoModelForCausalLM.from_pretrained(out)

    def loss(model: Any, name: str, samples: int | None = None) -> float:
        ids = load_file(out / f"{name}.safetensors")["input_ids"][:samples]
        return model(ids, labels=ids).loss.item()

    steps, first, old, new = log(out / "log.jsonl"), loss(before, "train", 4), loss(before, "held-out"), loss(after, "held-out")
    print(f"language model: first loss {steps[0]['loss']:.3f} in dscc, {first:.3f} in transformers")
    print(f"language model: held-out loss {old:.3f} before, {new:.3f} after, {steps[-1]['eval_loss']:.3f} in dscc")
    assert abs(steps[0]["loss"] / first - 1) < 0.005 and abs(steps[-1]["eval_loss"] / new - 1) < 0.005 and new < old


@torch.no_grad()
def main() -> None:
    out = Path(sys.argv[1])
    image_classifier(out)
    embedding_model(out)
    language_model(out / "opticks")
    text_classifier(out)


if __name__ == "__main__":
    main()
