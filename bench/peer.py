"""One rank of a workload in PyTorch, for torchrun. Rank 0 prints a line for each step, as dscc's log has them.

peer.py WORKLOAD float32|bf16 eager|compiled
"""

import contextlib
import json
import sys
import time

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from workloads import CLIP, LEARNING_RATE, RANKS, WEIGHT_DECAY, WORKLOADS, Workload


def distribute(model: nn.Module, workload: Workload, compiled: bool) -> nn.Module:
    """DDP, or FSDP2 with a unit for each layer."""
    units = list(model.get_submodule("model.layers").children()) if workload.zero_stage == 3 else [model]
    for unit in units:
        if compiled:
            unit.compile()
    if workload.zero_stage == 0:
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    for unit in [*units, model]:
        fully_shard(unit)
    return model


def mean_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    if labels.dim() == 2:  # each token predicts the next; shifting the labels spares a copy of the logits
        logits, labels = logits.flatten(0, 1), nn.functional.pad(labels, (-1, 1), value=-100).flatten()
    return nn.functional.cross_entropy(logits.float(), labels)


def train(workload: Workload, bf16: bool, compiled: bool) -> None:
    rank = distributed.get_rank()
    model = distribute(workload.model(), workload, compiled)
    loss_of = torch.compile(mean_loss) if compiled else mean_loss
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    inputs, labels = (t.unflatten(0, (workload.steps, RANKS, workload.accumulation, -1))[:, rank] for t in workload.data())
    for step in range(workload.steps):
        began, loss = time.perf_counter(), torch.zeros(())
        for micro in range(workload.accumulation):
            with contextlib.ExitStack() as modes:
                if isinstance(model, nn.parallel.DistributedDataParallel) and micro + 1 < workload.accumulation:
                    modes.enter_context(model.no_sync())
                with torch.autocast("cpu", enabled=bf16):
                    output = model(inputs[step, micro])
                share = loss_of(getattr(output, "logits", output), labels[step, micro]) / workload.accumulation
                share.backward()
            loss += share.detach()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        seconds = time.perf_counter() - began
        distributed.all_reduce(loss)
        if rank == 0:
            print(json.dumps({"seconds": seconds, "loss": loss.item() / RANKS}), flush=True)


if __name__ == "__main__":
    name, precision, mode = sys.argv[1:]
    distributed.init_process_group("gloo")
    train(WORKLOADS[name], precision == "bf16", mode == "compiled")
    distributed.destroy_process_group()
