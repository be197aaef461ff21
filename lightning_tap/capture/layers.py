"""Naming a model's layers, and selecting them by pattern."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import methodcaller
from typing import Any

from torch import nn

from lightning_tap._compat import modules
from lightning_tap.errors import ConfigError, nearest
from lightning_tap.format.names import WRAPPERS, glob_regex, without_wrappers

ROOT = "self"

_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


class Layers:
    """A model's modules by dotted name, as if no wrapper were around any. The root's name is ""."""

    def __init__(self, model: nn.Module) -> None:
        self._parallel: list[str] = []
        self.root = self._unwrap(model, None)
        self.by_name = dict(self._walk(self.root, "", ()))
        self._modules: list[nn.Module] = []
        self._tables: list[Any] = []
        self._contents: object = None
        self._parameters: list[tuple[str, nn.Parameter]] = []

    def _unwrap(self, module: nn.Module, name: str | None) -> nn.Module:
        while True:
            if isinstance(module, _PARALLEL) or type(module).__name__ == "DeepSpeedEngine":
                if name:
                    self._parallel.append(f"{name}.")
                module = module.get_submodule("module")
            elif keys := [key for key in WRAPPERS if key in modules.children(module)]:
                module = modules.children(module)[keys[0]]
            else:
                return module

    def _walk(
        self, module: nn.Module, name: str, above: tuple[nn.Module, ...]
    ) -> Iterator[tuple[str, nn.Module]]:
        yield name, module
        above = (*above, module)
        for key, child in modules.children(module).items():
            if child is not None and not any(child is parent for parent in above):
                path = f"{name}.{key}" if name else key
                yield from self._walk(self._unwrap(child, path), path, above)

    def plain_key(self, key: str) -> str:
        """Take the wrappers out of a parameter's name or a state_dict key."""
        if "_" in key:
            key = without_wrappers(key)
        for prefix in self._parallel:
            if key.startswith(f"{prefix}module."):
                key = prefix + key.removeprefix(f"{prefix}module.")
        return key

    def parameters(self) -> list[tuple[str, nn.Parameter]]:
        """List the parameters as the optimizer sees them now, a tied one under each of its names.

        The same list is returned until a module or a parameter is added, renamed or replaced.
        """
        with modules.shards_in_place(self.root):
            if self._contents != self._table_contents():
                self._modules = list(self.root.modules())  # kept, so that their ids stay theirs
                self._tables = modules.tables(self._modules)
                named = self.root.named_parameters(remove_duplicate=False)
                self._parameters = [(self.plain_key(name), parameter) for name, parameter in named]
                self._contents = self._table_contents()
        return self._parameters

    def _table_contents(self) -> object:
        keys = chain.from_iterable(map(methodcaller("keys"), self._tables))
        values = chain.from_iterable(map(methodcaller("values"), self._tables))
        return list(keys), list(map(id, values))

    def match(self, pattern: str, key: str) -> list[str]:
        """Name the layers that a pattern matches; raise if there are none."""
        if pattern == ROOT or (pattern.lower() == ROOT and pattern not in self.by_name):
            return [""]
        if pattern.startswith("type:"):
            wanted = pattern.removeprefix("type:")
            found = [name for name, module in self.by_name.items() if wanted in _types(module)]
            choices = {f"type:{type(module).__name__}" for module in self.by_name.values()}
        else:
            regex = re.compile(pattern[3:] if pattern.startswith("re:") else glob_regex(pattern))
            found = [name for name in self.by_name if name and regex.fullmatch(name)]
            choices = {name or ROOT for name in self.by_name}
        if not found:
            # A LightningModule often holds the network under a name that users forget.
            deeper = [n for n in self.by_name if re.fullmatch(glob_regex(f"**.{pattern}"), n)]
            hint = f"; or write {'**.' + pattern!r}, which matches {deeper[0]!r}" if deeper else ""
            raise ConfigError(
                f"{key}={_quoted(pattern)} matches no layer of {type(self.root).__name__}. "
                f"The nearest are {nearest(pattern, sorted(choices), 5)}{hint}"
            )
        return found


@dataclass(frozen=True)
class LayerSelection:
    """The layers that one rule selects."""

    names: tuple[str, ...]
    included: frozenset[str]
    excluded: frozenset[str]
    patterns: tuple[str, ...]

    @classmethod
    def of(
        cls, layers: Layers, patterns: Sequence[str], exclude: Sequence[str]
    ) -> "LayerSelection":
        """Select layers, in the model's order."""
        matched = {name for pattern in patterns for name in layers.match(pattern, "layers")}
        excluded = {name for pattern in exclude for name in layers.match(pattern, "exclude")}
        if matched and matched <= excluded:
            raise ConfigError(
                f"exclude=[{', '.join(map(_quoted, exclude))}] removes all that "
                f"layers=[{', '.join(map(_quoted, patterns))}] matches: "
                "exclude less, or drop the rule"
            )
        names = tuple(name for name in layers.by_name if name in matched and name not in excluded)
        return cls(names, frozenset(names), frozenset(excluded), tuple(patterns))

    def callable_layers(self, layers: Layers) -> list[str]:
        """Name the layers that can be called, each once, however many names it has."""
        first_names: dict[int, str] = {}
        for name in self.names:
            module = layers.by_name[name]
            if modules.is_torchscript(module):
                raise ConfigError(
                    f"the layer {name or ROOT!r} is TorchScript, which takes no hooks: exclude it, "
                    "and record a layer around it"
                )
            is_container = isinstance(module, _CONTAINERS) and not _has_forward(module)
            if not is_container:
                first_names.setdefault(id(module), name)
        if not first_names:
            raise ConfigError(
                f"layers={_quoted(self.patterns[0])} is a container, which is never called: "
                f"write {self.names[0] + '.*'!r} for the layers in it"
            )
        return list(first_names.values())

    def covers(self, key: str) -> bool:
        """Say whether a parameter or buffer lies in a selected layer, and in no excluded one."""
        while key:
            key = key.rpartition(".")[0]
            if key in self.excluded or key in self.included:
                return key in self.included
        return False


def _quoted(pattern: str) -> str:
    """Quote a pattern as it was written. `repr` would double a regular expression's backslashes."""
    return f"'{pattern}'"


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _types(module: nn.Module) -> set[str]:
    classes = type(module).__mro__
    names = {c.__name__ for c in classes} | {f"{c.__module__}.{c.__name__}" for c in classes}
    of_torch = {c.__name__ for c in classes if c.__module__.startswith("torch.nn.")}
    return names | {f"{prefix}.{name}" for prefix in ("nn", "torch.nn") for name in of_torch}
