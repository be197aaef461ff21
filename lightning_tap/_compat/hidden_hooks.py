"""Module hooks that a copy, a pickle and TorchScript don't get.

All three read a module's tables of hooks, and no hook can take itself out of those. So while a
table holds one of ours, it has two methods of its own that leave ours out. The table itself must
stay the same object, since the handles of other hooks refer to it. Calling a module uses neither
of the two.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch.utils.hooks import RemovableHandle


class _Filter:
    """Leaves some keys out of a table's `values`, which TorchScript reads, and of its copies."""

    def __init__(self, table: "OrderedDict[int, Any]") -> None:
        self.hidden: set[int] = set()
        self._table = table

    def _items(self) -> list[tuple[int, Any]]:
        return [item for item in self._table.items() if item[0] not in self.hidden]

    def values(self) -> list[Any]:
        return [hook for _, hook in self._items()]

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self._items())


def add_hidden_hook(
    register: Callable[..., RemovableHandle], hook: Callable[..., None], **options: bool
) -> Callable[[], None]:
    """Hook a module with one of its `register_forward…` methods. Return what removes the hook."""
    handle = register(hook, **options)
    references = (handle.hooks_dict_ref, *handle.extra_dict_ref)
    tables: list[Any] = [table for each in references if handle.id in ((table := each()) or ())]
    for table in tables:
        own = vars(table).setdefault("_tap_filter", _Filter(table))
        own.hidden.add(handle.id)
        vars(table).update(values=own.values, __reduce_ex__=own.reduce)

    def remove() -> None:
        handle.remove()
        while tables:
            attributes = vars(tables.pop())
            attributes["_tap_filter"].hidden.discard(handle.id)
            if not attributes["_tap_filter"].hidden:
                del attributes["_tap_filter"], attributes["values"], attributes["__reduce_ex__"]

    return remove
