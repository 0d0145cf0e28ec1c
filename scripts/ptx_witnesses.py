"""Writes the PTX that Triton makes of some small kernels, for internal/testing/ptxsim to interpret. It needs no GPU.

ptx_witnesses.py FOLDER
"""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma


@triton.jit
def tile(matrices: tl.tensor_descriptor, item: tl.tensor, row: tl.tensor, column: tl.tensor, transposed: tl.constexpr) -> tl.tensor:
    box = matrices.load([item, column, row] if transposed else [item, row, column])
    box = box.reshape(box.shape[1], box.shape[2])
    return box.T if transposed else box


@triton.jit
def batched(a: tl.tensor_descriptor, b: tl.tensor_descriptor, c: tl.tensor_descriptor, transpose_a: tl.constexpr, transpose_b: tl.constexpr) -> None:
    rows: tl.constexpr = c.block_shape[1]
    columns: tl.constexpr = c.block_shape[2]
    depth: tl.constexpr = a.block_shape[1 if transpose_a else 2]
    down, across, block = tl.cdiv(c.shape[1], rows), tl.cdiv(c.shape[2], columns), tl.program_id(0)
    item, row, column = block // across // down, block // across % down * rows, block % across * columns
    sums = tl.zeros((rows, columns), tl.float32)
    for k in range(0, a.shape[1 if transpose_a else 2], depth):
        sums = tl.dot(tile(a, item, row, k, transpose_a), tile(b, item, k, column, transpose_b), sums)
    c.store([item, row, column], sums.to(tl.float16).reshape(1, rows, columns))


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, c: tl.tensor, k: tl.tensor, rows: tl.constexpr, columns: tl.constexpr, depth: tl.constexpr) -> None:
    i, j, sums = tl.arange(0, rows)[:, None], tl.arange(0, columns)[None, :], tl.zeros((rows, columns), tl.float32)
    for start in range(0, k, depth):
        p = start + tl.arange(0, depth)
        sums = tl.dot(tl.load(a + i * k + p[None, :]), tl.load(b + j * k + p[:, None]), sums)
    tl.store(c + i * columns + j, sums)


@gluon.jit
def produce(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    c: tma.tensor_descriptor,
    left: gl.shared_memory_descriptor,
    right: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor,
    empty: gl.shared_memory_descriptor,
) -> None:
    rows: gl.constexpr = c.block_type.shape[0]
    used = 0
    for row in range(gl.program_id(0) * rows, c.shape[0], gl.num_programs(0) * rows):
        for k in range(0, a.shape[1], a.block_type.shape[1]):
            stage, lap = used % full.shape[0], used // full.shape[0]
            mbarrier.wait(empty.index(stage), (lap + 1) % 2)
            mbarrier.expect(full.index(stage), a.block_type.nbytes + b.block_type.nbytes)
            tma.async_load(a, [row, k], full.index(stage), left.index(stage))
            tma.async_load(b, [k, 0], full.index(stage), right.index(stage))
            used += 1


@gluon.jit
def consume(
    a: tma.tensor_descriptor,
    c: tma.tensor_descriptor,
    left: gl.shared_memory_descriptor,
    right: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor,
    empty: gl.shared_memory_descriptor,
) -> None:
    rows: gl.constexpr = c.block_type.shape[0]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, c.block_type.shape[1], 16])
    staging, sums = gl.allocate_shared_memory(c.dtype, c.block_type.shape, c.layout), gl.zeros(c.block_type.shape, gl.float32, layout)
    used = 0
    for row in range(gl.program_id(0) * rows, c.shape[0], gl.num_programs(0) * rows):
        for k in range(0, a.shape[1], a.block_type.shape[1]):
            stage, lap = used % full.shape[0], used // full.shape[0]
            mbarrier.wait(full.index(stage), lap % 2)
            sums = hopper.warpgroup_mma(left.index(stage), right.index(stage), sums, use_acc=k > 0)
            mbarrier.arrive(empty.index(stage))
            used += 1
        tma.store_wait(0)
        staging.store(sums.to(c.dtype))
        hopper.fence_async_shared()
        tma.async_store(c, [row, 0], staging)
    tma.store_wait(0)


@gluon.jit
def persistent(a: tma.tensor_descriptor, b: tma.tensor_descriptor, c: tma.tensor_descriptor, stages: gl.constexpr) -> None:
    left = gl.allocate_shared_memory(a.dtype, [stages] + a.block_type.shape, a.layout)
    right = gl.allocate_shared_memory(b.dtype, [stages] + b.block_type.shape, b.layout)
    full = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(stages):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=1)
    gl.warp_specialize([(consume, (a, c, left, right, full, empty)), (produce, (a, b, c, left, right, full, empty))], [1], [40])


@triton.jit
def attend(q: tl.tensor_descriptor, k: tl.tensor_descriptor, v: tl.tensor_descriptor, out: tl.tensor_descriptor) -> None:
    queries: tl.constexpr = q.block_shape[1]
    keys: tl.constexpr = k.block_shape[1]
    width: tl.constexpr = q.block_shape[3]
    sample, head = tl.program_id(0) // q.shape[2], tl.program_id(0) % q.shape[2]
    own = q.load([sample, 0, head, 0]).reshape(queries, width)
    largest, total, sums = tl.full((queries,), -1e30, tl.float32), tl.zeros((queries,), tl.float32), tl.zeros((queries, width), tl.float32)
    for first in range(0, k.shape[1], keys):
        scores = tl.dot(own, k.load([sample, first, head, 0]).reshape(keys, width).T)
        scores = tl.where(first + tl.arange(0, keys)[None, :] < k.shape[1], scores, -1e30)
        larger = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - larger[:, None]), tl.exp2(largest - larger)
        sums = tl.dot(weights.to(tl.bfloat16), v.load([sample, first, head, 0]).reshape(keys, width), sums * decay[:, None])
        largest, total = larger, total * decay + tl.sum(weights, 1)
    out.store([sample, 0, head, 0], (sums / total[:, None]).to(tl.float16).reshape(1, queries, 1, width))


@triton.jit
def boxes(five: tl.tensor_descriptor, one: tl.tensor_descriptor, out: tl.tensor, i: tl.tensor, j: tl.tensor) -> None:
    x, y = five.load([i, j, i, j, 8 * i]).reshape(256), one.load([8 * j])
    tl.store(out + tl.arange(0, 256), tl.fma(x, y, x) * y - x)


@dataclass
class Witness:
    kernel: Any
    types: list[str]
    constants: dict[str, int]
    warps: int = 4
    capability: int = 90
    registers: int | None = None


def batched_witness(types: tuple[str, str], layout: str, rows: int, columns: int, depth: int, warps: int = 4) -> Witness:
    a, b = [rows, depth], [depth, columns]
    boxes = [a[::-1] if layout[0] == "t" else a, b[::-1] if layout[1] == "t" else b, [rows, columns]]
    maps = [f"tensordesc<{dtype}{[1, *box]}>" for dtype, box in zip([*types, "fp16"], boxes, strict=True)]
    return Witness(batched, maps, {"transpose_a": layout[0] == "t", "transpose_b": layout[1] == "t"}, warps)


def swizzled(dtype: str, rows: int, columns: int) -> str:
    return f"tensordesc<{dtype}[{rows}, {columns}],{gl.NVMMASharedLayout(128, 16)!r}>"


WITNESSES = {
    "tma_bf16_nt_sm90a": batched_witness(("bf16", "bf16"), "nt", 64, 256, 64),
    "tma_f16_nn_sm90a": batched_witness(("fp16", "fp16"), "nn", 64, 128, 64),
    "tma_bf16_tn_sm90a": batched_witness(("bf16", "bf16"), "tn", 128, 64, 64, warps=8),
    "tma_e5m2_e4m3_nt_sm90a": batched_witness(("fp8e5", "fp8e4nv"), "nt", 64, 32, 128),
    "mm_f16_nt_sm90a": Witness(matmul, ["*fp16", "*fp16", "*fp32", "i32"], {"rows": 64, "columns": 32, "depth": 64}),
    "mm_e5m2_nt_sm89": Witness(matmul, ["*fp8e5", "*fp8e5", "*fp32", "i32"], {"rows": 32, "columns": 64, "depth": 64}, capability=89),
    "persistent_sm90a": Witness(persistent, [swizzled(dtype, 64, 64) for dtype in ("bf16", "bf16", "fp16")], {"stages": 2}, registers=128),
    "attention_sm90a": Witness(
        attend, [f"tensordesc<{dtype}[1, {n}, 1, 64]>" for dtype, n in [("bf16", 64), ("bf16", 32), ("bf16", 32), ("fp16", 64)]], {}
    ),
    "boxes_sm90a": Witness(boxes, ["tensordesc<bf16[2, 2, 2, 2, 16]>", "tensordesc<bf16[256]>", "*bf16", "i32", "i32"], {}, warps=1),
}


def compiled(w: Witness) -> Any:
    signature = dict(zip(w.kernel.arg_names, w.types + ["constexpr"] * len(w.constants), strict=True))
    aligned = {
        (i,): [["tt.divisibility", 16]] for i, name in enumerate(signature) if signature[name][0] == "*" or name == "k" and signature[name] == "i32"
    }
    source = (GluonASTSource if w.kernel.is_gluon() else ASTSource)(w.kernel, signature, w.constants, aligned)
    return triton.compile(source, GPUTarget("cuda", w.capability, 32), {"num_warps": w.warps, "num_stages": 3, "maxnreg": w.registers})


def bare(ptx: str) -> str:
    """Takes out comments, blank lines and debug information."""
    lines = (re.sub(r"\s+", " ", line.split("//")[0]).strip() for line in re.split(r"\.file|\.section", ptx)[0].splitlines())
    return "".join(line + "\n" for line in lines if line and not re.match(r"\.loc |\$L__(tmp|func_)", line))


def launch(metadata: Any) -> dict[str, Any]:
    """What Triton's driver takes from the compiler. It reverses a box's sides, and its swizzle is cuda.h's CUtensorMapSwizzle."""
    maps = [
        {"element_bytes": m["elem_size"], "box": m["block_size"][::-1], "swizzle": [0, 32, 64, 128][m["swizzle"]]}
        for m in metadata.tensordesc_meta or []
    ]
    return {"threads": 32 * metadata.num_warps, "shared": metadata.shared, "tensor_maps": maps}


def main(folder: Path) -> None:
    launches = []
    for name, witness in WITNESSES.items():
        kernel = compiled(witness)
        (folder / f"{name}.ptx").write_text(bare(kernel.asm["ptx"]))
        launches.append(f'"{name}": {json.dumps({"name": kernel.name} | launch(kernel.metadata))}')
    (folder / "launches.json").write_text("{\n" + ",\n".join(launches) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
