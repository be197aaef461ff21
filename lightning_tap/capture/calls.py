"""Numbering each layer's calls in a step: on any thread, in compiled graphs, under checkpoints.

Autograd numbers its nodes in the order that they are made. So the calls that a checkpoint or a
compiled graph ran are the first that came after its node, which is the current one in backward.
"""

import itertools
from collections import defaultdict
from threading import get_ident
from typing import NamedTuple

import torch

from lightning_tap._compat import torch_api
from lightning_tap._compat.autograd import current_node_number

# Only gradients need the numbers of nodes, and a session that wants gradients checks for them.
next_node_number = torch_api.next_node_number if torch_api.has("next_node_number") else int


class Site(NamedTuple):
    """A call in a compiled graph. The compiler may reorder its ops, so tracing has numbered it."""

    graph: int
    call: int
    """Counts the layer's calls within the graph. Negative if they are numbered as they run."""


_Call = tuple[int, int, int | None, bool]
"""The number of the next node, the thread, the call, and whether it was a recomputation."""
_GraphRun = tuple[list[int | None], set[tuple[int, str]]]
"""A layer's calls in one run of a compiled graph, and the ops of theirs that have run."""


class Calls:
    """The calls of all layers in one step. None stands for a call that can't be identified."""

    def __init__(self) -> None:
        self._numbers: dict[str, itertools.count[int]] = defaultdict(itertools.count)
        self._history: dict[str, list[_Call]] = defaultdict(list)
        self._open: dict[tuple[str, int], list[int | None]] = defaultdict(list)
        """By layer and thread, the calls that have begun and not yet ended."""
        self._at_sites: dict[tuple[str, Site], list[_Call]] = defaultdict(list)
        self._latest_runs: dict[tuple[str, int, int], _GraphRun] = {}
        self._replays: dict[tuple[str, int, int], itertools.count[int]] = defaultdict(
            itertools.count
        )
        self._nested: set[str] = set()

    def number(self, layer: str, side: str, is_recompute: bool) -> int | None:
        """Number the call whose "input" or "output" is at hand."""
        thread = get_ident()
        if self._open and side == "output" and (open_calls := self._open.get((layer, thread))):
            return open_calls.pop()
        call = self._original(layer) if is_recompute else next(self._numbers[layer])
        self._history[layer].append((next_node_number(), thread, call, is_recompute))
        if side == "input":
            self._open[layer, thread].append(call)
        return call

    def number_in_graph(self, layer: str, side: str, is_recompute: bool, site: Site) -> int | None:
        """As `number`, for an op of a compiled graph."""

        def number_at(site: Site, side: str) -> int | None:
            call = self.number(layer, side, is_recompute)
            entry = (next_node_number(), get_ident(), call, is_recompute)
            self._at_sites[layer, site].append(entry)
            return call

        if site.call < 0:
            return number_at(site, side)
        key, op = (layer, get_ident(), site.graph), (site.call, side)
        if key not in self._latest_runs or op in self._latest_runs[key][1]:
            self._latest_runs[key] = [], set()  # An op that comes again begins a new run.
        calls, ops = self._latest_runs[key]
        ops.add(op)
        while len(calls) <= site.call:  # also the earlier calls, whose ops may have yet to run
            calls.append(number_at(Site(site.graph, len(calls)), ""))
        return calls[site.call]

    def leave_open(self, layer: str, call: int | None) -> None:
        """Note that a call which began in a graph goes on outside it, or else that it has ended."""
        open_calls = self._open[layer, get_ident()]
        if call in open_calls:
            open_calls.remove(call)
        else:
            open_calls.append(call)

    def has_run(self, layer: str) -> bool:
        """Say whether any call of a layer has been numbered."""
        return layer in self._numbers

    def at_site(self, layer: str, site: Site) -> int | None:
        """In a compiled graph's backward, return the call that ran at a site in it."""
        later = _after_current_node(self._at_sites[layer, site])
        return later[0] if later else None

    def _original(self, layer: str) -> int | None:
        """Return the call that a reentrant checkpoint is running again."""
        history = self._history[layer]
        forward = [entry for entry in history if not entry[3]]
        if len(forward) < 2:
            return 0 if forward else None
        if layer in self._nested:
            return None
        # Each thread has its own numbers, and a GPU's backward runs on another thread.
        if get_ident() != forward[0][1] and not torch.is_grad_enabled():
            self._nested.add(layer)
        replay = next(self._replays[layer, torch_api.backward_pass_id(), current_node_number()])
        later = _after_current_node([e for e in history if not e[3] or e[1] == forward[0][1]])
        return later[replay] if replay < len(later) else None


def _after_current_node(history: list[_Call]) -> list[int | None]:
    """List the calls that came after the node that backward is in, if their numbers can say."""
    if len({thread for _, thread, _, is_recompute in history if not is_recompute}) > 1:
        return []
    node = current_node_number()
    return [call for next_node, _, call, _ in history if next_node > node]
