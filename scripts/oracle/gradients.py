"""Compare dscc with PyTorch on each architecture: gradients.py DSCC FOLDER [NAME...]

Each is exported to FOLDER, unless it is there already, and trained for one step. Then the gradients and
the buffers must be PyTorch's, and so must the predictions of dscc and, from the ONNX file that dscc writes,
of onnxruntime.
"""

import json
import logging
import subprocess
import sys
import warnings
from pathlib import Path

import onnxruntime
import torch
from architectures import ARCHITECTURES, BATCH, Architecture
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.logging import disable_progress_bar

TOLERANCE = 1e-4
RATE = 1024.0  # so large that a step of SGD shows the gradient to float32's precision
CONFIG = {"train_batch_size": BATCH, "optimizer": {"type": "SGD", "params": {"lr": RATE}}}


class Mismatch(Exception):
    pass


def predict(a: Architecture) -> Tensor:
    result = a.model(**a.inputs) if len(a.inputs) > 1 else a.model(*a.inputs.values())
    first: Tensor = result if isinstance(result, Tensor) else result[0]
    return first


def export(a: Architecture, path: Path) -> None:
    names, examples = list(a.inputs), tuple(a.inputs.values())
    if a.torchscript:
        torch.onnx.export(a.model, examples, path, input_names=names, output_names=["y"], dynamo=False, opset_version=17,
                          do_constant_folding=False, training=torch.onnx.TrainingMode.TRAINING)
    else:
        torch.onnx.export(a.model, (), path, kwargs=a.inputs, input_names=names, output_names=["y"], optimize=False, verbose=False)


def compare(what: str, got: dict[str, Tensor], want: dict[str, Tensor]) -> float:
    """Return the worst error of a tensor. One that should be nearly zero is measured against the largest."""
    floor = 1e-2 * max((float(t.norm()) for t in want.values()), default=0)
    errors = {name: float((got[name] - t).norm()) / max(float(t.norm()), floor) for name, t in want.items()}
    for name, error in errors.items():
        if not error <= TOLERANCE:
            raise Mismatch(f"{what} {name} is off by {error:.1e}")
    return max(errors.values(), default=0)


def check(dscc: str, folder: Path, name: str) -> str:
    torch.manual_seed(0)
    a = ARCHITECTURES[name]()
    parameters = dict(a.model.train().named_parameters(remove_duplicate=False))
    with torch.no_grad():
        for p in parameters.values():  # a weight of zero would hide the gradients before it
            p.add_(0.1 * torch.randn_like(p))
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "model.onnx").exists():
        export(a, folder / "model.onnx")
        torch.save(a.model.state_dict(), folder / "exported.pt")  # tracing moves the statistics of batch norms
    before = torch.load(folder / "exported.pt")
    a.model.load_state_dict(before)

    def run(*words: str) -> None:
        done = subprocess.run([dscc, *words], cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise Mismatch(f"dscc {words[0]}: {done.stderr.strip()}")

    torch.manual_seed(1)
    y = predict(a)
    labels = torch.randn(y.shape)
    torch.autograd.backward(torch.nn.functional.mse_loss(y, labels))
    save_file({**a.inputs, "labels": labels}, folder / "data.safetensors")
    (folder / "ds.json").write_text(json.dumps(CONFIG))
    job = ["model.onnx", "--config", "ds.json", "--data", "data.safetensors"]
    run("train", *job, "--loss", "mse", "--steps", "1", "--threads", "1", "--save", "model.safetensors", "--allow-divergence")
    after = load_file(folder / "model.safetensors")

    gradients = {key: p.grad for key, p in parameters.items() if p.grad is not None and key in after}
    saved = {parameters[key] for key in gradients}
    if missing := [key for key, p in parameters.items() if p.grad is not None and p not in saved]:
        raise Mismatch(f"{missing} were not saved")
    if isinstance(a.model, PreTrainedModel):
        a.model.config.save_pretrained(folder)
        loaded = type(a.model).from_pretrained(folder).state_dict()
        every_name = {key: after[name] for key in parameters for name in gradients if parameters[key] is parameters[name]}
        compare("as transformers loads it,", loaded, every_name)
    worst = compare("the gradient of", {key: (before[key] - after[key]) / RATE for key in gradients}, gradients)
    buffers = {key: t for key, t in a.model.named_buffers() if t.is_floating_point() and (key in after or "running" in key)}
    compare("the buffer", after, buffers)

    # That step ruined the parameters, so predict with milder ones, and the new buffers.
    with torch.no_grad():
        for p in a.model.parameters():
            p.mul_(0.9)
        a.model.eval()
        want = {"y": predict(a)}
    save_file({key: t.detach().clone() for key, t in (parameters | buffers).items()}, folder / "mild.safetensors")
    run("predict", *job, "--weights", "mild.safetensors", "-o", "y.safetensors")
    compare("dscc's prediction", load_file(folder / "y.safetensors"), want)
    run("export", "model.onnx", "--weights", "mild.safetensors", "-o", "trained.onnx")
    session = onnxruntime.InferenceSession(folder / "trained.onnx")
    (served,) = session.run(["y"], {key: t.numpy() for key, t in a.inputs.items()})
    compare("onnxruntime's prediction", {"y": torch.from_numpy(served)}, want)
    return f"{len(gradients)} gradients within {worst:.0e}"


def main(dscc: str, folder: str, *names: str) -> int:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(3)
    disable_progress_bar()
    torch.set_num_threads(1)
    failures = 0
    for name in names or ARCHITECTURES:
        try:
            print("ok  ", name, check(str(Path(dscc).resolve()), Path(folder, name), name), flush=True)
        except (Mismatch, torch.onnx.OnnxExporterError) as error:
            print("FAIL", name, str(error)[-1000:], flush=True)
            failures += 1
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
