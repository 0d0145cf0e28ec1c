"""Small models, written as people write them, for exports.py. Each says what must become of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

BATCH, LENGTH, VOCAB = 4, 6, 20


@dataclass
class Case:
    model: nn.Module
    batch: dict[str, Any]
    loss: Any = None
    refusal: str = ""  # a pattern for the helper's message; without one, the model must pass dscc verify
    plain: str = ""  # if given, a pattern for what dscc verify says of a plain export
    options: dict[str, Any] = field(default_factory=dict)
    evaluated: str = ""  # if given, a pattern for what dscc eval says of the batch, in a micro-batch of twice its size


CASES: dict[str, Callable[[], Case]] = {}


def case(build: Callable[[], Case]) -> Callable[[], Case]:
    CASES[build.__name__] = build
    return build


def mlp(*sizes: int) -> nn.Sequential:
    layers = [layer for a, b in zip(sizes, sizes[1:], strict=False) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def vectors(size: int = 8) -> Tensor:
    return torch.randn(BATCH, size)


def classes(count: int = 3) -> Tensor:
    return torch.randint(count, (BATCH,))


def tokens() -> Tensor:
    return torch.randint(3, VOCAB, (BATCH, LENGTH))


def padded(left: bool = False) -> dict[str, Tensor]:
    mask = (torch.arange(LENGTH) < torch.tensor([[6], [4], [5], [3]])).long()
    mask = mask.flip(1) if left else mask
    return {"input_ids": tokens() * mask, "attention_mask": mask}


def around(layer: nn.Module, refusal: str = "", plain: str = "", **options: Any) -> Case:
    """A classifier whose module "1" is the layer."""
    model = nn.Sequential(nn.Linear(8, 8), layer, nn.Linear(8, 3))
    return Case(model, {"x": vectors(), "labels": classes()}, "cross_entropy", refusal, plain, options)


class Apply(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class Distiller(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.big = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 3)).eval()
        self.small = mlp(8, 6, 3)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        with torch.no_grad():
            soft = F.softmax(self.big(x) / 2, -1)
        logits = self.small(x)
        return 4 * F.kl_div(F.log_softmax(logits / 2, -1), soft, reduction="batchmean") + F.cross_entropy(logits, labels, label_smoothing=0.1)


@case
def distillation() -> Case:
    return Case(Distiller(), {"x": vectors(), "labels": classes()}, plain=r'PyTorch gives no gradient to "big\.')


class FeatureDistiller(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.teacher, self.student, self.features = mlp(8, 6, 3), mlp(8, 6, 3), dict[str, Tensor]()
        self.teacher[0].register_forward_hook(lambda _m, _x, y: self.features.update(teacher=y))
        self.student[0].register_forward_hook(lambda _m, _x, y: self.features.update(student=y))

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        with torch.inference_mode():
            self.teacher(x)
        return F.cross_entropy(self.student(x), labels) + F.smooth_l1_loss(self.features["student"], self.features["teacher"].clone())


@case
def distillation_by_hooks() -> Case:
    return Case(FeatureDistiller(), {"x": vectors(), "labels": classes()})


class GAN(nn.Module):
    def __init__(self, summed: bool) -> None:
        super().__init__()
        self.generator, self.critic, self.summed = mlp(4, 8, 8), mlp(8, 8, 1), summed

    def forward(self, real: Tensor) -> Any:
        fake = self.generator(torch.randn(real.shape[0], 4))
        critic_loss = F.softplus(-self.critic(real)).mean() + F.softplus(self.critic(fake.detach())).mean()
        fixed = {name: p.detach() for name, p in self.critic.named_parameters()}
        score = torch.func.functional_call(self.critic, fixed, fake)
        generator_loss = F.binary_cross_entropy_with_logits(score, torch.ones_like(score))
        return (critic_loss + generator_loss, critic_loss, generator_loss) if self.summed else (critic_loss, generator_loss)


@case
def gan() -> Case:
    return Case(GAN(summed=True), {"real": vectors()})


@case
def gan_with_two_losses() -> Case:
    return Case(GAN(summed=False), {"real": vectors()}, refusal="top module returns several losses")


class CLIP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image, self.text = mlp(8, 8, 6), nn.EmbeddingBag(VOCAB, 6, padding_idx=0)
        self.scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def forward(self, image: Tensor, text: Tensor) -> dict[str, Tensor]:
        logits = self.scale.exp() * F.normalize(self.image(image)) @ F.normalize(self.text(text)).T
        pairs = torch.arange(image.shape[0])
        return {"logits": logits, "loss": (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2}


@case
def contrastive() -> Case:
    return Case(CLIP(), {"image": vectors(), "text": padded()["input_ids"]})


class Seq2Seq(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 8, padding_idx=0)
        self.encoder = nn.LSTM(8, 4, num_layers=2, dropout=0.3, bidirectional=True, batch_first=True)
        self.decoder, self.head = nn.GRU(8, 8, batch_first=True), nn.Linear(16, VOCAB)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        memory, (h, _) = self.encoder(self.embed(source))
        states, _ = self.decoder(self.embed(target[:, :-1]), torch.cat([h[-2], h[-1]], -1)[None])
        weights = (states @ memory.transpose(1, 2)).masked_fill((source == 0)[:, None], -math.inf).softmax(-1)
        logits = self.head(torch.cat([states, weights @ memory], -1))
        return F.cross_entropy(logits.flatten(0, 1), target[:, 1:].flatten(), ignore_index=0)


@case
def seq2seq_lstm_gru() -> Case:
    return Case(Seq2Seq(), {"source": padded()["input_ids"], "target": padded()["input_ids"]})


class Translator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, 8), nn.Linear(8, VOCAB)
        self.core = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
        self.head.weight = self.embed.weight
        self.positions = nn.Buffer(torch.randn(LENGTH, 8))

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        future, padding = nn.Transformer.generate_square_subsequent_mask(LENGTH), source == 0
        source, target = self.embed(source) + self.positions, self.embed(target) + self.positions
        hidden = self.core(source, target, tgt_mask=future, tgt_is_causal=True, src_key_padding_mask=padding, memory_key_padding_mask=padding)
        return self.head(hidden)


@case
def seq2seq_transformer() -> Case:
    return Case(Translator(), {"source": padded()["input_ids"], "target": tokens(), "labels": tokens()}, "cross_entropy")


class Diffusion(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.signal = nn.Buffer(torch.cumprod(1 - torch.linspace(1e-4, 0.02, 100), 0))
        self.time, self.label = nn.Linear(8, 8), nn.Embedding(4, 8)
        self.down = nn.Conv2d(1, 8, 3, 2, 1)
        self.up = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Dropout2d(0.2), nn.Upsample(scale_factor=2), nn.Conv2d(8, 1, 3, padding=1))

    def forward(self, image: Tensor, label: Tensor) -> Tensor:
        t, noise = torch.randint(0, 100, (image.shape[0],)), torch.randn_like(image)
        signal, angles = self.signal[t].view(-1, 1, 1, 1), t[:, None] * torch.exp(-torch.arange(4.0))
        label = torch.where(torch.rand(label.shape[0]) < 0.3, 3, label)
        condition = self.time(torch.cat([angles.sin(), angles.cos()], -1)) + self.label(label)
        return F.mse_loss(self.up(self.down(signal.sqrt() * image + (1 - signal).sqrt() * noise) + condition[..., None, None]), noise)


@case
def diffusion() -> Case:
    return Case(Diffusion(), {"image": torch.randn(BATCH, 1, 8, 8), "label": classes()})


class VAE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = mlp(8, 8, 6), mlp(3, 8, 8)

    def forward(self, x: Tensor, beta: float) -> tuple[Tensor, Tensor]:
        mean, log_variance = self.encoder(x).chunk(2, -1)
        y = self.decoder(torch.distributions.Normal(mean, (log_variance / 2).exp()).rsample()).sigmoid()
        divergence = -0.5 * (1 + log_variance - mean**2 - log_variance.exp()).sum(-1).mean()
        return y, F.binary_cross_entropy(y, x) + beta * divergence


@case
def vae() -> Case:
    return Case(VAE(), {"x": vectors().sigmoid(), "beta": 0.5})


class Quantiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.codes, self.counts = nn.Buffer(torch.randn(5, 4) / 3), nn.Buffer(torch.ones(5))
        self.sums = nn.Buffer(self.codes.clone())

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        chosen = F.one_hot((z[:, None] - self.codes).square().sum(-1).argmin(-1), 5).float()
        nearest = chosen @ self.codes
        if self.training:
            self.counts.data.mul_(0.9).add_(chosen.sum(0), alpha=0.1)
            with torch.no_grad():
                self.sums.lerp_(chosen.T @ z, 0.1)
                self.codes.copy_(self.sums / self.counts[:, None])
        return z + (nearest - z).detach(), F.mse_loss(z, nearest.detach())


class VQVAE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.quantiser, self.decoder = mlp(8, 8, 4), Quantiser(), mlp(4, 8, 8)

    def forward(self, x: Tensor) -> Tensor:
        z, commitment = self.quantiser(self.encoder(x))
        return F.mse_loss(self.decoder(z), x) + 0.25 * commitment


@case
def vq_vae_with_ema() -> Case:
    return Case(VQVAE(), {"x": vectors()})


class Centre(nn.Module):
    centre: Tensor
    calls: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.centre, self.calls = nn.Buffer(torch.zeros(8)), nn.Buffer(torch.tensor(0))

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        with torch.no_grad():
            self.centre = 0.9 * self.centre + 0.1 * x.mean(0)
        return x - self.centre


@case
def assigned_buffer() -> Case:
    return around(Centre())


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, strength: float) -> Tensor:
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *g: Tensor) -> Any:
        return -ctx.strength * g[0], None


@case
def gradient_reversal() -> Case:
    return around(Apply(lambda x: Reverse.apply(x, 0.3)), plain=r'first on the way back .* in module "0"')


class Binarise(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return (x > 0).float()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, *g: Tensor) -> Any:
        passed = g[0].clone()
        passed[ctx.saved_tensors[0].abs() > 0.5] = 0
        return passed


@case
def straight_through() -> Case:
    return around(Apply(Binarise.apply))


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(y := x.softmax(-1))
        return y

    @staticmethod
    def backward(ctx: Any, *g: Tensor) -> Any:
        (y,) = ctx.saved_tensors
        return y * (g[0] - (g[0] * y).sum(-1, keepdim=True))


@case
def handwritten_backward() -> Case:
    return around(Apply(Softmax.apply))


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router, self.experts = nn.Linear(8, 4, bias=False), nn.ModuleList(mlp(8, 6, 8) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cuda", enabled=False):
            weights, chosen = F.linear(x, self.router.weight).softmax(-1).topk(2)
        gates = torch.zeros(x.shape[0], 4).scatter(1, chosen, weights / weights.sum(-1, keepdim=True))
        return torch.einsum("be,ebd->bd", gates, torch.stack([expert(x) for expert in self.experts]))


@case
def mixture_of_experts() -> Case:
    return around(Experts())


@case
def gumbel_softmax() -> Case:
    return around(Apply(lambda x: F.gumbel_softmax(x, hard=True)))


@case
def numbers_without_gradient() -> Case:
    return around(Apply(lambda x: x / x.abs().max().item() + torch.normal(x, 0.1) + x.data))


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = mlp(8, 8, 3)

    def forward(self, state: Tensor, rewards: Tensor) -> Tensor:
        probabilities = self.net(state).softmax(-1)
        action = torch.multinomial(probabilities, 1)
        return -(probabilities.gather(1, action).log() * rewards.gather(1, action)).mean()


@case
def reinforce() -> Case:
    return Case(Policy(), {"state": vectors(), "rewards": vectors(3)})


class LoRA(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.base, self.down, self.up = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)
        self.unused = nn.Linear(8, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(F.dropout(x, 0.1, self.training)))


@case
def frozen_base() -> Case:
    return around(LoRA(), plain=r'PyTorch gives no gradient to "1\.base\.')


@case
def norms_with_statistics() -> Case:
    model = nn.Sequential(
        nn.Conv1d(2, 4, 3), nn.InstanceNorm1d(4, affine=True, track_running_stats=True), nn.GELU(),
        nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4, momentum=None), nn.Flatten(), nn.Linear(16, 2),
    )
    for _ in range(3):
        model(torch.randn(BATCH, 2, 8))
    return Case(model, {"x": torch.randn(BATCH, 2, 8), "labels": vectors(2)}, "mse")


@case
def spectral_norm() -> Case:
    layer: Any = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
    nn.init.normal_(layer.parametrizations.weight.original)  # so that the power iteration has somewhere to go
    return around(layer)


@case
def frozen_batch_norm() -> Case:
    return around(nn.BatchNorm1d(8).eval(), allow_eval_mode=True)


class Shared(nn.Module):
    """As in BART, the first name of the tied weight is one that the forward pass never reads."""

    def __init__(self) -> None:
        super().__init__()
        self.shared, self.embed, self.head = nn.Embedding(VOCAB, 8), nn.Embedding(VOCAB, 8), nn.Linear(8, VOCAB)
        self.embed.weight = self.head.weight = self.shared.weight

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.head(self.embed(input_ids).tanh())


@case
def tied_under_an_unused_name() -> Case:
    return Case(Shared(), {"input_ids": tokens()}, "causal_lm", plain="agrees with PyTorch")


@case
def large_vocabulary() -> Case:
    """A trained model is sure of one token, and a float32 sum loses the probabilities of all the others."""
    head = nn.Linear(8, 150_000)
    nn.init.constant_(head.bias[:1], 18)
    return Case(nn.Sequential(nn.Embedding(VOCAB, 8), head), {"input_ids": tokens()}, "causal_lm")
