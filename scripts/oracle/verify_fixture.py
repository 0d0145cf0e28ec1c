"""Write the model and the record that the Go tests of dscc verify use.

    PYTHONPATH=python python scripts/oracle/verify_fixture.py testdata/verify/student.onnx
"""

import sys
from pathlib import Path

import onnx
import torch
from dscc_export import export
from torch import Tensor, nn


class Student(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.teacher = nn.Linear(8, 3)
        self.stem = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8, momentum=0.25))
        self.wide = nn.Dropout(0.3)
        self.body = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        self.body[2].weight = self.body[0].weight
        self.head = nn.Linear(8, 3).requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            hint = self.teacher(x)
        h = self.stem(x + 0.1 * torch.randn_like(x))
        h = self.wide(h[:, None].expand(-1, 2100, -1)).mean(1)  # more elements than the pinned draws' period
        return self.head(self.body(h + h.detach())) + torch.cos(hint)


def main() -> None:
    torch.manual_seed(0)
    path = Path(sys.argv[1])
    export(Student(), {"x": torch.randn(4, 8), "labels": torch.tensor([0, 2, 1, 2])}, path, "cross_entropy")
    model = onnx.load(path)
    for node in model.graph.node:  # a stack trace has this machine's paths
        kept = [note for note in node.metadata_props if not note.key.endswith("stack_trace")]
        del node.metadata_props[:]
        node.metadata_props.extend(kept)
    onnx.save(model, path)
    Path(f"{path}.data").unlink()


if __name__ == "__main__":
    main()
