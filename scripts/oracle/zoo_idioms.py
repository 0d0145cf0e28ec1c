"""Idioms of Python code that a trace would lose, and that the helper must carry."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from zoo import VOCAB, Apply, Case, around, case, classes, mlp, tokens, vectors


class OwnLoss(nn.Module):
    def __init__(self, loss: Callable[[nn.Module, Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.body, self.loss = mlp(8, 8, 8), loss

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self.loss(self.body, x, y)


def own_loss(loss: Callable[[nn.Module, Tensor, Tensor], Tensor], evaluated: str = "") -> Case:
    return Case(OwnLoss(loss), {"x": vectors(), "y": classes()}, evaluated=evaluated)


@case
def mean_by_len() -> Case:
    own = own_loss(lambda body, x, y: F.cross_entropy(body(x), y, reduction="sum") / len(x))
    own.evaluated = rf"loss {own.model(**own.batch):.4f} \(accuracy [\d.]+%\) on 4 samples"
    return own


@case
def branch_on_size() -> Case:
    return own_loss(lambda body, x, y: F.cross_entropy(body(x), y) * (2 if len(x) > 5 else 1), "is 8, .* holds from 1 to 5")


@case
def branch_on_training() -> Case:
    return own_loss(lambda body, x, y: F.cross_entropy(body(x * 3 if body.training else x), y), "does not evaluate as it does in PyTorch")


@case
def masked_autoencoder() -> Case:
    def loss(body: nn.Module, x: Tensor, _: Tensor) -> Tensor:
        hidden = (torch.rand_like(x) < 0.5).float()
        return ((body(x * (1 - hidden)) - x).square() * hidden).sum() / hidden.sum()

    return own_loss(loss, r"loss \d")


@case
def paused_parameters() -> Case:
    def loss(body: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        h = body(x)
        body.requires_grad_(False)
        again = body(h)
        for p in body.parameters():
            p.requires_grad = True
        return F.cross_entropy(again, y)

    return own_loss(loss)


@case
def write_without_gradient() -> Case:
    def clip(x: Tensor) -> Tensor:
        with torch.no_grad():
            x.clamp_(-0.3, 0.3)
            x[:, 0] = 0
        return x

    return around(Apply(clip))


@case
def detach_in_place() -> Case:
    return around(Apply(lambda x: x + (3 * x).detach_()))


@case
def sparse_embedding() -> Case:
    return Case(nn.Sequential(nn.Embedding(VOCAB, VOCAB, sparse=True)), {"input_ids": tokens()}, "causal_lm")
