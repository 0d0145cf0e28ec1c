"""The models that steps are timed on, with their batch sizes and data."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import nn

RANKS = 2
UNTIMED_STEPS = 3
LEARNING_RATE, WEIGHT_DECAY, CLIP = 3e-4, 0.1, 1.0


@dataclass(frozen=True)
class Workload:
    define: Callable[[], nn.Module]
    micro_batch: int
    timed_steps: int
    classes: int
    tokens: int = 0  # in a sample; 0 for a classifier of 1000 features
    accumulation: int = 1
    zero_stage: int = 0

    @property
    def steps(self) -> int:
        return UNTIMED_STEPS + self.timed_steps

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.define()

    def data(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Inputs and labels. Low classes are commoner, so there is something to learn."""
        samples = self.steps * RANKS * self.accumulation * self.micro_batch
        draws = torch.Generator().manual_seed(1)
        odds = 1 / torch.arange(1, self.classes + 1)
        labels = torch.multinomial(odds, samples * max(self.tokens, 1), replacement=True, generator=draws)
        if self.tokens:
            return labels.view(samples, -1), labels.view(samples, -1)
        return torch.rand(samples, 1000, generator=draws), labels

    def export(self, folder: Path) -> None:
        inputs, labels = self.data()
        torch.onnx.export(self.model(), (inputs[: self.micro_batch],), folder / "model.onnx", input_names=["x"], optimize=False, verbose=False)
        save_file({"x": inputs, "labels": labels.clone()}, folder / "data.safetensors")


def perceptron() -> nn.Module:
    hidden = [layer for _ in range(2) for layer in (nn.Linear(1000, 1000), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(1000, 10))


def gpt2(**sizes: int) -> Callable[[], nn.Module]:
    config = transformers.GPT2Config(use_cache=False, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, bos_token_id=0, eos_token_id=0, **sizes)
    return lambda: transformers.GPT2LMHeadModel(config)


def llama(vocabulary: int) -> Callable[[], nn.Module]:
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(use_cache=False, vocab_size=vocabulary, max_position_embeddings=4096, **sizes)
    return lambda: transformers.LlamaForCausalLM(config)


WORKLOADS = {
    "mlp": Workload(perceptron, micro_batch=100, timed_steps=60, classes=10),
    "gpt-small": Workload(
        gpt2(n_layer=4, n_embd=256, n_head=4, n_positions=128, vocab_size=256), micro_batch=8, timed_steps=10, classes=256, tokens=128, accumulation=2
    ),
    "llama-zero3": Workload(llama(4096), micro_batch=2, timed_steps=8, classes=4096, tokens=256, accumulation=2, zero_stage=3),
    "gpt2-124m": Workload(gpt2(), micro_batch=2, timed_steps=3, classes=50257, tokens=256),
    "llama-4k": Workload(llama(32000), micro_batch=1, timed_steps=3, classes=32000, tokens=4096),
}
