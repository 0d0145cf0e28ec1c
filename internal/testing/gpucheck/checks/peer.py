"""Times gpu-check's benchmarks under torch.compile, as one of its checks: it says on descriptor 3 what it needs, and finds.

    peer.py matmul SIZE PRODUCTS
    peer.py gpt BATCH CONTEXT VOCAB WIDTH HEADS LAYERS
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

WARM_UP, RUNS = 10, 30
MESSAGES = 3


def send(verb: str, text: object = "") -> None:
    os.write(MESSAGES, f"{verb} {text}\n".encode())


def matmul(device: str, size: int, products: int) -> Callable[[], Tensor]:
    first = torch.randn(size, size, device=device).bfloat16()
    weight = (torch.randn(size, size, device=device) / size**0.5).bfloat16()

    @torch.compile
    def chain(x: Tensor, w: Tensor) -> Tensor:
        for _ in range(products):
            x = x @ w.T
        return x.float().sum()

    return lambda: chain(first, weight)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


class GPT(nn.Module):
    def __init__(self, context: int, vocab: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocab, width))
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)), nn.LayerNorm(width))

    def forward(self, ids: Tensor) -> Tensor:
        logits = functional.linear(self.blocks(functional.embedding(ids, self.tokens) + self.positions), self.tokens)
        labels = functional.pad(ids[:, 1:], (0, 1), value=-100)
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def gpt(device: str, batch: int, context: int, vocab: int, width: int, heads: int, layers: int) -> Callable[[], Tensor]:
    """The step is as nanoGPT tunes it: a vocabulary padded to whole tiles, the loss inside the compiled graph, and a fused optimizer."""
    model = GPT(context, -(-vocab // 64) * 64, width, heads, layers).to(device)
    compiled = torch.compile(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    ids = torch.randint(vocab, (batch, context), pin_memory=device == "cuda")

    def step() -> Tensor:
        with torch.autocast(device, torch.bfloat16):
            loss: Tensor = compiled(ids.to(device, non_blocking=True))
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def main() -> None:
    benchmarks: dict[str, Callable[..., Callable[[], Tensor]]] = {"matmul": matmul, "gpt": gpt}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("sizes", type=int, nargs="+")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()

    torch.manual_seed(1)
    torch.set_float32_matmul_precision("high")
    send("figures", f"PyTorch {torch.__version__}")
    send("doing", "compiling")
    run = benchmarks[arguments.benchmark](arguments.device, *arguments.sizes)
    for _ in range(2):  # the second run may compile again, for the state that the first leaves
        run().item()
    if arguments.device == "cuda":
        torch.cuda.empty_cache()  # for the checks whose turn comes first

    send("reserve")
    if not sys.stdin.readline():
        return
    seconds = []
    for i in range(WARM_UP + RUNS):
        send("doing", f"run {i + 1}")
        start = time.perf_counter()
        run().item()  # which waits for the GPU
        seconds.append(time.perf_counter() - start)
    seconds = seconds[WARM_UP:]
    send("figures", f"runs took from {1000 * min(seconds):.2f} to {1000 * max(seconds):.2f} ms")
    send("seconds", statistics.median(seconds))


if __name__ == "__main__":
    main()
