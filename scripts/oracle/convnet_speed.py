"""Time a training step of convolutional networks in dscc and in eager PyTorch, on one thread each: convnet_speed.py DSCC FOLDER [NAME...]"""

import json
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file

BATCH, SIZE, STEPS = 8, 128, 6


def time_dscc(dscc: str, folder: Path, bf16: bool) -> float:
    config = {"train_batch_size": BATCH, "optimizer": {"type": "SGD", "params": {"lr": 0.01}}, "bf16": {"enabled": bf16}}
    (folder / "ds.json").write_text(json.dumps(config))
    words = f"train model.onnx --config ds.json --data data.safetensors --loss cross_entropy --threads 1 --epochs {STEPS} --log log"
    subprocess.run([dscc, *words.split()], cwd=folder, check=True, capture_output=True)
    seconds: list[float] = [json.loads(line)["seconds"] for line in (folder / "log").read_text().splitlines()]
    return statistics.median(seconds[2:])


def time_torch(model: torch.nn.Module, x: torch.Tensor, labels: torch.Tensor, bf16: bool) -> float:
    optimizer, seconds = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(STEPS):
        start = time.perf_counter()
        with torch.autocast("cpu", enabled=bf16):
            loss = torch.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[2:])


def main(dscc: str, root: str, *names: str) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for name in names or ("resnet18", "mobilenetv2_100"):
        model, folder = timm.create_model(name, num_classes=10), Path(root, name)
        x, labels = torch.randn(BATCH, 3, SIZE, SIZE), torch.randint(10, (BATCH,))
        folder.mkdir(parents=True, exist_ok=True)
        save_file({"x": x, "labels": labels}, folder / "data.safetensors")
        torch.onnx.export(model, (x,), folder / "model.onnx", input_names=["x"], dynamo=False, do_constant_folding=False,
                          training=torch.onnx.TrainingMode.TRAINING)
        for bf16 in (False, True):
            ours, theirs = time_dscc(str(Path(dscc).resolve()), folder, bf16), time_torch(model, x, labels, bf16)
            print(f"{name} {'bf16' if bf16 else 'fp32'}: dscc {ours:.3f} s, PyTorch {theirs:.3f} s, dscc's speed-up {theirs / ours:.2f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
