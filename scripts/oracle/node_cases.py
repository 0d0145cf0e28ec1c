"""Write ONNX's own node tests into a folder, as models that nodetest can judge.

Each model takes no input: its operands are constants. Its outputs come in pairs, what it computes
and what ONNX expects.
"""

import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

OLDEST_OPSET = 13


def constant(name: str, value: Any) -> list[onnx.NodeProto]:
    if value is None:
        return [helper.make_node("Optional", [], [name])]
    if isinstance(value, list):
        names = [f"{name}.{i}" for i in range(len(value))]
        items = [node for item in zip(names, value, strict=True) for node in constant(*item)]
        return [*items, helper.make_node("SequenceConstruct" if value else "SequenceEmpty", names, [name])]
    tensor = value if isinstance(value, onnx.TensorProto) else numpy_helper.from_array(np.asarray(value))
    return [helper.make_node("Constant", [], [name], value=tensor)]


def expect(graph: onnx.GraphProto, name: str, value: Any) -> None:
    if isinstance(value, list):
        graph.node.append(helper.make_node("SequenceLength", [name], [f"{name}.length"]))
        expect(graph, f"{name}.length", len(value))
        for i, item in enumerate(value):
            graph.node.extend(constant(f"{name}.at.{i}", i))
            graph.node.append(helper.make_node("SequenceAt", [name, f"{name}.at.{i}"], [f"{name}.item.{i}"]))
            expect(graph, f"{name}.item.{i}", item)
        return
    graph.node.extend(constant(f"{name}.expected", value))
    graph.output.extend(onnx.ValueInfoProto(name=n) for n in (name, f"{name}.expected"))


def modernise(model: onnx.ModelProto) -> None:
    """A test names the opset that last changed its op. Name a later one that has the same op."""
    for opset in model.opset_import:
        if opset.domain == "" and opset.version < OLDEST_OPSET:
            ops = [node.op_type for node in model.graph.node if node.domain == ""]
            if all(onnx.defs.get_schema(op, OLDEST_OPSET).since_version <= opset.version for op in ops):
                opset.version = OLDEST_OPSET


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    for case in collect_testcases():
        if case.name.startswith("test_bernoulli"):  # what they expect is one draw of NumPy's generator
            continue
        assert case.model is not None and case.data_sets is not None
        modernise(case.model)
        graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
        nodes = [node for info, value in zip(graph.input, inputs, strict=True) for node in constant(info.name, value)]
        nodes += graph.node
        names = [info.name for info in graph.output]
        del graph.input[:], graph.output[:], graph.node[:]
        graph.node.extend(nodes)
        for name, value in zip(names, outputs, strict=True):
            expect(graph, name, value)
        onnx.save(case.model, folder / f"{case.name}.onnx")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
