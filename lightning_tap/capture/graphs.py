"""The consumers of each tensor, in the graph of the backward pass that is running."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from lightning_tap._compat.autograd import REMADE_VIEW, WRITE_THROUGH_VIEW, current_node_number
from lightning_tap._compat.patching import patch_backward
from lightning_tap._compat.undo import UndoStack


class Edge(NamedTuple):
    """A tensor in a graph: the node that made it, and which of its outputs it is.

    A node is known by the id of its `metadata`, which can be kept without keeping the node.
    """

    node: int
    output: int


class _Use(NamedTuple):
    """A node that takes a tensor as one of its inputs."""

    node: int
    name: str
    slot: int


class Graph:
    """The graph under the roots of one backward pass. It is walked only if someone asks."""

    def __init__(self, roots: Sequence[Any], accumulates: bool) -> None:
        self.started_in = current_node_number()
        """For a checkpoint's pass, the number of its node in the pass around it."""
        self.accumulates = accumulates
        """False for `autograd.grad`, which returns its gradients and adds to no `.grad`."""
        self._roots = roots
        self._source: dict[int, Edge] = {}
        self._nodes: dict[int, Any] = {}

    @cached_property
    def _uses(self) -> dict[Edge, list[_Use]]:
        uses: dict[Edge, list[_Use]] = defaultdict(list)
        to_visit = []
        for root in self._roots:
            node = root.grad_fn if isinstance(root, torch.Tensor) else root.node
            if node is not None:
                uses[Edge(id(node.metadata), root.output_nr)].append(_Use(0, "backward", 1))
                to_visit.append(node)
        while to_visit:
            node = to_visit.pop()
            if (number := id(node.metadata)) in self._nodes:
                continue
            self._nodes[number] = node
            for slot, (source, output) in enumerate(node.next_functions):
                if source is not None:
                    edge = Edge(id(source.metadata), output)
                    uses[edge].append(_Use(number, node.name(), slot))
                    self._source.setdefault(number, edge)
                    to_visit.append(source)
        return dict(uses)

    def __contains__(self, edge: Edge) -> bool:
        return edge in self._uses

    def node(self, edge: Edge) -> Any:
        """Return the node that made a tensor, or None if this pass does not reach the tensor."""
        return self._nodes[edge.node] if edge in self else None

    def is_bypassed(self, base: Edge, changes: int) -> bool:
        """Say whether a view's gradient may reach its base by a way that came with a change."""
        uses = self._uses.get(base, [])
        if any(use.name == WRITE_THROUGH_VIEW and use.slot == 0 for use in uses):
            return True
        # The base itself was changed. That matters only if a view was used again afterwards.
        for _ in range(changes):
            changed = [Edge(use.node, 0) for use in uses if use.slot == 0]
            uses = [use for edge in changed for use in self._uses.get(edge, ())]
            if any(use.name in (REMADE_VIEW, WRITE_THROUGH_VIEW) for use in uses):
                return True
        return False

    def feeds_only(self, base: Edge, view: Edge) -> bool:
        """Say whether the base's consumers are just the view and one write through a view."""
        uses, chain = self._uses, list[Edge]()
        while view != base and view.node in self._source:
            chain.append(view)
            view = self._source[view.node]
        on_the_way = {edge.node for edge in chain}
        others = [
            (edge, use.name, use.slot)
            for edge in (base, *chain[1:])
            for use in uses[edge]
            if use.node not in on_the_way
        ]
        return others == [(base, WRITE_THROUGH_VIEW, 0)]


_running: list[Graph] = []
_listeners: set[Callable[[Graph], None]] = set()


def watch_backward(undo: UndoStack, on_start: Callable[[Graph], None]) -> None:
    """Note where each backward pass starts, which autograd doesn't tell a hook."""
    undo.push(lambda: _listeners.discard(on_start))
    _listeners.add(on_start)
    patch_backward(undo, _run_backward)


def _run_backward(run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
    graph = Graph(roots, kwargs.get("accumulate_grad", True))
    try:
        _running.append(graph)
        for on_start in list(_listeners):
            on_start(graph)
        return run(roots, *args, **kwargs)
    finally:
        if graph in _running:
            _running.remove(graph)


def running_graph(edge: Edge) -> Graph | None:
    """Return the innermost running graph that has an edge, since checkpoints nest passes."""
    return next((graph for graph in _running[::-1] if edge in graph), None)


def adds_to_grad() -> bool:
    """Say whether the outermost pass is a call of `backward`, and not of `autograd.grad`."""
    return any(graph.accumulates for graph in _running[:1])


def in_inner_grad() -> bool:
    """Say whether this pass is a call of `autograd.grad` from within another backward pass."""
    return any(graph.started_in != -1 and not graph.accumulates for graph in _running[-1:])


def is_older_than(node: int) -> bool:
    """In backward, say whether the work at hand was put in the graph before a node's number.

    The outermost pass is asked, since the nodes of the others are numbered by autograd's threads.
    """
    return 0 <= (_running[1].started_in if len(_running) > 1 else current_node_number()) < node
