"""Export a PyTorch module so that dscc trains it as PyTorch would.

    from dscc_export import export
    export(model.train(), {"input_ids": ids, "attention_mask": mask}, "model.onnx", loss="causal_lm")

Copy this file beside your script. It needs torch, onnxscript and safetensors; docs/export.md is its manual.
"""

import bisect
import builtins
import contextlib
import dataclasses
import functools
import gc
import inspect
import io
import itertools
import json
import os
import pickle
import random
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NoReturn
from unittest import mock

import numpy
import onnx_ir
import sympy
import torch
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["Refused", "export"]

Loss = Literal["causal_lm", "cross_entropy", "mse"]

PERIOD, STRIDE, BUCKETS = 65521, 40493, 64  # of the pinned draws and the sketches; internal/verify has the same
SIGNS = 1 - numpy.arange(PERIOD) ** 2 * STRIDE % PERIOD % 2 * 2
IN_PLACE = re.compile(r"[a-z].*_|__i(add|sub|mul|truediv|floordiv|mod|pow)__|__setitem__")  # calls that write to their first argument
NUDGE = 1e-5  # well above what rounding does to an activation


class Refused(Exception):
    """The module does something that dscc would not do. The message says where, and what to change."""


def export(
    module: nn.Module,
    batch: Mapping[str, Any],
    path: str | os.PathLike[str],
    loss: Loss | None = None,
    *,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
    allow_eval_mode: bool = False,
) -> None:
    """Write the module to path, and PyTorch's results for the batch to path + ".record". The module is left as it was.

    batch: keyword arguments of forward. Tensors become inputs, with samples on axis 0; the rest are constants.
    loss: the --loss that dscc will attach to the first output, against batch["labels"]. With None, the module returns its loss.
    dynamic_axes: further axes that may vary, such as {"input_ids": {1: "sequence"}}.
    allow_eval_mode: layers that are trained in evaluation mode, without dropout or batch statistics, are meant to be.
    """
    path, step = Path(path), _Step(module, batch, loss)
    _check_modules(module)
    with _borrowed(module), torch.enable_grad(), torch.random.fork_rng(devices=[]), _patched("_is_fastpath_enabled", {torch.backends.mha: False}):
        step.watch()
        first = step.run()
        _check_repeats(step, first)
        if not allow_eval_mode:
            _check_mode(step, first)
        facts = {"version": 1, "record": path.name + ".record", **_observe(step)}
        evaluated, facts["evaluation_draws"] = step.evaluate()
        mode_matters = evaluated is not None and evaluated.isfinite() and (
            facts["evaluation_draws"] or not _sketch(evaluated).equal(first.sketches["loss", "", 0])
        )
        record = _record(step, first, facts["tied"], evaluated if mode_matters else None)
        program, facts["updates"], facts["sizes"] = _trace(step, first, dynamic_axes or {}, facts["buffers"])
        program.model.metadata_props["dscc.training"] = json.dumps(facts)
        path.parent.mkdir(parents=True, exist_ok=True)
        program.save(path, external_data=True)
        path.with_name(facts["record"]).write_bytes(record)


def _refuse(module: str, problem: str) -> NoReturn:
    raise Refused(f"{f'module {module!r}' if module else 'the top module'} {problem}")


def _refuse_write(name: str) -> NoReturn:
    _refuse(name.rpartition(".")[0], f"writes to its parameter {name!r} in the forward pass, which dscc cannot do; make it a buffer")


def _state(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


@contextlib.contextmanager
def _borrowed(module: nn.Module) -> Iterator[None]:
    """Undo whatever is done to a module. A deep copy would not do: hooks that are closures go on writing to the original."""
    holders = [h for m in module.modules() for h in (vars(m), *vars(m).values()) if isinstance(h, dict | list | set)]
    contents = [list(h.items() if isinstance(h, dict) else h) for h in holders]
    held = [x for h in holders for x in (h.values() if isinstance(h, dict) else h)]
    tensors = {t: (t.data, t.grad, t.requires_grad) for t in held if isinstance(t, Tensor) and t.is_leaf}
    try:
        for t in tensors.keys() - _state(module).values():  # each trial copies the rest
            t.data = t.data.clone()
        yield
    finally:
        for t, before in tensors.items():
            t.data, t.grad, t.requires_grad = before
        for holder, items in zip(holders, contents, strict=True):
            holder.clear()
            (holder.extend if isinstance(holder, list) else holder.update)(items)


@contextlib.contextmanager
def _patched(attribute: str, values: Mapping[Any, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for owner, value in values.items():
            undo.enter_context(mock.patch.object(owner, attribute, value))
        yield


def _flatten(value: Any, name: str = "") -> dict[str, Tensor]:
    """The tensors in a module's result, by their keys or positions."""
    if isinstance(value, Tensor):
        return {name or "output": value}
    items: Any = value.items() if isinstance(value, Mapping) else vars(value).items() if dataclasses.is_dataclass(value) else ()
    if isinstance(value, tuple | list):
        items = zip(getattr(value, "_fields", None) or (i if name else f"output_{i}" for i in range(len(value))), value, strict=True)
    return {path: t for key, item in items for path, t in _flatten(item, f"{name}.{key}" if name else str(key)).items()}


# One step in PyTorch


def _sketch(tensor: Tensor) -> Tensor:
    """Signed sums of the elements. Two tensors are about as far apart as their sketches."""
    x = tensor.detach().to_dense().reshape(-1).float().nan_to_num(nan=torch.nan, posinf=0, neginf=0).numpy()
    whole, n = len(x) // PERIOD * PERIOD, min(len(x), PERIOD)
    folded = x[:whole].reshape(-1, PERIOD)[:, :n].sum(0, dtype=float)
    folded[: len(x) - whole] += x[whole:]
    return torch.from_numpy(numpy.bincount(numpy.arange(n) % BUCKETS, folded * SIGNS[:n], BUCKETS).astype(float))


class _PinnedDraws(TorchDispatchMode):
    """Replaces each random number by a function of its position, as dscc verify does."""

    def __init__(self, step: "_Step") -> None:
        super().__init__()
        self.step, self.modules = step, set[str]()  # that have drawn

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags and func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:  # under inference_mode, dropout and the like arrive whole
                return func.decompose(*args, **kwargs or {})
        if (name := func.overloadpacket.__name__) in ("_softmax", "_log_softmax"):  # a float32 sum over a vocabulary can cost a gradient 0.5%
            return func(args[0].double(), *args[1:]).to(args[0].dtype)
        out = func(*args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded not in func.tags or "attention" in name:  # one with dropout is not fused on a CPU
            return out
        self.modules.add(self.step.inside())
        given = {a.name: args[i] if i < len(args) else a.default_value for i, a in enumerate(func._schema.arguments)} | (kwargs or {})
        shape = out.shape if isinstance(out, Tensor) else out[0].shape
        u = (((torch.arange(1, shape.numel() + 1) * STRIDE % PERIOD).float() + 0.25) / PERIOD).view(shape)
        match name.removesuffix("_like").rstrip("_"):
            case "rand" | "uniform":
                return out.copy_(given.get("from", 0) + u * (given.get("to", 1) - given.get("from", 0)))
            case "randn" | "normal":
                return out.copy_(given.get("mean", 0) + given.get("std", 1) * (-2 * (1 - u).log()).sqrt() * (2 * torch.pi * u).cos())
            case "bernoulli":
                return out.copy_(u < given.get("p", args[0]))
            case "randint":
                return out.copy_((given.get("low", 0) + u * (given["high"] - given.get("low", 0))).floor())
            case "exponential":
                return out.copy_(-(-u).log1p() / given["lambd"])
            case "multinomial":
                sums = args[0].cumsum(-1)
                return out.copy_(torch.searchsorted(sums, u * sums[..., -1:], right=True))
        _refuse(self.step.inside(), f"draws with {name}, which dscc cannot do; build the draw from rand, randn, randint, bernoulli or multinomial")


@dataclasses.dataclass
class _Result:
    """Sketches by kind, name and call: modules in the order that they return, and then gradients as they arrive."""

    sketches: dict[tuple[str, str, int], Tensor] = dataclasses.field(default_factory=dict)
    shapes: dict[tuple[str, str, int], list[int]] = dataclasses.field(default_factory=dict)
    functions: set[Any] = dataclasses.field(default_factory=set)  # custom autograd functions that the gradient passes

    def add(self, kind: str, name: str, x: Tensor) -> None:
        key = next(key for i in itertools.count() if (key := (kind, name, i)) not in self.sketches)
        self.sketches[key], self.shapes[key] = _sketch(x), list(x.shape)

    def names(self, kind: str) -> list[str]:
        return [name for k, name, _ in self.sketches if k == kind]

    def first_difference(self, other: "_Result") -> str | None:
        """The first module that computes something else, if the loss or the state ends up different."""
        unequal = [key for key, a in self.sketches.items() if (a - other.sketches.get(key, 0)).norm() > 1e-6 * a.norm()]
        unequal += [key for key in other.sketches if key not in self.sketches]
        if not any(kind in ("loss", "update") for kind, _, _ in unequal):
            return None
        kind, name, _ = unequal[0]
        return name if kind == "output" else name.rpartition(".")[0]


class _Step:
    """A module, a batch and a loss."""

    def __init__(self, module: nn.Module, batch: Mapping[str, Any], loss: Loss | None) -> None:
        if loss not in (None, "causal_lm", "cross_entropy", "mse"):
            raise ValueError(f"loss is {loss!r}; use 'causal_lm', 'cross_entropy', 'mse', or None if the module returns its loss")
        self.module, self.loss = module, loss
        self.inputs = {name: x.detach().contiguous().clone() for name, x in batch.items() if isinstance(x, Tensor)}
        self.constants = {name: x for name, x in batch.items() if name not in self.inputs}
        if len(sizes := {x.shape[:1] for x in self.inputs.values()}) != 1 or min(sizes) < (2,) or _flatten(self.constants):
            raise ValueError("the batch needs tensors, not nested, whose first axes all count the same two or more samples; make any other a buffer")
        self.labels = self.inputs.pop("labels", None) if loss else None
        if loss == "causal_lm" and self.labels is None:
            tokens = self.inputs.get("input_ids", next(iter(self.inputs.values())))
            self.labels = tokens.long().masked_fill(self.inputs.get("attention_mask", torch.tensor(1)) == 0, -100)
        if loss and self.labels is None:
            raise ValueError(f"loss={loss!r} needs batch['labels']")
        self.output = ""  # the one that is the loss, or that it is attached to
        self.stack: list[tuple[str, Any]] = []  # the modules that are running, and the state of the generators as each began
        self.generators: list[Any] = []  # Python's and NumPy's, while they are watched
        self.result: _Result | None = None  # that is being recorded

    def inside(self) -> str:
        return self.stack[-1][0] if self.stack else ""

    def watch(self) -> None:
        def enter(name: str, *_: Any) -> None:
            self.stack.append((name, self.generators and pickle.dumps(self.generators)))

        def leave(name: str, _module: Any, _args: Any, output: Any) -> None:
            if self.generators and self.stack[-1][1] != pickle.dumps(self.generators):
                _refuse(name, "draws from Python's or NumPy's generator, and an export keeps one draw for good; draw with torch, or in the data")
            for x in _flatten(output).values():
                if self.result and x.is_floating_point() and not x.isnan().any():
                    self.result.add("output", name, x)
            self.stack.pop()

        for name, m in self.module.named_modules():
            m.register_forward_pre_hook(functools.partial(enter, name), prepend=True)
            m.register_forward_hook(functools.partial(leave, name))

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        self.stack.clear()
        if len(inputs) == 1 and not inputs.keys() & inspect.signature(self.module.forward).parameters.keys():
            return _flatten(self.module(*inputs.values(), **self.constants))
        return _flatten(self.module(**inputs, **self.constants))

    def attach_loss(self, outputs: dict[str, Tensor]) -> Tensor:
        self.output = self.output or (next(iter(outputs)) if self.loss and outputs else _find_loss(outputs))
        y, labels = outputs[self.output], self.labels
        if labels is None:
            return y.reshape(())
        if self.loss == "mse":
            self.labels = labels.float().reshape(y.shape)
            return functional.mse_loss(y, self.labels)
        if self.loss == "causal_lm":
            y, labels = y[:, :-1], labels[:, 1:]
        elif y.dim() > 2 and (labels.shape == y.shape[:-1]) == (labels.shape == y.shape[:1] + y.shape[2:]):
            _refuse("", f"returns {list(y.shape)} for labels of {list(labels.shape)}, which leaves the class axis open; return the loss itself")
        classes_first = y.movedim(-1, 1) if labels.shape == y.shape[:-1] else y
        return functional.cross_entropy(classes_first, labels if labels.is_floating_point() else labels.long())

    @contextlib.contextmanager
    def trial(self, nudge: float = 0) -> Iterator[tuple[dict[str, Tensor], _PinnedDraws]]:
        """Pin the draws, and lend the module copies of its tensors. It keeps any cache that it builds."""
        state, generator, draws = _state(self.module), torch.Generator().manual_seed(0), _PinnedDraws(self)
        before = {name: t.data for name, t in state.items()}
        buffers = [(m._buffers, name, t) for m in self.module.modules() for name, t in m._buffers.items() if t is not None]
        for t in state.values():
            t.data = t.data.clone()
            if nudge and isinstance(t, nn.Parameter):
                t.data.addcmul_(t.data, torch.empty_like(t).uniform_(-1, 1, generator=generator), value=nudge)
        with draws:
            yield before, draws
        for name, t in state.items():
            t.data, t.grad = before[name], None
        for holder, name, t in buffers:
            if getattr(holder[name], "shape", None) == t.shape:
                holder[name] = t

    def run(self, nudge: float = 0) -> _Result:
        """Run forward and backward, with the parameters moved at random by a share of about nudge."""
        result = self.result = _Result()
        versions = {t: t._version for t in self.module.buffers()}
        with self.trial(nudge) as (before, _), contextlib.ExitStack() as hooks:
            loss = self.attach_loss(self.forward({name: x.clone() for name, x in self.inputs.items()}))
            if not loss.requires_grad or not loss.isfinite():
                _refuse("", f"has a loss of {loss.item():g} for this batch; it must be finite, and depend on a parameter that requires a gradient")
            result.add("loss", "", loss)
            result.functions = {node._forward_cls for node in _graph(loss) if hasattr(node, "_forward_cls")}
            for name, t in _state(self.module).items():
                if name not in before or t.shape != before[name].shape:  # a cache that has just been built
                    continue
                changed = not (t.equal(before[name]) or t.allclose(before[name], 0, 0, equal_nan=True))
                if not isinstance(t, nn.Parameter):
                    if changed or t._version != versions.get(t):
                        result.add("update", name, t.double() - before[name].double())
                elif changed and not nudge:
                    _refuse_write(name)
                elif t.requires_grad:
                    t.grad = None
                    hooks.enter_context(t.register_post_accumulate_grad_hook(lambda p, name=name: result.add("gradient", name, p.grad)))
            loss.backward()
        self.result = None
        return result

    def evaluate(self, nudge: float = 0) -> tuple[Tensor | None, list[str] | None]:
        """The loss in evaluation mode, and the modules that draw in it. A model may have no loss there, or need other arguments."""
        loss = drawing = None
        with self.trial(nudge) as (_, draws), _patched("training", dict.fromkeys(self.module.modules(), False)), contextlib.suppress(Exception):
            outputs, drawing = self.forward({name: x.clone() for name, x in self.inputs.items()}), sorted(draws.modules)
            loss = self.attach_loss(outputs).detach()
        return loss, drawing


def _graph(x: Tensor) -> set[Any]:
    """The nodes of autograd's graph that x depends on."""
    seen, pending = set(), [x.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return seen


def _find_loss(outputs: dict[str, Tensor]) -> str:
    scalars = {name: x for name, x in outputs.items() if x.numel() == 1 and x.requires_grad}
    for name, x in scalars.items():
        if name == "loss" or "loss" not in scalars and _graph(x) >= {term.grad_fn for term in scalars.values()}:
            return name
    if scalars:
        _refuse("", f"returns several losses, {list(scalars)}, and dscc minimises one; return their sum, or a dict with the key 'loss'")
    _refuse("", "returns no scalar that has a gradient; return the loss, or name one to attach with loss=")


# Refusals


def _check_modules(module: nn.Module) -> None:
    for name, m in module.named_modules():
        for own, p in m.named_parameters(recurse=False):
            if nn.parameter.is_lazy(p):
                _refuse(name, f"has no shape for {own!r} yet; call the model once before you export it")
            if p.dtype != torch.float32 or p.device.type != "cpu":
                _refuse(name, f"has {own!r} in {p.dtype} on {p.device}; export float32 values from the CPU, and set the precision in dscc's config")
            if p._backward_hooks or p._post_accumulate_grad_hooks:
                _refuse(name, f"has a hook on the gradient of {own!r}, which dscc cannot run; remove it")
        if m._backward_hooks or m._backward_pre_hooks:
            _refuse(name, "has a backward hook, which dscc cannot run; remove it")
        if isinstance(m, nn.RNNBase) and (m.proj_size or isinstance(m, nn.RNN) and m.dropout and m.num_layers > 1):
            _refuse(name, "has a proj_size, or is an RNN with dropout, which the exporter loses; "
                          "stack single layers, with nn.Linear or nn.Dropout between them")
        if getattr(m, "max_norm", None) is not None and isinstance(m, nn.Embedding | nn.EmbeddingBag):
            _refuse(name, "has max_norm, which rewrites its weight in the forward pass; leave it out, or normalize the rows that are looked up")


def _check_repeats(step: _Step, first: _Result) -> None:
    """Refuse state that Python holds. The first call is over, so caches are no longer changing."""

    def summary(x: Any) -> list[Any]:
        leaves = tree_leaves(x if isinstance(x, Tensor) else [x, getattr(x, "__dict__", None)])
        values = (_sketch(v).tolist() if isinstance(v, Tensor) else len(v) if isinstance(v, set) else v for v in leaves)
        return [isinstance(v, int | float | str | list) and repr(v) for v in values]

    def attributes() -> dict[tuple[str, str], Any]:
        return {(name, key): summary(x) for name, m in step.module.named_modules() for key, x in vars(m).items() if not key.endswith("hooks")}

    before = attributes()
    step.generators = [x for x in gc.get_objects() if type(x) in (random.Random, numpy.random.RandomState, numpy.random.Generator)]
    step.run(nudge=0.01)  # so that what a call leaves for the next is not what it was
    step.generators = []
    if (name := first.first_difference(step.run())) is not None:
        _refuse(name, "gives another result when it is called again; keep its state in buffers, and draw its random numbers with torch")
    for (owner, key), x in attributes().items():
        if x != before.get((owner, key)):
            _refuse(owner, f"changes its attribute {key!r} with each call, and an export keeps one value for good; make it a buffer")


def _check_mode(step: _Step, first: _Result) -> None:
    """Refuse trained layers that are in evaluation mode, if that changes anything. A frozen part may be in it."""
    trained = set(map(step.module.get_parameter, first.names("gradient")))
    resting = {inner for m in step.module.modules() if not m.training and trained & set(m.parameters()) for inner in m.modules()}
    with _patched("training", dict.fromkeys(resting, True)):
        name = first.first_difference(step.run()) if resting else None
    if name is not None:
        _refuse(name, "is in evaluation mode, as from_pretrained leaves it, and would train without its dropout or batch statistics; "
                      "call model.train() first, or pass allow_eval_mode=True if that is meant")


class _Calls(TorchFunctionMode):
    """Sees each call of a step, to find what the tracer would drop."""

    def __init__(self, step: _Step) -> None:
        super().__init__()
        self.step, self.float32 = step, set[str]()
        self.parameters = dict[int, str]()  # by the address of their storage

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.register_hook:
            _refuse(self.step.inside(), "puts a hook on a gradient, which dscc cannot run; to scale one, write x * k + x.detach() * (1 - k)")
        name = getattr(func, "__name__", "")
        writes = IN_PLACE.fullmatch(name) and name != "requires_grad_" or func == inspect.getattr_static(Tensor, "data").__set__
        if writes and args and isinstance(args[0], Tensor) and (written := self.parameters.get(args[0].untyped_storage().data_ptr())):
            _refuse_write(written)  # though it may change nothing yet, as a clamp within its bounds does
        if name == "_pack_padded_sequence":
            _refuse(self.step.inside(), "packs sequences, whose shapes depend on the data; run the padded ones, and gather each one's last step")
        widens_weight = func is Tensor.float and isinstance(args[0], nn.Parameter)
        if widens_weight or not (torch.is_autocast_enabled("cpu") and torch.is_autocast_enabled("cuda")):
            self.float32.add(self.step.inside())
        return func(*args, **kwargs or {})


def _cumulative_norms(module: nn.Module) -> dict[str, Any]:
    return {name: m for name, m in module.named_modules() if isinstance(m, _BatchNorm) and m.momentum is None and m.track_running_stats}


def _resting_buffers(step: _Step) -> list[str]:
    """The buffers of modules in evaluation mode that training would change. Weights from an export for training have them."""
    module, changed = step.module, []
    if not all(m.training for m in module.modules()):
        with step.trial() as (before, _), _patched("training", dict.fromkeys(module.modules(), True)), contextlib.suppress(Exception):
            step.forward({name: x.clone() for name, x in step.inputs.items()})
            changed = [name for name, t in module.named_buffers() if name in before and not t.equal(before[name])]
    return [name for name in changed if not module.get_submodule(name.rpartition(".")[0]).training and not name.endswith("num_batches_tracked")]


def _observe(step: _Step) -> dict[str, Any]:
    """The facts that dscc's importer reads."""
    module, calls, names = step.module, _Calls(step), dict[Tensor, list[str]]()
    with step.trial(), contextlib.ExitStack() as undo:
        for device in ("cpu", "cuda"):  # autocast to float32 changes nothing, and shows where the model turns it off
            undo.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            undo.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
            torch.set_autocast_enabled(device, True)
            torch.set_autocast_dtype(device, torch.float32)
        calls.parameters = {p.untyped_storage().data_ptr(): name for name, p in module.named_parameters() if p.numel()}
        with calls:
            step.forward(step.inputs)
    for name, p in module.named_parameters(remove_duplicate=False):
        names.setdefault(p, []).append(name)
    return {
        "frozen": [name for p, own in names.items() if not p.requires_grad for name in own],
        "tied": [own for own in names.values() if len(own) > 1],
        "cumulative": {name: int(m.num_batches_tracked) for name, m in _cumulative_norms(module).items()},
        "buffers": _resting_buffers(step),
        "float32": sorted(calls.float32),
    }


# Custom backward functions


def _takes_context(function: Any) -> bool:
    return function.setup_context is torch.autograd.Function.setup_context


class _Context:
    """Stands in for autograd's, so that a backward can be called at will."""

    def __init__(self, function: Any, forward: Any, args: tuple[Any, ...]) -> None:
        self.function, self.saved_tensors = function, ()
        self.needs_input_grad = tuple(isinstance(x, Tensor) and x.requires_grad for x in args)
        if _takes_context(function):
            self.result = forward(self, *args)
        else:
            self.result = forward(*args)
            function.setup_context(self, args, self.result)

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    mark_dirty = mark_non_differentiable = set_materialize_grads = save_for_forward = lambda *_: None

    def gradients(self, *cotangents: Tensor) -> list[Tensor | None]:
        """One for each argument that needs it."""
        with torch.no_grad():
            found = self.function.backward(self, *(g.clone() for g in cotangents))
        return [g for g, needed in zip(found if isinstance(found, tuple) else (found,), self.needs_input_grad, strict=False) if needed]


def _ways_to_carry(function: Any, forward: Any, args: tuple[Any, ...]) -> set[str]:
    """Whether a backward multiplies each element by a slope, and whether it is autograd's own."""

    def close(found: Any, wanted: Any) -> bool:
        return all(a is b or a is not None and b is not None and a.shape == b.shape and (a - b).norm() <= 1e-5 * b.norm()
                   for a, b in zip(found, wanted, strict=True))

    leaves = [x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in args]
    ways, needed = {"slope", "autograd"}, [x for x in leaves if isinstance(x, Tensor) and x.requires_grad]
    try:
        with torch.enable_grad():
            context = _Context(function, forward, tuple(x.clone() if isinstance(x, Tensor) else x for x in leaves))
        ys = list(_flatten(context.result).values())
        slopes = context.gradients(*(torch.ones_like(y) for y in ys))
        elementwise = len(ys) == 1 and all(s is None or s.shape == ys[0].shape for s in slopes)
        for scale in (1e-9, 1, 1e9):  # a backward that clips is linear at some scales
            gs = [(scale * torch.arange(1, y.numel() + 1).square().sin()).view(y.shape).to(y.dtype) for y in ys]
            found = context.gradients(*gs)
            if not elementwise or not close(found, [s if s is None else s * gs[0] for s in slopes]):
                ways.discard("slope")
            smooth = [(y, g) for y, g in zip(ys, gs, strict=True) if y.requires_grad]
            if not smooth or not close(found, torch.autograd.grad([y for y, _ in smooth], needed, [g for _, g in smooth], True, allow_unused=True)):
                ways.discard("autograd")
    except (RuntimeError, AttributeError):  # it needs the real engine, as a reentrant checkpoint does
        return set()
    return ways


def _functions_spelled_out(step: _Step, functions: set[Any]) -> Any:
    """A context in which the forward of each custom function is ops that have the gradient of its backward."""
    ways = {function: {"slope", "autograd"} for function in functions}

    def examine(function: Any, forward: Any, *args: Any) -> Any:
        if any(isinstance(x, Tensor) and x.requires_grad for x in args):
            ways[function] &= _ways_to_carry(function, forward, args[_takes_context(function) :])
        if not ways[function]:
            _refuse(step.inside(), f"calls {function.__name__}, whose backward is neither autograd's nor a factor for each element; "
                                 "write it with ordinary ops and detach()")
        return forward(*args)

    def spell_out(function: Any, forward: Any, *args: Any) -> Any:
        with torch.enable_grad():
            context = _Context(function, forward, own := args[_takes_context(function) :])
            if "slope" not in ways[function]:
                return context.result
            y, needed = context.result.detach(), [x for x, need in zip(own, context.needs_input_grad, strict=True) if need]
            for x, slope in zip(needed, context.gradients(torch.ones_like(y)) if needed else (), strict=True):
                y = y if slope is None else y + (x - x.detach()) * slope.detach()
            return y

    def replaced(wrapper: Callable[..., Any]) -> Any:
        return _patched("forward", {f: staticmethod(functools.partial(wrapper, f, f.forward)) for f in functions})

    with step.trial(), replaced(examine):
        step.forward(step.inputs)
    return replaced(spell_out)


# Tracing


class _Detaching(TorchFunctionMode):
    """Writes no_grad, .data and the calls that pass no gradient as detach, which the exporter notes."""

    def __init__(self) -> None:
        super().__init__()
        self.paused = set[Tensor]()  # parameters whose requires_grad the forward pass has turned off, as a GAN's does

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == inspect.getattr_static(Tensor, "data").__get__:
            return args[0].detach()
        if func == inspect.getattr_static(Tensor, "data").__set__:
            return args[0].detach().copy_(args[1].detach())
        name = getattr(func, "__name__", "")
        switches = name == "requires_grad_" or func == inspect.getattr_static(Tensor, "requires_grad").__set__
        if switches and args[0].is_leaf and args[0].requires_grad:
            (self.paused.discard if (*args[1:], *(kwargs or {}).values(), True)[0] else self.paused.add)(args[0])
            return args[0] if name == "requires_grad_" else None
        if name == "__get__" and not isinstance(value := func(*args), Tensor):
            return value
        if name == "detach_":
            return args[0].copy_(args[0].detach())
        stops = name in ("item", "tolist", "__float__", "normal") or not torch.is_grad_enabled() and name != "__get__"
        target = args[0] if args else None
        args, kwargs = tree_map_only(Tensor, lambda x: x.detach() if x.requires_grad and stops or x in self.paused else x, (args, kwargs))
        if stops and IN_PLACE.fullmatch(name) and isinstance(target, Tensor) and target.grad_fn:
            func(changed := args[0].clone(), *args[1:], **kwargs or {})
            with torch.enable_grad():  # autograd takes no notice of the write, so the gradient goes straight through
                return target.copy_(target - target.detach() + changed)
        return func(*args, **kwargs or {})


def _trace(
    step: _Step, first: _Result, dynamic_axes: Mapping[str, Mapping[int, str]], resting: list[str]
) -> tuple[Any, dict[str, str], dict[str, list[int]]]:
    """Return the ONNX program, the output that is the next value of each buffer that changes, and the sizes that the trace holds for."""
    module, state, names = step.module, _state(step.module), list[str]()
    if unknown := dynamic_axes.keys() - step.inputs.keys():
        raise ValueError(f"dynamic_axes names {sorted(unknown)}, and the module's inputs are {list(step.inputs)}")
    axes = [{0: "batch", **dynamic_axes.get(name, {})} for name in step.inputs]
    updates = {name: name + ".next" for name in first.names("update") if not isinstance(module.get_submodule(name.rpartition(".")[0]), _NormBase)}

    class Shell(nn.Module):
        def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
            # len(x) would fix the size of the batch, and x.shape[0] does not.
            with _Detaching(), mock.patch.object(builtins, "len", lambda x, own=len: x.shape[0] if issubclass(type(x), Tensor) else own(x)):
                outputs = step.forward(dict(zip(step.inputs, inputs, strict=True)))
            outputs = {step.output if step.loss else "loss": outputs.pop(step.output)} | outputs
            names[:] = [name + ".output" if name in step.inputs or name in state else name for name in outputs] + list(updates.values())
            return *outputs.values(), *map(module.get_buffer, updates)

    shell = Shell()  # it shares the module's tables, so that every tensor keeps its name
    vars(shell).update({key: vars(module)[key] for key in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")})
    unchecked = mock.patch.object(torch.distributions.Distribution, "_validate_args", False)
    uncounted = _patched("momentum", dict.fromkeys(_cumulative_norms(module).values(), 0.1))  # the tracer cannot read a count; the facts have it
    shapes, quiet = tuple(dict.fromkeys(own, torch.export.Dim.AUTO) for own in axes), contextlib.redirect_stderr(io.StringIO())
    with _functions_spelled_out(step, first.functions), unchecked, uncounted, quiet, warnings.catch_warnings(action="ignore"):
        try:
            traced = torch.export.export(shell, tuple(step.inputs.values()), dynamic_shapes=(shapes,), strict=False)
        except Exception as error:
            _refuse(step.inside(), f"cannot be traced, as when a branch or a shape depends on the data: {str(error).splitlines()[0]}")
    examples = [node.meta["val"] for node in traced.graph.nodes if node.name in traced.graph_signature.user_inputs]
    try:
        program: Any = torch.onnx.export(traced, input_names=list(step.inputs), output_names=names, optimize=False, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        _refuse_op(error)

    graph = program.model.graph
    symbols = dict[Any, tuple[str, Any]]()
    for x, own, example in zip(graph.inputs, axes, examples, strict=True):
        free = {axis: n for axis, n in enumerate(example.shape) if isinstance(n, torch.SymInt) and not n.node.expr.is_number}
        x.shape = onnx_ir.Shape(own[axis] if axis in free else n for axis, n in enumerate(step.inputs[x.name].shape))
        symbols |= {n.node.expr: (own[axis], n.node) for axis, n in free.items()}
        if fixed := [own[axis] for axis in own.keys() - free.keys()]:
            warnings.warn(f"the module fixes {fixed} in {x.name!r}, as int() or range() of a size does; dscc will need {x.shape}", stacklevel=3)
    stored = {t for name, t in (state | dict(module.named_parameters(remove_duplicate=False))).items() if name in graph.initializers}
    for name, t in state.items():  # the exporter leaves out what no output reads
        kept = isinstance(t, nn.Parameter) or name in resting or name in first.names("update") and not name.endswith("num_batches_tracked")
        if kept and t not in stored:
            graph.register_initializer(onnx_ir.val(name, const_value=onnx_ir.tensor(t.detach().numpy(), name=name)))
    return program, updates, _sizes(symbols)


def _sizes(symbols: dict[Any, tuple[str, Any]]) -> dict[str, list[int]]:
    """The least and the most of each axis for which Python's branches on sizes go as they did for the example."""
    sizes, most, home = {}, 1 << 30, torch.__path__[0] + os.sep
    for name, node in dict(symbols.values()).items():
        # Where PyTorch itself tests that two sizes differ, it only chooses among strides.
        guards = [g.expr for g in node.shape_env.guards if not (isinstance(g.expr, sympy.Ne) and home in str(g.sloc.framework_loc))]

        def fails(n: int, name: str = name, node: Any = node, guards: list[Any] = guards) -> bool:
            values = {symbol: sympy.Integer(n if own == name else other.hint) for symbol, (own, other) in symbols.items()}
            return any(node.shape_env.replace(guard).xreplace(values) is sympy.false for guard in guards)

        ends = []
        for tried in (range(node.hint, 1, -1), range(node.hint, most + 1)):  # the tracer assumes that no size is 1
            near = next((i for i, n in enumerate(tried[:64]) if fails(n)), None)  # a test of a remainder fails soon, and not for good
            ends.append(tried[(near or bisect.bisect(tried, False, key=fails)) - 1])
        if name == "batch" and ends[0] > 2:
            _refuse("", f"does something else for fewer than {ends[0]} samples, as the last batch of an epoch may have; remove that branch")
        if ends != [2, most]:
            sizes[name] = [1 if ends[0] == 2 else ends[0], ends[1]]
    return sizes


def _refuse_op(error: BaseException) -> NoReturn:
    """Name the call that the exporter was converting, which only its stack shows."""
    stack = traceback.walk_tb((error.__cause__ or error).__traceback__)
    for node in (x for frame, _ in stack for x in frame.f_locals.values() if isinstance(x, torch.fx.Node)):
        scopes = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        if node.op == "call_function":
            _refuse(scopes[-1] if scopes else "", f"calls {node.target}, which PyTorch cannot write as ONNX in this form; compute it with other ops")
    _refuse("", f"cannot be written as ONNX by PyTorch: {str(error.__cause__ or error).splitlines()[0]}")


def _record(step: _Step, first: _Result, tied: list[list[str]], evaluated: Tensor | None) -> bytes:
    """Each entry has its noise: how far it moves when the parameters are nudged. Both ways, to cross any kink that rounding might."""
    nudged = [step.run(NUDGE), step.run(-NUDGE)]
    if evaluated is not None:
        for result, own in zip([first, *nudged], [evaluated, step.evaluate(NUDGE)[0], step.evaluate(-NUDGE)[0]], strict=True):
            result.add("evaluation", "", evaluated if own is None else own)
    for name, t in _state(step.module).items():
        first.add("state", name, t)
    entries: list[dict[str, Any]] = [
        {"kind": kind, "name": name, "shape": first.shapes[kind, name, call],
         "noise": max(float((other.sketches.get((kind, name, call), x) - x).norm()) for other in nudged)}
        for (kind, name, call), x in first.sketches.items()
    ]
    if broken := [entry["name"] for entry in entries if not entry["noise"] < torch.inf]:
        _refuse(broken[0].rpartition(".")[0], f"has a gradient or a value of {broken[0]!r} that is not finite for this batch; give another")
    batch = step.inputs | ({} if step.labels is None else {"labels": step.labels})
    tensors = {"sketches": torch.stack(list(first.sketches.values()))} | {f"batch/{name}": x for name, x in batch.items()}
    return save(tensors, {"dscc.record": json.dumps({"version": 1, "loss": step.loss or "", "tied": tied, "entries": entries})})
