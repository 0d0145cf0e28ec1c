"""Train models whose samples meet under dscc.global_loss, and compare each step with PyTorch on the whole batch.

    PYTHONPATH=python python scripts/oracle/global_loss.py ./dscc out/global [NAME...]
"""

import argparse
import json
import logging
import math
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from dscc_export import export
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F

BATCH, SAMPLES, LENGTH, VOCAB, RATE = 12, 29, 5, 20, 0.1  # two whole batches and a short one
TOLERANCE = 1e-4


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)

    def states(self, ids: Tensor) -> Tensor:
        states: Tensor = self.layer(self.embed(ids), src_key_padding_mask=ids == 0)
        return states

    def forward(self, ids: Tensor) -> Tensor:
        last = (ids != 0).sum(1) - 1
        return F.normalize(self.states(ids)[torch.arange(ids.shape[0]), last])


def in_batch(logits: Tensor) -> Tensor:
    return F.cross_entropy(logits, torch.arange(logits.shape[0]))


class InfoNCE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = Encoder()

    def forward(self, text: Tensor, other: Tensor) -> Tensor:
        return in_batch(5 * self.encoder(text) @ self.encoder(other).T)


class CLIP(nn.Module):
    """With a loss over the tokens too, as in CoCa."""

    def __init__(self) -> None:
        super().__init__()
        self.image, self.encoder, self.decoder = nn.Linear(6, 8), Encoder(), nn.Linear(8, VOCAB)
        self.scale = nn.Parameter(torch.tensor(math.log(4)))

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        logits = F.normalize(self.image(x)) @ self.encoder(text).T * self.scale.exp()
        caption = F.cross_entropy(self.decoder(self.encoder.states(text)).flatten(0, 1), text.flatten(), ignore_index=0)
        return (in_batch(logits) + in_batch(logits.T)) / 2 + caption


class Supervised(nn.Module):
    """With a batch norm in its projector."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 4))

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        z, itself = F.normalize(self.net(x)), torch.eye(x.shape[0]) > 0
        shares = (2 * z @ z.T).masked_fill(itself, -1e4).log_softmax(1)
        alike = ((labels[:, None] == labels) & ~itself).float()
        return -((shares * alike).sum(1) / alike.sum(1).clamp(min=1)).mean()


class SimCLR(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = Encoder()

    def forward(self, text: Tensor, other: Tensor) -> Tensor:
        n, z = text.shape[0], self.encoder(torch.cat([text, other]))
        return F.cross_entropy(3 * z @ z.T - 1e4 * torch.eye(2 * n), torch.cat([torch.arange(n) + n, torch.arange(n)]))


# Each has its inputs, and the ranks and micro-batches to try.
CASES: dict[str, tuple[Callable[[], nn.Module], list[str], list[tuple[int, int]]]] = {
    "infonce": (InfoNCE, ["text", "other"], [(2, 1), (1, 12)]),
    "clip": (CLIP, ["x", "text"], [(2, 3)]),
    "supervised": (Supervised, ["x", "labels"], [(3, 1), (2, 2)]),
    "simclr": (SimCLR, ["text", "other"], [(2, 2)]),
}


def samples(names: list[str]) -> dict[str, Tensor]:
    def text() -> Tensor:
        return torch.randint(1, VOCAB, (SAMPLES, LENGTH)) * (torch.arange(LENGTH) <= torch.randint(LENGTH, (SAMPLES, 1)))

    data = {"x": torch.randn(SAMPLES, 6), "labels": torch.randint(3, (SAMPLES,)), "text": text(), "other": text()}
    return {name: data[name] for name in names}


def train(model: nn.Module, data: dict[str, Tensor]) -> tuple[list[float], float]:
    """Return each step's loss and norm in turn, and then the loss of an evaluation."""
    batches = [dict(zip(data, parts, strict=True)) for parts in zip(*(x.split(BATCH) for x in data.values()), strict=True)]
    optimizer, figures = torch.optim.SGD(model.parameters(), RATE), []
    for batch in batches:
        optimizer.zero_grad()
        (loss := model(**batch)).backward()
        figures += [loss.item(), nn.utils.clip_grad_norm_(model.parameters(), math.inf).item()]
        optimizer.step()
    model.eval()
    return figures, sum(model(**batch).item() * len(next(iter(batch.values()))) for batch in batches) / SAMPLES


def check(dscc: str, out: Path, name: str) -> bool:
    build, inputs, cuts = CASES[name]
    torch.manual_seed(0)
    model, data = build(), samples(inputs)
    path, data_path, log, saved = (out / f"{name}.{suffix}" for suffix in ["onnx", "safetensors", "jsonl", "trained.safetensors"])
    export(model, {key: x[:4] for key, x in data.items()}, path)
    save_file(data, data_path)
    figures, evaluated = train(model, data)
    agrees = True
    for ranks, passes in cuts:
        keys = ["dscc.global_loss=true", "optimizer.type=SGD", f"gradient_accumulation_steps={passes}", f"train_batch_size={BATCH}"]
        job = [str(path), "--data", str(data_path), "--ranks", str(ranks), "--lr", str(RATE), *(word for key in keys for word in ("--set", key))]
        log.unlink(missing_ok=True)
        subprocess.run([dscc, "train", *job, "--no-shuffle", "--log", log, "--save", saved], check=True, stdout=subprocess.DEVNULL)
        evaluation = subprocess.run([dscc, "eval", *job, "--weights", saved, "--json"], check=True, stdout=subprocess.PIPE)
        got = [step[key] for step in map(json.loads, log.read_text().splitlines()) for key in ("loss", "grad_norm")]
        errors = [abs(x / y - 1) for x, y in zip([*got, json.loads(evaluation.stdout)["loss"]], [*figures, evaluated], strict=True)]
        errors += [(weight - model.state_dict()[key]).abs().max().item() for key, weight in load_file(saved).items()]
        close = all(error < TOLERANCE for error in errors)
        print(f"{'ok  ' if close else 'FAIL'} {name}, {ranks} ranks of {passes} micro-batches: off by {max(errors):.1e}", flush=True)
        agrees &= close
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dscc")
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", help=f"some of: {' '.join(CASES)}")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    args.out.mkdir(parents=True, exist_ok=True)
    failed = [name for name in args.names or CASES if not check(args.dscc, args.out, name)]
    sys.exit(f"failed: {' '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
