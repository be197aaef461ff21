"""The `reduce` key, from text or a callable to a value that says what to compute."""

import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

OVER_AXES = ("mean", "sum", "std", "min", "max", "norm")
SUMMARIES = ("stats", "moments")
FINGERPRINT = "fingerprint"

_FORMS = (
    "write 'stats', 'moments' or 'fingerprint'; one of mean, sum, std, min, max and norm with its "
    "axes, as in 'mean:2,3'; 'index:1=0' or 'index:1=-8:'; or a function's import path, as in "
    "'my_module.pool'"
)
_NUMBER = r"-?[0-9]+"
_AXES = re.compile(rf"{_NUMBER}(,{_NUMBER})*")
_INDEX = re.compile(rf"({_NUMBER})=(?:({_NUMBER})|({_NUMBER})?:({_NUMBER})?(?::([1-9][0-9]*)?)?)")


@dataclass(frozen=True)
class Reduction:
    """A reduction. `name` is the suffix of its streams' names, and `text` is stored in the run."""

    name: str
    text: str
    axes: tuple[int, ...] | None = None
    """The axes that it works along; None for all."""
    index: int | slice | None = None
    function: Callable[[Any], Any] | None = None
    several: "tuple[Reduction, ...]" = ()
    """Those of a list. A plan makes a rule of each, so nothing else meets this."""
    label: str = field(default="", compare=False)
    """Ends the stream's name in place of `name`, where another reduction has that too."""

    @property
    def full_name(self) -> str:
        """The name with the axes, as in mean_2_3. A function has none."""
        return self.name if self.function else re.sub("[:,=]", "_", self.text)

    def __repr__(self) -> str:
        return repr(self.text)

    @property
    def is_summary(self) -> bool:
        """Whether this is `stats` or `moments`, which give a float32 vector with named entries."""
        return self.text in SUMMARIES

    @property
    def is_fingerprint(self) -> bool:
        """Whether this is `fingerprint`, which gives a short vector for each sample."""
        return self.text == FINGERPRINT

    def dropped(self, ndim: int) -> set[int]:
        """Return the axes of a tensor that its reduction lacks. A function's are unknown."""
        if self.function or isinstance(self.index, slice):
            return set()
        return set(range(ndim)) if self.axes is None else {a % max(1, ndim) for a in self.axes}


def _reductions(value: object) -> Reduction:
    if not isinstance(value, list | tuple):
        return _reduction(value)
    several: list[Reduction] = []
    for each in map(_reduction, value):
        if each not in several:
            several.append(each)
    if not several:
        raise ValueError("give at least one reduction, or leave the key out")
    if len(several) == 1:
        return several[0]
    return Reduction("", ", ".join(each.text for each in several), several=tuple(several))


def _reduction(value: object) -> Reduction:
    if isinstance(value, Reduction):
        return value
    if callable(value):
        return _of_function(value)
    if not isinstance(value, str):
        raise ValueError(_FORMS)
    word, colon, rest = "".join(value.split()).partition(":")
    name = word.lower()
    if name in (*SUMMARIES, FINGERPRINT, *OVER_AXES) and not colon:
        return Reduction(name, name)
    if name in OVER_AXES and _AXES.fullmatch(rest):
        axes = tuple(map(int, rest.split(",")))
        if len(set(axes)) < len(axes):
            raise ValueError("name each axis once")
        return Reduction(name, f"{name}:{','.join(map(str, axes))}", axes)
    if name == "index" and (found := _INDEX.fullmatch(rest)):
        axis, position, *ends = (None if text is None else int(text) for text in found.groups())
        index = slice(*ends) if position is None else position
        return Reduction(name, f"index:{rest}", (axis or 0,), index)
    if name in ("stats", "index", *OVER_AXES) or not re.fullmatch(r"[\w.]+[.:][\w.]+", value):
        raise ValueError(_FORMS)
    try:
        function = pkgutil.resolve_name(value)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"it can't be imported ({error}): {_FORMS}") from None
    if not callable(function):
        raise ValueError(f"that is a {type(function).__name__}: name a function")
    return _of_function(function)


def _of_function(function: Callable[[Any], Any]) -> Reduction:
    named: Any = getattr(function, "func", function)  # of a partial
    named = named if hasattr(named, "__name__") else type(named)
    name = named.__name__.strip("<>")
    text = f"{getattr(named, '__module__', None) or 'torch'}.{name}"
    # A reader takes a stream that ends in @stats for the built-in kind.
    return Reduction("stats_" if name == "stats" else name, text, function=function)


_ONE = {"type": "string", "examples": ["moments", "stats", "mean:2,3", "index:1=-8:"]}

Reduce = Annotated[
    Reduction,
    PlainValidator(_reductions),
    PlainSerializer(lambda how: [each.text for each in how.several] or how.text),
    WithJsonSchema({"anyOf": [_ONE, {"type": "array", "items": _ONE, "minItems": 1}]}),
]
