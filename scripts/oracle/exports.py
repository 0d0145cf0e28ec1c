"""Export each model of zoo*.py with the helper. It must pass dscc verify, or be refused as its case says.

    PYTHONPATH=python python scripts/oracle/exports.py ./dscc out/exports [NAME...]
"""

import argparse
import logging
import re
import subprocess
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import zoo_idioms  # noqa: F401 (it adds cases)
import zoo_libraries  # noqa: F401
import zoo_refused  # noqa: F401
from dscc_export import Refused, export
from safetensors.torch import save_file
from zoo import BATCH, CASES, Case


def fingerprint(model: torch.nn.Module) -> Any:
    """All that the helper might leave changed."""
    tensors = {name: (id(t), t.data_ptr(), t.tolist(), t.requires_grad, t.grad) for name, t in model.state_dict(keep_vars=True).items()}
    attributes = [{key: len(x) if isinstance(x, dict) else id(x) for key, x in vars(m).items()} for m in model.modules()]
    return tensors, attributes, torch.get_rng_state().tolist()


def verify(dscc: str, model: Path, record: Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run([dscc, "verify", model, "--against", record], capture_output=True, text=True)


def check(dscc: str, case: Case, path: Path) -> str:
    """Return what became of a case, or raise AssertionError."""
    before, record = fingerprint(case.model), Path(f"{path}.record")
    try:
        export(case.model, case.batch, path, case.loss, **case.options)
    except Refused as refusal:
        assert case.refusal and re.search(case.refusal, str(refusal)), f"refused: {refusal}"
        return f"refused: {refusal}"
    finally:
        assert fingerprint(case.model) == before, "the helper changed the model"
    assert not case.refusal, "it was not refused"
    run = verify(dscc, path, record)
    assert run.returncode == 0, run.stderr
    outcome = run.stdout.strip().removeprefix(f"{path} ")
    if case.evaluated:
        save_file(case.batch, data := path.with_suffix(".safetensors"))
        job = ["--data", str(data), "--set", f"train_batch_size={2 * BATCH}", *(["--loss", case.loss] if case.loss else [])]
        evaluation = subprocess.run([dscc, "eval", str(path), *job], capture_output=True, text=True)
        assert re.search(case.evaluated, evaluation.stdout + evaluation.stderr), f"dscc eval: {evaluation.stdout}{evaluation.stderr}"
    assert "does not evaluate" in case.evaluated or "does not evaluate" not in run.stderr, run.stderr
    if case.plain:
        inputs = {name: x for name, x in case.batch.items() if name != "labels" or not case.loss}
        plain = path.with_suffix(".plain.onnx")
        torch.onnx.export(case.model, tuple(inputs.values()), plain, input_names=list(inputs), optimize=False, verbose=False)
        other = verify(dscc, plain, record)
        status, said = (0, other.stdout) if case.plain == "agrees with PyTorch" else (1, other.stderr)
        assert other.returncode == status and re.search(case.plain, said), f"the plain export: {other.stdout}{other.stderr}"
        outcome += "; its plain export " + ("is caught" if other.returncode else "agrees")
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dscc")
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", help=f"some of: {' '.join(CASES)}")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    failed = []
    for name in args.names or CASES:
        torch.manual_seed(0)
        start = time.monotonic()
        try:
            print(f"ok   {name}: {check(args.dscc, CASES[name](), args.out / f'{name}.onnx')} ({time.monotonic() - start:.1f} s)", flush=True)
        except AssertionError as error:
            print(f"FAIL {name}: {error}", flush=True)
            failed.append(name)
    sys.exit(f"failed: {' '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
