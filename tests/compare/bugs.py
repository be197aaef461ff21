"""Bugs to plant in training.py, each with the step and place where it must be found."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from tests.compare.training import LATE


class Bug(NamedTuple):
    plant: Callable
    step: int
    stream: str
    cause: str
    says: str = ""
    """A part of the sentence that explains it."""

    @property
    def is_in_a_layer(self):
        return self.stream.startswith("train/output")


def at(step, action):
    return lambda training: action(training) if training.step == step else None


def setting(layer, step=0, **attributes):
    return at(step, lambda training: vars(training.model.get_submodule(layer)).update(attributes))


def changing(layer, change, only_at=None):
    """Replace a layer's output y by change(x, y), in every step or in one."""

    def plant(training):
        module = training.model.get_submodule(layer)
        forward = module.forward

        def changed(x):
            return change(x, forward(x)) if only_at in (None, training.step) else forward(x)

        module.forward = changed

    return at(0, plant)


def in_optimizer(step, **settings):
    return at(step, lambda training: training.optimizer.param_groups[0].update(settings))


def in_weight(step, name, change):
    return at(step, lambda training: change(training.model.get_parameter(name).data))


def with_gradient_of(other, y):
    """Return y's values, with the backward pass of `other`."""
    return y.detach() + (other - other.detach())


def one_sample_times(factor, y):
    return torch.cat([y[:3], y[3:4] * factor, y[4:]])


def one_wrong_label(training):
    labels = training.batch["y"] = training.batch["y"].clone()
    labels[5, 2] ^= 1


def tanh_gelu(x):
    return functional.gelu(x, approximate="tanh")


def too_large_a_weight_gradient(training):
    training.model.blocks[1].up.weight.register_hook(lambda gradient: gradient * 1.01)


OUTPUT, GRADIENT, STATE = "train/output/", "train/output_grad/", "train/state_dict/"

BUGS = {
    "tanh GELU": Bug(
        setting("blocks.1.act", approximate="tanh"), 0, OUTPUT + "blocks.1.act", "forward"
    ),
    "tanh GELU, late": Bug(
        setting("blocks.0.act", LATE, approximate="tanh"), LATE, OUTPUT + "blocks.0.act", "forward"
    ),
    "LayerNorm's epsilon": Bug(
        setting("blocks.1.norm2", eps=1e-4), 0, OUTPUT + "blocks.1.norm2", "forward"
    ),
    "attention's scale, late": Bug(
        setting("blocks.1.attention", LATE, scale=0.35),
        *(LATE, OUTPUT + "blocks.1.attention.out", "forward"),
    ),
    "two tokens swapped": Bug(
        changing("blocks.0.down", lambda x, y: y[:, [1, 0, *range(2, y.shape[1])]]),
        *(0, OUTPUT + "blocks.0.down", "forward"),
    ),
    "a shift of 0.001 in one step": Bug(
        changing("blocks.0.down", lambda x, y: y + 0.001, only_at=2),
        *(2, OUTPUT + "blocks.0.down", "forward"),
    ),
    "one sample of one step, by 0.1%": Bug(
        changing("blocks.1.up", lambda x, y: one_sample_times(1.001, y), only_at=LATE),
        *(LATE, OUTPUT + "blocks.1.up", "forward", "in sample 3 of 8"),
    ),
    "tanh GELU in backward alone": Bug(
        changing("blocks.1.act", lambda x, y: with_gradient_of(tanh_gelu(x), y)),
        *(0, GRADIENT + "blocks.1.up", "backward", "backward pass of blocks.1.act"),
    ),
    "one sample's gradient in one step, by 1%": Bug(
        changing("blocks.0.act", lambda x, y: with_gradient_of(one_sample_times(1.01, y), y), LATE),
        *(LATE, GRADIENT + "blocks.0.up", "backward", "1.01 times"),
    ),
    "a weight's gradient, by 1%": Bug(
        at(LATE, too_large_a_weight_gradient),
        *(LATE, "train/param_grad/blocks.1.up.weight", "backward"),
    ),
    "one wrong label": Bug(at(LATE, one_wrong_label), LATE, "train/batch/y", "data", "sample 5"),
    "the learning rate, by 1%": Bug(
        in_optimizer(LATE, lr=1.01e-3), LATE + 1, STATE + "positions", "optimizer", "learning rate"
    ),
    "the optimizer's state is lost": Bug(
        at(LATE, lambda training: training.optimizer.state.clear()),
        *(LATE + 1, STATE + "positions", "weights"),
    ),
    "an initial weight, by 0.01%": Bug(
        in_weight(0, "blocks.0.up.weight", lambda weight: weight.mul_(1.0001)),
        *(0, STATE + "blocks.0.up.weight", "weights"),
    ),
    "one element of a weight, late": Bug(
        in_weight(LATE, "blocks.1.down.weight", lambda weight: weight[3, 5].add_(0.002)),
        *(LATE, STATE + "blocks.1.down.weight", "weights"),
    ),
}
