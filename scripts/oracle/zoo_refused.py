"""Models that the helper must refuse, with the name of the module at fault."""

import copy
import random
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from zoo import BATCH, VOCAB, Apply, Case, around, case, classes, mlp, tokens, vectors


class BYOL(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.online = mlp(8, 8, 4)
        self.target = copy.deepcopy(mlp(8, 8, 4)).requires_grad_(False)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        for slow, fast in zip(self.target.parameters(), self.online.parameters(), strict=True):
            slow.data = 0.99 * slow.data + 0.01 * fast.data
        return -F.cosine_similarity(self.online(a), self.target(b)).mean()


@case
def momentum_encoder() -> Case:
    return Case(BYOL(), {"a": vectors(), "b": vectors()}, refusal="'target.0' writes to its parameter")


class Recogniser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head, self.ctc = nn.Linear(8, VOCAB), nn.CTCLoss()

    def forward(self, frames: Tensor, text: Tensor, frame_counts: Tensor, text_lengths: Tensor) -> Tensor:
        return self.ctc(self.head(frames).log_softmax(-1).transpose(0, 1), text, frame_counts, text_lengths)


@case
def ctc() -> Case:
    batch = {"frames": torch.randn(BATCH, 16, 8), "text": tokens(), "frame_counts": torch.full((BATCH,), 16), "text_lengths": classes() + 2}
    return Case(Recogniser(), batch, refusal="module 'ctc'")


class ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *g: Tensor) -> Any:
        return g[0].clamp(-100, 100)


@case
def clipping_backward() -> Case:
    return around(Apply(ClipGradient.apply), "module '1' calls ClipGradient")


@case
def max_norm() -> Case:
    model = nn.Sequential(nn.Embedding(VOCAB, VOCAB, max_norm=1))
    return Case(model, {"input_ids": tokens()}, "causal_lm", "module '0' has max_norm")


@case
def backward_hook() -> Case:
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda _m, g, _: (g[0] / 2,))
    return around(layer, "module '1' has a backward hook")


@case
def gradient_hook() -> Case:
    return around(Apply(lambda x: (x.register_hook(torch.neg), x)[1]), "module '1' puts a hook on a gradient")


@case
def numpy_mixup() -> Case:
    return around(Apply(lambda x: x.lerp(x.flip(0), numpy.random.beta(0.2, 0.2))), "module '1' draws from Python's or NumPy's")


@case
def python_layer_drop() -> Case:
    return around(Apply(lambda x: x if random.random() < 0.01 else x.tanh()), "module '1' draws from Python's or NumPy's")


@case
def own_generator() -> Case:
    generator = numpy.random.default_rng(0)
    return around(Apply(lambda x: x if generator.random() < 0.01 else x.tanh()), "module '1' draws from Python's or NumPy's")


class Annealed(nn.Module):
    steps = 0

    def forward(self, x: Tensor) -> Tensor:
        self.steps += 1
        return x if self.steps < 1000 else x.round()


@case
def python_counter() -> Case:
    return around(Annealed(), "module '1' changes its attribute 'steps'")


class Scheduled(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.schedule = SimpleNamespace(counts={"steps": 0})

    def forward(self, x: Tensor) -> Tensor:
        self.schedule.counts["steps"] += 1
        return x if self.schedule.counts["steps"] < 1000 else x.round()


@case
def nested_counter() -> Case:
    return around(Scheduled(), "module '1' changes its attribute 'schedule'")


class Remembering(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        y = x + getattr(self, "last", x)
        self.last = x.detach()
        return y


@case
def python_state() -> Case:
    return around(Remembering(), "module '1' gives another result when it is called again")


@case
def unsupported_op() -> Case:
    return around(Apply(lambda x: x * torch.cdist(x, x).mean()), "module '1' calls aten._cdist")


@case
def branch_on_data() -> Case:
    return around(Apply(lambda x: x if x.sum() > 0 else -x), "module '1' cannot be traced")


@case
def half_precision() -> Case:
    return around(nn.LayerNorm(8).bfloat16(), "module '1' has 'weight' in torch.bfloat16")


@case
def evaluation_mode() -> Case:
    own = around(nn.Dropout(0.1), "module '1' is in evaluation mode")
    own.model.eval()
    return own


class Scaled(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        self.scale.data = self.scale.data.clamp(0, 100)
        return x * self.scale


@case
def clamped_parameter() -> Case:
    return around(Scaled(), "module '1' writes to its parameter")


@case
def branch_on_short_batch() -> Case:
    return around(Apply(lambda x: x.tanh() if len(x) > 2 else x), "does something else for fewer than 3 samples")


@case
def rnn_with_dropout() -> Case:
    return around(nn.RNN(8, 8, num_layers=2, dropout=0.5), "module '1' has a proj_size, or is an RNN with dropout")


@case
def packed_sequence() -> Case:
    return around(Apply(lambda x: nn.utils.rnn.pack_padded_sequence(x[None], [1] * BATCH).data), "module '1' packs sequences")
