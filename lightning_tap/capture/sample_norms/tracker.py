"""The kind `sample_grad_norm`: hooks that collect each layer's input and its output's gradient.

Those two give each sample's share of the gradient of the layer's parameters. Whenever a parameter
gets a gradient that its shares don't account for, a warning names it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tap._compat import torch_api
from lightning_tap._compat.autograd import checkpoint_region, in_backward, in_reentrant_checkpoint
from lightning_tap._compat.modules import remove_hook
from lightning_tap._compat.patching import never_compiled
from lightning_tap._compat.undo import UndoStack
from lightning_tap.capture import graphs
from lightning_tap.capture.gradients import GradientWatcher
from lightning_tap.capture.hooks import Hook
from lightning_tap.capture.kind import Kind, Step
from lightning_tap.capture.layers import Layers
from lightning_tap.capture.router import StreamRouter, is_device_failure
from lightning_tap.capture.rules import ResolvedRule
from lightning_tap.capture.sample_ids import SampleIdRecorder
from lightning_tap.capture.sample_norms.backward import BackwardPass
from lightning_tap.capture.sample_norms.layer_types import PARAMETERS, LayerType, layer_type
from lightning_tap.capture.sample_norms.selection import KIND, Selected, owners_of, select
from lightning_tap.capture.scaling import LossScale
from lightning_tap.errors import TapError, TapWarning, warn
from lightning_tap.tensors import nesting
from lightning_tap.tensors.values import UnstorableError, is_dense
from lightning_tap.write.sink import Download, RecordSink

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_LAZY_BATCH_NORMS = (nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)
_CHECKED_PASSES = (0, 16, 256, 4096)  # A check costs about as much as the norms themselves.
_NAMES_SHOWN = 12

_LEFT_OUT, _INEXACT = "leaves out", "is not exact for"
_UNKNOWN_TYPE = (
    "only the weight and bias of linear layers, convolutions, embeddings, LayerNorm, RMSNorm and "
    "GroupNorm can be split by sample"
)
_NOT_CALLED = (
    "no call of the layer accounts for the gradient. Hooks don't see a use of the weights alone, "
    "as in nn.MultiheadAttention, nor a call inside torch.compile"
)
_NO_BATCH_AXIS = (
    "the layer's input has no axis with a row for each sample, as with position embeddings that "
    "all samples share, or flattened tokens. If the batch is on another axis, set batch_axis"
)
_MIXED = (
    "a BatchNorm in training mode follows, which passes each sample's gradient on to the others"
)
_OTHER_USES = (
    "the samples' shares don't add up to the gradient. Are the weights also used outside their "
    "layer, such as in a penalty?"
)


class _EagerHook(Hook):
    """Does nothing inside torch.compile, where it would break the graph."""

    @never_compiled
    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling():
            self._function(*args)


@dataclass(eq=False)
class _Call:
    """One call of a layer. Under a checkpoint, its gradient may arrive before its input."""

    module: nn.Module
    type: LayerType
    names: dict[str, str]
    """By attribute, the names of the parameters whose shares are wanted."""
    axis: int
    is_recomputed: bool = False
    input: Tensor | None = None
    version: int = 0
    gradient: Tensor | None = None

    def keep(self, x: Tensor) -> None:
        self.input = self.type.keep_input(self.module, x)
        self.version = torch_api.version(self.input)


@dataclass
class _Step:
    """What is known of the step under way."""

    selected: Selected
    first_node: int
    batch_size: int | None = None
    is_batch_given: bool = False
    is_square: bool = False
    """Whether some input's first two axes both have the batch's size."""
    calls: Counter[str] = field(default_factory=Counter)
    left_out: dict[str, str] = field(default_factory=dict)
    watched: dict[int, Tensor] = field(default_factory=dict)
    checkpointed: dict[object, list[_Call | None]] = field(default_factory=dict)
    recomputed: Counter[object] = field(default_factory=Counter)
    backward: BackwardPass | None = None
    backward_count: int = 0


class SampleNorms(Kind):
    """Records a vector of norms for each selected layer, at the end of each backward pass."""

    def __init__(
        self,
        layers: Layers,
        rules: Sequence[ResolvedRule],
        ids: SampleIdRecorder | None,
        router: StreamRouter,
        sink: RecordSink,
        scale: LossScale,
    ) -> None:
        self._layers, self._router, self._sink, self._scale = layers, router, sink, scale
        self._rules, self._ids = rules, ids
        self._owners: dict[nn.Module, dict[str, str]] = {}
        self._selections: dict[tuple[ResolvedRule, ...], Selected] = {}
        self._gradients = GradientWatcher()
        self._step: _Step | None = None
        self._passes = 0
        self._checks: list[tuple[list[str], Download]] = []
        self._problems: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        self._noted: set[str] = set()

    def attach(self, undo: UndoStack) -> None:
        """Hook each layer that owns a selected parameter, which a tied one has several of."""
        torch_api.require("after_backward", "next_node_number", "view_base", "version")

        def hook(register: Callable[..., object], module: nn.Module, function: Any) -> None:
            undo.push(partial(remove_hook, module, made := _EagerHook(function)))
            register(made, with_kwargs=True)

        undo.push(self.end_step)
        graphs.watch_backward(undo, self._gradients.on_backward)
        self._owners = owners_of(self._layers)
        root = self._layers.root
        hook(root.register_forward_pre_hook, root, self._on_model)
        for module in select(self._layers, self._owners, self._rules).modules:
            hook(module.register_forward_pre_hook, module, self._on_recompute)
            # It comes first, since another hook may replace the output.
            hook(partial(module.register_forward_hook, prepend=True), module, self._on_call)
        for module in root.modules():
            if isinstance(module, _BATCH_NORMS + _LAZY_BATCH_NORMS):
                hook(module.register_forward_pre_hook, module, self._on_batch_norm)

    def begin_step(self, step: Step) -> None:
        if not (rules := step.rules.by_kind.get(KIND)):
            return
        if (key := tuple(rules)) not in self._selections:
            self._selections[key] = select(self._layers, self._owners, rules)
        self._step = _Step(self._selections[key], torch_api.next_node_number())
        for module in self._step.selected.modules:
            self._watch_parameters(self._step, module)

    def before_forward(self, batch: Any) -> None:
        """Learn the batch's size, from its ids if there are any."""
        if step := self._step:
            self._note_size(step, batch)
            id_count = self._ids.count if self._ids else None
            step.batch_size = step.batch_size if id_count is None else id_count
            step.is_batch_given = step.batch_size is not None

    def end_step(self) -> None:
        """Remove the step's hooks, and let go of its tensors."""
        self._step = None
        self._gradients.clear()

    def report(self) -> None:
        """Warn, once for each parameter, of norms that are missing or not exact."""
        while self._checks and (excesses := self._checks[0][1].result()) is not None:
            for name, excess in zip(self._checks.pop(0)[0], excesses, strict=True):
                if excess > 0:
                    self._note_problem(name, _INEXACT, _OTHER_USES)
        while self._problems:
            (verb, reason), names = self._problems.popitem()
            shown = ", ".join(list(names)[:_NAMES_SHOWN])
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            warn(f"{KIND} {verb} {shown}{more}: {reason}")

    def _note_problem(self, name: str, verb: str, reason: str) -> None:
        if name not in self._noted:
            self._noted.add(name)
            self._problems[verb, reason][name] = None

    @contextmanager
    def _computing(self, step: _Step, names: Sequence[str]) -> Iterator[None]:
        """Run ops that training must not notice. If they fail, some parameters are left out."""
        try:
            with ExitStack() as stack:
                if torch_api.dispatch_mode_count():
                    stack.enter_context(torch_api.disable_dispatch_modes())
                yield
        except Exception as error:
            self._on_error(step, names, error)

    def _on_error(self, step: _Step, names: Sequence[str], error: Exception) -> None:
        if isinstance(error, UnstorableError):
            reason = str(error)
        elif isinstance(error, TapError | TapWarning):
            raise error
        else:
            reason = f"computing the norms raised {type(error).__name__}: {error}"
        step.left_out.update(dict.fromkeys(names, reason))
        if is_device_failure(error):
            self._sink.fail(error)

    # The forward pass

    def _on_model(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        if (step := self._step) and not step.is_batch_given and not in_backward():
            self._note_size(step, (args, kwargs))

    def _note_size(self, step: _Step, value: Any) -> None:
        # With the batch on another axis, the model may transpose it. The first layer then decides.
        shapes = [x.shape for _, x in nesting.tensors(value) if x.ndim and not x.is_nested]
        if shapes and not any(step.selected.modules.values()):
            step.batch_size = shapes[0][0]
            step.is_square |= shapes[0][1:2] == shapes[0][:1]

    def _on_batch_norm(self, module: Any, *_: object) -> None:
        uses_batch = module.training or module.running_mean is None
        if (step := self._step) and uses_batch and torch.is_grad_enabled():
            for name in step.calls:
                self._note_problem(name, _INEXACT, _MIXED)

    def _on_call(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        step = self._step
        if not step or module not in step.selected.modules:
            return
        if is_recompute := in_backward():
            if not in_reentrant_checkpoint() or graphs.is_older_than(step.first_node):
                return
            self._backward(step)  # Now, so that it ends with the outer pass and not the inner.
        names = self._watch_parameters(step, module)
        if not is_recompute:
            step.calls.update(names.values())
        call = None
        region, _ = checkpoint_region()
        if torch.is_grad_enabled() and names:
            with self._computing(step, list(names.values())):
                x = args[0] if args else next(iter(kwargs.values()))
                call = self._make_call(step, module, names, x, output)
                # Keeping an input that a checkpoint will recompute would undo its savings.
                call.is_recomputed = region is not None and x.is_floating_point()
                if "weight" in call.names and not call.is_recomputed:
                    call.keep(x)
                on_error = partial(self._on_error, step, list(call.names.values()))
                self._gradients.watch(output, partial(self._on_gradient, step, call), on_error)
        if region is not None:
            step.checkpointed.setdefault((region, module), []).append(call)

    def _make_call(
        self, step: _Step, module: nn.Module, names: dict[str, str], x: Any, output: Any
    ) -> _Call:
        kind = layer_type(module)
        if kind is None or not names.keys() <= set(PARAMETERS):
            raise UnstorableError(_UNKNOWN_TYPE)
        if not (is_dense(x) and is_dense(output)) or output.is_complex():
            raise UnstorableError("the layer's input is not a plain, dense tensor of real numbers")
        axis = kind.batch_axis(module, x, step.selected.modules[module])
        if axis is not None and step.batch_size is None:
            step.batch_size = x.shape[axis]
        if axis is None or x.shape[axis] != step.batch_size:
            raise UnstorableError(_NO_BATCH_AXIS)
        step.is_square |= output.ndim > 2 and output.shape[0] == output.shape[1]
        # A vector of indices may then just as well be the positions that all samples share.
        if step.is_square and x.ndim == 1:
            raise UnstorableError(_NO_BATCH_AXIS)
        return _Call(module, kind, names, axis)

    def _watch_parameters(self, step: _Step, module: nn.Module) -> dict[str, str]:
        """Hook a module's trainable parameters, which FSDP2 swaps for each call, and name them."""
        names = {}
        for attribute, name in self._owners[module].items():
            parameter = getattr(module, attribute, None)
            if name not in step.selected.parameters or parameter is None:
                continue
            if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                names[attribute] = name
                if id(parameter) not in step.watched:
                    step.watched[id(parameter)] = parameter
                    on_error = partial(self._on_error, step, [name])
                    self._gradients.watch(parameter, partial(self._on_total, step, name), on_error)
        return names

    # The backward pass

    def _backward(self, step: _Step) -> BackwardPass:
        if step.backward is None:
            step.backward = BackwardPass(self._passes in _CHECKED_PASSES)
            torch_api.after_backward(partial(self._end_backward, step))
        return step.backward

    def _on_recompute(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Take an input from a checkpoint's second run, which may stop before the layer returns."""
        if not (step := self._step) or not step.checkpointed:
            return
        region, is_recompute = checkpoint_region()
        if not is_recompute or not (calls := step.checkpointed.get((region, module))):
            return
        key = (region, module, torch_api.backward_pass_id())
        step.recomputed[key] += 1
        call = calls[step.recomputed[key] - 1] if step.recomputed[key] <= len(calls) else None
        if call and call.is_recomputed and "weight" in call.names:
            with self._computing(step, [call.names["weight"]]):
                call.keep(args[0] if args else next(iter(kwargs.values())))
                if call.gradient is not None:
                    self._add_weight_share(self._backward(step), call)

    @never_compiled
    def _on_gradient(self, step: _Step, call: _Call, gradient: Tensor | None) -> None:
        if gradient is None or not self._sink.is_open:
            return
        backward = self._backward(step)
        with self._computing(step, list(call.names.values())):
            gradient = gradient.detach().movedim(call.axis, 0)
            if backward.batch_size is None:
                backward.batch_size = len(gradient)
                backward.scale = self._scale.of_backward(gradient)
            if len(gradient) != backward.batch_size:
                raise UnstorableError(_NO_BATCH_AXIS)
            if name := call.names.get("bias"):
                backward.shares[name].append(call.type.bias(call.module, gradient))
                if backward.check:
                    backward.check.allow_rounding(name, gradient, None)
            if "weight" in call.names:
                call.gradient = gradient
                if call.input is not None:
                    self._add_weight_share(backward, call)

    def _add_weight_share(self, backward: BackwardPass, call: _Call) -> None:
        x, gradient, name = call.input, call.gradient, call.names["weight"]
        assert x is not None and gradient is not None
        call.gradient = None
        if call.is_recomputed or not torch_api.keeps_graph():
            call.input = None
        if torch_api.version(x) != call.version:
            raise UnstorableError("the layer's input was changed in place before the backward pass")
        x = x.movedim(call.axis, 0)
        with _without_autocast(x):
            backward.shares[name].append(call.type.weight(call.module, x, gradient))
            if backward.check:
                backward.check.allow_rounding(name, gradient, x if call.type.is_matmul else None)

    @never_compiled
    def _on_total(self, step: _Step, name: str, gradient: Tensor | None) -> None:
        """Take a parameter's own gradient. If all its calls are in, their memory can go now."""
        if gradient is None or not self._sink.is_open:
            return
        backward = self._backward(step)
        backward.reached[name] = gradient.numel()
        if name in step.left_out:
            return
        with self._computing(step, [name]), _without_autocast(gradient):
            if backward.check:
                backward.check.add(name, gradient.detach())
            if len(backward.shares.get(name, ())) == step.calls[name] > 0:
                backward.reduce(name)

    @never_compiled
    def _end_backward(self, step: _Step) -> None:
        backward, step.backward = step.backward, None
        if not backward or not backward.reached:  # It was for other tensors, as in a penalty.
            return
        for name in backward.reached:
            if name in backward.shares and name not in step.left_out:
                with self._computing(step, [name]), _without_autocast(*step.watched.values()):
                    backward.reduce(name)
            if name in step.left_out or name not in backward.squares:
                backward.squares.pop(name, None)
                self._note_problem(name, _LEFT_OUT, step.left_out.get(name) or self._why_not(name))
        with self._computing(step, list(backward.squares)):
            self._record(step, backward)
            if backward.check and (names := list(backward.squares)):
                self._checks.append((names, self._sink.download(backward.check.excesses(names))))
        self._passes += 1
        step.backward_count += 1

    def _why_not(self, name: str) -> str:
        known = (layer_type(module) for module, own in self._owners.items() if name in own.values())
        return _NOT_CALLED if any(known) else _UNKNOWN_TYPE

    def _record(self, step: _Step, backward: BackwardPass) -> None:
        for kind, name, rule, parameters in step.selected.streams:
            if (norms := backward.norms(parameters)) is not None:
                self._router.route(kind, name, rule).record(norms, 0, step.backward_count)


@contextmanager
def _without_autocast(*tensors: Tensor) -> Iterator[None]:
    """Turn autocast off, in case the backward pass was started inside it."""
    with ExitStack() as stack:
        for device in {tensor.device.type for tensor in tensors}:
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield
