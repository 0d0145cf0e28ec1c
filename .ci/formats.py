"""Checks dscc's data readers against other programs' writers, and its event files against TensorBoard's reader."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

TESTDATA = Path("testdata").resolve()
SCRATCH = Path(sys.argv[1])
MLP = [str(TESTDATA / "models/mlp.onnx"), "--loss", "cross_entropy"]
GPT2 = [str(TESTDATA / "models/gpt2.onnx"), "--loss", "causal_lm"]


def dscc(*args: str) -> str:
    result = subprocess.run([SCRATCH / "dscc", *args], cwd=SCRATCH, capture_output=True, text=True, check=False)
    assert result.returncode == 0, f"dscc {args}: {result.stderr}"
    return result.stdout


def same_loss(model: list[str], *files: str) -> None:
    want = dscc("eval", *model, "--json", "--data", files[0])
    for file in files[1:]:
        got = dscc("eval", *model, "--json", "--data", *file.split())
        assert got == want, f"{file} gives {got}, and {files[0]} gives {want}"
    print(f"{len(files)} files give {want}", end="")


def check_digits() -> None:
    digits = load_file(TESTDATA / "data/digits.safetensors")
    x, labels = digits["x"][:203], digits["labels"][:203]
    save_file({"x": x, "labels": labels}, SCRATCH / "digits.safetensors")
    np.savez(SCRATCH / "plain.npz", x=x, labels=labels, names=np.array(["a", "b"]))
    np.savez_compressed(SCRATCH / "packed.npz", np.asfortranarray(x, ">f8"), labels.astype(np.uint8))
    (SCRATCH / "folder").mkdir()
    np.save(SCRATCH / "folder/x.npy", x.astype(np.float16))
    np.save(SCRATCH / "folder/labels.npy", labels.astype(np.float64)[:, None])
    frame = pd.DataFrame(x).assign(label=labels)
    frame.to_csv(SCRATCH / "pandas.csv")
    frame.add_prefix("p").to_csv(SCRATCH / "german.csv", sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n", index=False)
    frame.to_csv(SCRATCH / "unicode.tsv", sep="\t", encoding="utf-16", index=False)
    frame.sample(frac=1, axis=1, random_state=0).to_csv(SCRATCH / "reordered.csv")
    frame.set_axis(frame.index[::-1]).to_csv(SCRATCH / "reindexed.csv")
    np.savetxt(SCRATCH / "savetxt.csv", np.column_stack([labels, x]))
    same_loss(
        MLP, "digits.safetensors", "plain.npz", "packed.npz --input x=arr_0 --label arr_1", "folder",
        "pandas.csv", "german.csv --label plabel", "unicode.tsv", "savetxt.csv --label first",
        "reordered.csv", "reindexed.csv --ignore-column first",
    )

    np.save(SCRATCH / "x.npy", x)
    dscc("predict", MLP[0], "--data", "x.npy", "--ranks", "3", "-o", "out.safetensors")
    (logits,) = load_file(SCRATCH / "out.safetensors").values()
    loss = np.mean(np.log(np.exp(logits.astype(np.float64)).sum(1)) - logits[np.arange(len(x)), labels])
    assert abs(loss - json.loads(dscc("eval", *MLP, "--json", "--data", "plain.npz"))["loss"]) < 1e-6


def check_tokens() -> None:
    samples = load_file(TESTDATA / "data/opticks.safetensors")["input_ids"][:20]
    tokens = samples.ravel()
    save_file({"input_ids": samples}, SCRATCH / "tokens.safetensors")
    for name, dtype in [("text.txt", "u1"), ("16.bin", "u2"), ("32.bin", "u4"), ("64.bin", "i8")]:
        tokens.astype(dtype).tofile(SCRATCH / name)
    np.save(SCRATCH / "stream.npy", tokens.astype(np.uint16))
    for i, shard in enumerate(np.split(tokens, [100, 555])):
        header = np.zeros(256, np.int32)
        header[:3] = 20240520, 1, len(shard)
        (SCRATCH / f"shard_{i}.bin").write_bytes(header.tobytes() + shard.astype(np.uint16).tobytes())
    same_loss(GPT2, "tokens.safetensors", "text.txt", "16.bin", "32.bin", "64.bin", "stream.npy", "shard_*.bin")

    mask = np.arange(samples.shape[1]) < 10 + np.arange(len(samples))[:, None]
    save_file({"input_ids": samples, "labels": np.where(mask, samples, -100)}, SCRATCH / "collated.safetensors")
    np.savez_compressed(SCRATCH / "masked.npz", input_ids=samples, attention_mask=np.asfortranarray(mask, np.int8))
    same_loss(GPT2, "collated.safetensors", "masked.npz")


def check_tensorboard() -> None:
    config = {"train_batch_size": 16, "optimizer": {"type": "AdamW"}, "tensorboard": {"enabled": True, "output_path": "runs", "job_name": "a"}}
    (SCRATCH / "ds.json").write_text(json.dumps(config))
    train = ["train", *MLP, "--config", "ds.json", "--ranks", "2", "--data", "plain.npz", "--log", "log"]
    train += ["--eval-data", "folder", "--eval-every", "2"]
    dscc(*train, "--steps", "4", "--checkpoint-dir", "saved")
    dscc(*train, "--steps", "6", "--no-save")  # it sets the first run's curves aside
    dscc(*train, "--steps", "8", "--checkpoint-dir", "saved", "--resume")  # and this replaces its steps 5 and 6
    log = [json.loads(line) for line in (SCRATCH / "log").read_text().splitlines()]
    assert [line["step"] for line in log] == list(range(1, 9))
    events = EventAccumulator(str(SCRATCH / "runs/a")).Reload()
    same = ["lr", "loss_scale", "grad_norm", "eval_loss", "eval_accuracy"]
    for tag, key in ({"train_loss": "loss", "train_accuracy": "accuracy"} | {key: key for key in same}).items():
        got = [(event.step, event.value) for event in events.Scalars(f"Train/Samples/{tag}")]
        want = [(16 * line["step"], float(np.float32(line[key]))) for line in log if key in line]
        assert got == want and want, f"TensorBoard has {tag} as {got}, and the log has {want}"
    earlier = EventAccumulator(str(SCRATCH / "runs/a/earlier-1")).Reload().Scalars("Train/Samples/train_loss")
    assert [event.step for event in earlier] == [16, 32, 48, 64], f"the first run's curve is now {earlier}"
    print("TensorBoard reads the log's numbers, across a restart and a resume")


check_digits()
check_tokens()
check_tensorboard()
