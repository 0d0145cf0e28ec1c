"""Times a training step in dscc and in PyTorch, on the same model, data and cores, and prints a table."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from workloads import CLIP, LEARNING_RATE, RANKS, UNTIMED_STEPS, WEIGHT_DECAY, WORKLOADS

# One thread a rank, on loopback, with an allocator that keeps its pages: PyTorch is much slower without that.
PEER_SETTINGS = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}


@dataclass
class Run:
    seconds: float  # the median step
    first_loss: float
    last_loss: float


def measure(command: list[str], settings: dict[str, str]) -> Run:
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    log = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    return Run(statistics.median(step["seconds"] for step in log[UNTIMED_STEPS:]), log[0]["loss"], log[-1]["loss"])


def in_pytorch(name: str, precision: str, mode: str) -> Run:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(RANKS), "--master-addr", "127.0.0.1"]
    return measure([*torchrun, str(Path(__file__).with_name("peer.py")), name, precision, mode], PEER_SETTINGS)


def in_dscc(dscc: str, folder: Path, name: str, precision: str) -> Run:
    workload = WORKLOADS[name]
    config = {
        "train_micro_batch_size_per_gpu": workload.micro_batch,
        "gradient_accumulation_steps": workload.accumulation,
        "gradient_clipping": CLIP,
        "optimizer.type": "AdamW",
        "optimizer.params.lr": LEARNING_RATE,
        "optimizer.params.weight_decay": WEIGHT_DECAY,
        "zero_optimization.stage": workload.zero_stage,
        "bf16.enabled": json.dumps(precision == "bf16"),
    }
    flags = {"data": folder / "data.safetensors", "loss": "causal_lm" if workload.tokens else "cross_entropy", "ranks": RANKS, "threads": 1}
    command = [dscc, "train", str(folder / "model.onnx"), "--no-shuffle", "--no-save", "--log=/dev/stdout", f"--steps={workload.steps}"]
    return measure(command + [f"--{flag}={value}" for flag, value in flags.items()] + [f"--set={key}={value}" for key, value in config.items()], {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dscc", help="the binary")
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"any of {', '.join(WORKLOADS)}")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {min(unknown)}; choose from {', '.join(WORKLOADS)}")
    print(f"{'workload':12} {'precision':9} {'eager':>10} {'compiled':>10} {'dscc':>10}  ratio", flush=True)
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            WORKLOADS[name].export(Path(folder))
            for precision in ("float32", "bf16"):
                eager, compiled = (in_pytorch(name, precision, mode) for mode in ("eager", "compiled"))
                ours = in_dscc(options.dscc, Path(folder), name, precision)
                if not abs(ours.last_loss - eager.last_loss) < (eager.first_loss - eager.last_loss) / 10:
                    sys.exit(f"{name} in {precision} trained differently: {ours}, and in PyTorch {eager}")
                times = " ".join(f"{1000 * run.seconds:7.1f} ms" for run in (eager, compiled, ours))
                print(f"{name:12} {precision:9} {times}  {min(eager.seconds, compiled.seconds) / ours.seconds:5.2f}", flush=True)


if __name__ == "__main__":
    main()
