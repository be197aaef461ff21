"""The state of all global random generators: torch's, Python's and NumPy's."""

import random
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn


def accelerators_of(model: nn.Module) -> list[torch.device]:
    """List the devices, other than the CPU, whose generators a model may draw from."""
    devices = dict.fromkeys(parameter.device for parameter in model.parameters())
    return [device for device in devices if device.type not in ("cpu", "meta")]


def get_states(accelerators: Iterable[torch.device]) -> dict[str, Any]:
    """Return the states as plain values, which can be compared and stored as tagged JSON."""
    version, words, gaussian = random.getstate()
    numpy: dict[str, Any] = dict(np.random.get_state(legacy=False))
    numpy["state"] = {
        key: (value.dtype.str, value.tobytes()) if isinstance(value, np.ndarray) else value
        for key, value in numpy["state"].items()
    }
    of_torch = {"cpu": torch.get_rng_state()}
    for device in accelerators:
        of_torch[str(device)] = torch.get_device_module(device).get_rng_state(device)
    return {
        "torch": {name: state.cpu().numpy().tobytes() for name, state in of_torch.items()},
        "python": (version, array("I", words).tobytes(), gaussian),
        "numpy": numpy,
    }


def set_states(states: Mapping[str, Any], accelerators: Iterable[torch.device]) -> None:
    """Undo `get_states`. The accelerators are paired in order, so `cuda:3` can go to `cuda:0`."""
    version, words, gaussian = states["python"]
    random.setstate((version, tuple(array("I", words)), gaussian))
    inner = {
        key: np.frombuffer(value[1], value[0]) if isinstance(value, tuple) else value
        for key, value in states["numpy"]["state"].items()
    }
    np.random.set_state({**states["numpy"], "state": inner})
    of_torch = {
        name: torch.frombuffer(bytearray(raw), dtype=torch.uint8)
        for name, raw in states["torch"].items()
    }
    torch.set_rng_state(of_torch.pop("cpu"))
    for device, (name, state) in zip(accelerators, of_torch.items(), strict=False):
        if name.partition(":")[0] == device.type:
            torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def forked(model: nn.Module) -> Iterator[None]:
    """Put all generators back after the block, so that it can't change what training draws."""
    accelerators = accelerators_of(model)
    before = get_states(accelerators)
    try:
        yield
    finally:
        set_states(before, accelerators)
