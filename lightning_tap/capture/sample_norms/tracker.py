"""The kind `sample_grad_norm`: hooks that collect each layer's input and its output's gradient.

Those two give each sample's share of the gradient of the layer's parameters. Whenever a parameter
gets a gradient that its shares don't account for, a warning names it.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tap._compat import torch_api
from lightning_tap._compat.autograd import (
    Recomputation,
    checkpoint_region,
    in_backward,
    recomputation,
)
from lightning_tap._compat.hidden_hooks import add_hidden_hook
from lightning_tap._compat.modules import own_parameters
from lightning_tap._compat.patching import never_compiled
from lightning_tap._compat.undo import UndoStack
from lightning_tap.capture import graphs
from lightning_tap.capture.gradients import GradientWatcher
from lightning_tap.capture.kept_tensors import KeptTensors
from lightning_tap.capture.kind import Kind, Step
from lightning_tap.capture.layers import Layers
from lightning_tap.capture.readable import readable
from lightning_tap.capture.router import StreamRouter, is_device_failure
from lightning_tap.capture.rules import ResolvedRule
from lightning_tap.capture.sample_ids import SampleIdRecorder
from lightning_tap.capture.sample_norms.backward import BackwardPass
from lightning_tap.capture.sample_norms.layer_types import PARAMETERS, LayerType, layer_type
from lightning_tap.capture.sample_norms.problems import ALL, INEXACT, LEFT_OUT, Problem, Problems
from lightning_tap.capture.sample_norms.rows import NO_BATCH_AXIS, Rows, is_time_first
from lightning_tap.capture.sample_norms.selection import (
    KIND,
    Selected,
    added_parameters,
    owners_of,
    select,
)
from lightning_tap.capture.scaling import LossScale
from lightning_tap.errors import TapError, TapWarning
from lightning_tap.tensors.values import UnstorableError, is_dense

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_LAZY_BATCH_NORMS = (nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)
_FIRST_CHECKS, _CHECK_INTERVAL = (1, 16, 256), 4096
"""A check costs about as much as the norms. Some gradients, as in LoRA, are zero at first."""

_UNKNOWN_TYPE = (
    "only the weight and bias of linear layers, convolutions, embeddings, LayerNorm, RMSNorm and "
    "GroupNorm can be split by sample"
)
_NOT_CALLED = (
    "no call of the layer accounts for the gradient. Hooks don't see a use of the weights alone, "
    "as in nn.MultiheadAttention, nor a call inside torch.compile"
)
_SOLVED = (
    "the layer runs during backward, where autograd.grad takes its gradients. They may be weighted "
    "afterwards, as an adjoint solver does"
)
_ADDED = Problem(
    LEFT_OUT, "it came after recording began, as by pruning or an adapter: change the model first"
)
_MIXED = Problem(
    INEXACT,
    "a BatchNorm in training mode follows, which passes each sample's gradient on to the others",
)
_OTHER_USES = Problem(
    INEXACT,
    "the samples' shares don't add up to the gradient. Are the weights also used outside their "
    "layer, such as in a penalty?",
)
_LATE = Problem(
    INEXACT,
    "a backward pass reached calls of an earlier step, which are left out. Run each forward pass "
    "and its backward pass in one step",
)


class _EagerHook:
    """Does nothing inside torch.compile, where it would break the graph, or torch.jit.trace."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    @never_compiled
    def __call__(self, *args: Any) -> None:
        if not (torch.compiler.is_compiling() or torch_api.is_jit_tracing()):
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
        self.input = self.type.keep_input(self.module, readable(x))
        self.version = torch_api.version(self.input)


@dataclass
class _Step:
    """What is known of the step under way."""

    selected: Selected
    first_node: int
    kept: KeptTensors = field(default_factory=KeptTensors)
    calls: Counter[str] = field(default_factory=Counter)
    run_in_backward: set[str] = field(default_factory=set)
    """The parameters of layers that were called during backward, and by no checkpoint."""
    left_out: dict[str, str] = field(default_factory=dict)
    watched: dict[int, Tensor] = field(default_factory=dict)
    checkpointed: dict[object, list[_Call | None]] = field(default_factory=dict)
    recomputed: Counter[object] = field(default_factory=Counter)
    backward: BackwardPass | None = None
    passes: int = 0
    recorded_passes: int = 0


class SampleNorms(Kind):
    """Records a vector of norms for each selected layer, at the end of each backward pass."""

    def __init__(
        self,
        layers: Layers,
        rules: Sequence[ResolvedRule],
        ids: SampleIdRecorder | None,
        router: StreamRouter,
        scale: LossScale,
    ) -> None:
        self._layers, self._router, self._sink, self._scale = layers, router, router.sink, scale
        self._rules, self._ids = rules, ids
        self._owners: dict[nn.Module, dict[str, str]] = {}
        self._parameters: object = None
        """The model's list of parameters when it was last seen, which a change replaces."""
        self._selections: dict[tuple[ResolvedRule, ...], Selected] = {}
        self._gradients = GradientWatcher()
        self._step: _Step | None = None
        self._times_reached: Counter[tuple[int, str]] = Counter()
        """By a pass's number within its step, how often each parameter got a gradient in it."""
        self._problems = Problems(router.sink)
        self._rows = Rows(self._problems)

    def attach(self, undo: UndoStack) -> None:
        """Hook each layer that owns a selected parameter, which a tied one has several of."""
        torch_api.require("after_backward", "next_node_number", "view_base", "version")

        def hook(register: Callable[..., Any], function: Any) -> None:
            undo.push(add_hidden_hook(register, _EagerHook(function), with_kwargs=True))

        undo.push(self.end_step)
        graphs.watch_backward(undo, self._on_backward)
        self._owners, self._parameters = owners_of(self._layers), self._layers.parameters()
        root = self._layers.root
        hook(root.register_forward_pre_hook, self._on_model)
        for module in select(self._layers, self._owners, self._rules).modules:
            hook(module.register_forward_pre_hook, self._on_recompute)
            # It comes first, since another hook may replace the output.
            hook(partial(module.register_forward_hook, prepend=True), self._on_call)
        for module in root.modules():
            if isinstance(module, _BATCH_NORMS + _LAZY_BATCH_NORMS):
                hook(module.register_forward_pre_hook, self._on_batch_norm)
            elif is_time_first(module):
                hook(module.register_forward_pre_hook, self._on_time_first)

    def begin_step(self, step: Step) -> None:
        if not (rules := step.rules.by_kind.get(KIND)):
            return
        if self._parameters is not (parameters := self._layers.parameters()):
            self._parameters = parameters
            self._problems.note(_ADDED, added_parameters(self._layers, self._owners, self._rules))
        if (key := tuple(rules)) not in self._selections:
            self._selections[key] = select(self._layers, self._owners, rules)
        self._step = _Step(self._selections[key], torch_api.next_node_number())
        self._rows.begin_step(is_batch_first=not any(self._step.selected.modules.values()))
        for module in self._step.selected.modules:
            self._watch_parameters(self._step, module)

    def on_inputs(self, inputs: Any, has_same_rows: bool) -> None:
        """Learn the batch's size, from its ids if there are any."""
        if step := self._step:
            with self._computing(step, list(step.selected.parameters)):
                self._rows.note_batch(inputs, self._ids.count if self._ids else None)

    def end_step(self) -> None:
        """Remove the step's hooks, and let go of its tensors."""
        self._step = None
        self._gradients.clear(self._on_late)

    def report(self) -> None:
        """Warn of norms that are missing or may be wrong."""
        self._problems.warn()

    def _on_late(self) -> None:
        self._problems.note(_LATE, [ALL])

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
        if not (step := self._step):
            return
        if not in_backward():
            with self._computing(step, list(step.selected.parameters)):
                self._rows.note_arguments((args, kwargs))
        elif not recomputation():
            self._rows.note_call_in_backward()

    def _on_time_first(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        if self._step:
            self._rows.note_time_first(_first_argument(args, kwargs))

    def _on_batch_norm(self, module: Any, *_: object) -> None:
        uses_batch = module.training or module.running_mean is None
        if (step := self._step) and uses_batch and torch.is_grad_enabled():
            self._problems.note(_MIXED, step.calls)

    def _on_call(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        step = self._step
        if not step or module not in step.selected.modules:
            return
        names = self._watch_parameters(step, module)
        if not in_backward():
            step.calls.update(names.values())
        elif (checkpoint := recomputation()) is Recomputation.REFILLS_GRAPH:
            return
        elif checkpoint and graphs.is_older_than(step.first_node):
            self._on_late()
            return
        else:
            self._backward(step)  # Now, so that it ends with the outer pass and not the inner.
            if not checkpoint:
                step.run_in_backward.update(names.values())
        call = None
        region, _ = checkpoint_region()
        if torch.is_grad_enabled() and names:
            with self._computing(step, list(names.values())):
                x = _first_argument(args, kwargs)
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
        sizes, wanted = kind.leading_sizes(module, x), step.selected.modules[module]
        axis = self._rows.batch_axis(module, x, sizes, wanted, names.values())
        step.kept.note(x)
        return _Call(module, kind, names, axis)

    def _watch_parameters(self, step: _Step, module: nn.Module) -> dict[str, str]:
        """Hook a module's trainable parameters, which FSDP2 swaps for each call, and name them."""
        names = {}
        for attribute, name in self._owners[module].items():
            parameter = own_parameters(module).get(attribute)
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

    def _on_backward(self, graph: graphs.Graph) -> None:
        if self._step and not in_backward():  # One that raised was never ended.
            self._step.backward = None
        self._gradients.on_backward(graph)

    def _backward(self, step: _Step) -> BackwardPass:
        if step.backward is None:
            step.passes += 1
            step.backward = BackwardPass(partial(self._is_checked, step.passes))
            torch_api.after_backward(partial(self._end_backward, step))
        return step.backward

    def _is_checked(self, number: int, name: str) -> bool:
        """Each of a step's passes may have a loss of its own, and so has its own turns."""
        times = self._times_reached[number, name]
        return times in _FIRST_CHECKS or times % _CHECK_INTERVAL == 0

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
            with self._computing(step, [call.names["weight"]]), step.kept.in_use():
                call.keep(x := _first_argument(args, kwargs))
                step.kept.note(x)
                if call.gradient is not None:
                    self._add_weight_share(self._backward(step), call)

    @never_compiled
    def _on_gradient(self, step: _Step, call: _Call, gradient: Tensor | None) -> None:
        if gradient is None or not self._sink.is_open:
            return
        backward = self._backward(step)
        with self._computing(step, list(call.names.values())):
            step.kept.note(gradient)
            gradient = readable(gradient).movedim(call.axis, 0)
            if backward.batch_size is None:
                backward.batch_size = len(gradient)
                backward.scale = self._scale.of_backward(gradient)
            if len(gradient) != backward.batch_size:
                raise UnstorableError(NO_BATCH_AXIS)
            if name := call.names.get("bias"):
                backward.shares[name].append(call.type.bias(call.module, gradient))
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
            backward.check.allow_rounding(name, gradient, x if call.type.is_matmul else None)

    @never_compiled
    def _on_total(self, step: _Step, name: str, gradient: Tensor | None) -> None:
        """Take a parameter's own gradient. If all its calls are in, their memory can go now."""
        if gradient is None or not self._sink.is_open:
            return
        backward = self._backward(step)
        backward.reached[name] = gradient.numel()
        if graphs.in_inner_grad():  # The pass around it gives the parameter its real gradient.
            if name in step.run_in_backward:
                step.left_out.setdefault(name, _SOLVED)
        elif name not in step.left_out:
            shares = backward.shares.get(name, ())  # which stay alive while kernels may read them
            with self._computing(step, [name]), _without_autocast(gradient):
                step.kept.note(gradient)  # Under DDP, this hook may run on another CUDA stream.
                backward.check.add(name, readable(gradient))
                if len(shares) == step.calls[name] > 0:
                    with step.kept.in_use():
                        backward.reduce(name)

    @never_compiled
    def _end_backward(self, step: _Step) -> None:
        backward, step.backward = step.backward, None
        if not backward or not backward.reached:  # It was for other tensors, as in a penalty.
            return
        if refusal := self._rows.refusal:
            step.left_out.update(dict.fromkeys(backward.reached, refusal))
        with self._computing(step, list(backward.reached)), step.kept.in_use():
            for name in backward.reached:
                self._finish(step, backward, name)
            self._record(step, backward)
            if names := [name for name in backward.squares if backward.check.wants(name)]:
                self._problems.note_where(_OTHER_USES, names, backward.check.excesses(names))
        self._times_reached.update((step.passes, name) for name in backward.reached)
        step.recorded_passes += 1

    def _finish(self, step: _Step, backward: BackwardPass, name: str) -> None:
        """Compute the norms of a parameter that still has shares, or say why it has none."""
        if name in backward.shares and name not in step.left_out:
            with self._computing(step, [name]), _without_autocast(*step.watched.values()):
                backward.reduce(name)
        if name in step.left_out or name not in backward.squares:
            backward.squares.pop(name, None)
            reason = step.left_out.get(name) or self._why_not(name)
            self._problems.note(Problem(LEFT_OUT, reason), [name])

    def _why_not(self, name: str) -> str:
        known = (layer_type(module) for module, own in self._owners.items() if name in own.values())
        return _NOT_CALLED if any(known) else _UNKNOWN_TYPE

    def _record(self, step: _Step, backward: BackwardPass) -> None:
        for kind, name, rule, parameters in step.selected.streams:
            if (norms := backward.norms(parameters)) is not None:
                self._router.route(kind, name, rule).record(norms, 0, step.recorded_passes)


def _first_argument(args: Any, kwargs: Any) -> Any:
    return args[0] if args else next(iter(kwargs.values()), None)


@contextmanager
def _without_autocast(*tensors: Tensor) -> Iterator[None]:
    """Turn autocast off, in case the backward pass was started inside it."""
    with ExitStack() as stack:
        for device in {tensor.device.type for tensor in tensors}:
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield
