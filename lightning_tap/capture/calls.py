"""Numbering a layer's calls in a step: on any thread, in compiled graphs, and under checkpoints.

Autograd numbers its nodes in the order that they are made. So the calls that a checkpoint or a
compiled graph ran are the first that came after its node, which is the current one in backward.
"""

import itertools
from collections import Counter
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


class CallCounter:
    """The calls of one layer in one step. None stands for a call that can't be identified."""

    __slots__ = ("_graphs", "_history", "_is_nested", "_numbers", "_open", "_replays")

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._history: list[_Call] = []
        self._open: dict[int, list[int | None]] = {}
        """For each thread, the calls that have begun and not yet ended."""
        self._graphs: _GraphCalls | None = None
        self._replays: Counter[tuple[int, int]] | None = None
        self._is_nested = False

    def number(self, side: str, is_recompute: bool) -> int | None:
        """Number the call whose "input" or "output" is at hand."""
        thread = get_ident()
        if side == "output" and (open_calls := self._open.get(thread)):
            return open_calls.pop()
        call = self._original() if is_recompute else next(self._numbers)
        self._history.append((next_node_number(), thread, call, is_recompute))
        if side == "input":
            self._open.setdefault(thread, []).append(call)
        return call

    def number_in_graph(self, site: Site, side: str, is_recompute: bool) -> int | None:
        """As `number`, for an op of a compiled graph."""
        graphs = self._graphs = self._graphs or _GraphCalls()
        if site.call < 0:
            return graphs.note(site, self.number(side, is_recompute), is_recompute)
        calls = graphs.run_of(site, side)
        while len(calls) <= site.call:  # also the earlier calls, whose ops may have yet to run
            call = self.number("", is_recompute)
            calls.append(graphs.note(Site(site.graph, len(calls)), call, is_recompute))
        return calls[site.call]

    def leave_open(self, call: int | None) -> None:
        """Note that a call which began in a graph goes on outside it, or else that it has ended."""
        open_calls = self._open.setdefault(get_ident(), [])
        if call in open_calls:
            open_calls.remove(call)
        else:
            open_calls.append(call)

    def at_site(self, site: Site) -> int | None:
        """In a compiled graph's backward, return the call that ran at a site in it."""
        later = _after_current_node(self._graphs.history.get(site, []) if self._graphs else [])
        return later[0] if later else None

    def _original(self) -> int | None:
        """Return the call that a reentrant checkpoint is running again."""
        forward = [entry for entry in self._history if not entry[3]]
        if len(forward) < 2:
            return 0 if forward else None
        if self._is_nested:
            return None
        # Each thread has its own numbers, and a GPU's backward runs on another thread.
        self._is_nested = get_ident() != forward[0][1] and not torch.is_grad_enabled()
        self._replays = self._replays or Counter()
        key = (torch_api.backward_pass_id(), current_node_number())
        self._replays[key] += 1
        later = _after_current_node([e for e in self._history if not e[3] or e[1] == forward[0][1]])
        return later[self._replays[key] - 1] if len(later) >= self._replays[key] else None


class _GraphCalls:
    """The runs of compiled graphs that called one layer in one step."""

    def __init__(self) -> None:
        self.history: dict[Site, list[_Call]] = {}
        self._latest: dict[tuple[int, int], tuple[list[int | None], set[tuple[int, str]]]] = {}

    def note(self, site: Site, call: int | None, is_recompute: bool) -> int | None:
        entry = (next_node_number(), get_ident(), call, is_recompute)
        self.history.setdefault(site, []).append(entry)
        return call

    def run_of(self, site: Site, side: str) -> list[int | None]:
        """Return the calls of the run that an op is in. One that comes again begins a new run."""
        key, op = (get_ident(), site.graph), (site.call, side)
        if key not in self._latest or op in self._latest[key][1]:
            self._latest[key] = [], set()
        calls, ops = self._latest[key]
        ops.add(op)
        return calls


def _after_current_node(history: list[_Call]) -> list[int | None]:
    """List the calls that came after the node that backward is in, if their numbers can say."""
    if len({thread for _, thread, _, is_recompute in history if not is_recompute}) > 1:
        return []
    node = current_node_number()
    return [call for next_node, _, call, _ in history if next_node > node]
