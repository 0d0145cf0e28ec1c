"""Writes torch_schedules.json: what PyTorch's schedulers do, stepped after each update as DeepSpeed steps them."""

import json
import pathlib
from typing import Any

import torch

Section = dict[str, Any]

SGD = {"type": "SGD", "params": {"lr": 0.1}}
NESTEROV = {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.5, "nesterov": True, "weight_decay": 0.1}}
ADAM = {"type": "AdamW", "params": {"lr": 0.1, "betas": [0.5, 0.9], "torch_adam": True}}
ADAGRAD = {"type": "Adagrad", "params": {}}
CYCLE = {"base_lr": 0.01, "max_lr": 0.1}
STEPS = 12

CASES: list[tuple[Section, str, Section]] = [
    (SGD, "StepLR", {"step_size": 5}),
    (SGD, "MultiStepLR", {"milestones": [7, 0, 3, 3], "gamma": 0.5}),
    (ADAGRAD, "ExponentialLR", {"gamma": 0.9}),
    (SGD, "ConstantLR", {}),
    (SGD, "LinearLR", {}),
    (SGD, "LinearLR", {"start_factor": 1.0, "end_factor": 0.25, "total_iters": 8}),
    (SGD, "PolynomialLR", {"total_iters": 9, "power": 2.0}),
    (SGD, "CosineAnnealingLR", {"T_max": 5, "eta_min": 0.01}),
    (SGD, "CosineAnnealingWarmRestarts", {"T_0": 5}),
    (SGD, "CosineAnnealingWarmRestarts", {"T_0": 2, "T_mult": 3, "eta_min": 0.01}),
    (SGD, "CyclicLR", {**CYCLE, "step_size_up": 2, "base_momentum": 0.0}),
    (ADAM, "CyclicLR", {**CYCLE, "step_size_up": 2, "step_size_down": 3, "mode": "triangular2"}),
    (SGD, "CyclicLR", {**CYCLE, "step_size_up": 4, "step_size_down": 0, "mode": "exp_range", "gamma": 0.9}),
    (NESTEROV, "OneCycleLR", {"max_lr": [0.1], "total_steps": STEPS}),
    (ADAM, "OneCycleLR", {"max_lr": 0.1, "epochs": 3, "steps_per_epoch": 4, "three_phase": True}),
    (NESTEROV, "OneCycleLR", {"max_lr": 0.1, "total_steps": STEPS, "pct_start": 0.0, "anneal_strategy": "linear",
                              "div_factor": 2.0, "final_div_factor": 5.0, "cycle_momentum": False}),
]


def record(optimizer: Section, kind: str, params: Section) -> Section:
    """Trains a weight that starts at 1, and whose gradient in update n is n."""
    weight = torch.ones((), dtype=torch.float64, requires_grad=True)
    arguments = {name: value for name, value in optimizer["params"].items() if name != "torch_adam"}
    rule = getattr(torch.optim, optimizer["type"])([weight], **arguments)
    scheduler = getattr(torch.optim.lr_scheduler, kind)(rule, **params)
    rates = []
    for n in range(1, STEPS + 1):
        rates.append(float(f"{rule.param_groups[0]['lr']:.10g}"))
        weight.grad = torch.full_like(weight, n)
        rule.step()
        scheduler.step()
    return {"optimizer": optimizer, "scheduler": {"type": kind, "params": params}, "rates": rates, "weight": weight.item()}


if __name__ == "__main__":
    lines = ",\n".join(json.dumps(record(*case)) for case in CASES)
    pathlib.Path(__file__).with_suffix(".json").write_text(f"[\n{lines}\n]\n")
