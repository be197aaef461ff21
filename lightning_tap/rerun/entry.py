"""`rerun`: choosing the loop that trains the steps, and what is left when it ends or fails."""

import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from torch import nn

from lightning_tap.capture import generators
from lightning_tap.capture.layers import Layers
from lightning_tap.config.arguments import several
from lightning_tap.config.settings import tap_settings
from lightning_tap.config.values import plain_word
from lightning_tap.errors import ConfigError, TapError, warn
from lightning_tap.read.progress_bar import progress_bar
from lightning_tap.read.reader import RunReader
from lightning_tap.rerun.guide import Rerun
from lightning_tap.store import Store, open_store
from lightning_tap.write.deletion import delete_run
from lightning_tap.write.ranks import Ranks

_COLLATE = (
    "A rerun's batch comes from run.batch, in tuples, lists, dictionaries and namespaces. If the "
    "step needs a class of your own, rebuild that with collate="
)


def rerun(
    reader: RunReader,
    model: Any,
    steps: int | Iterable[int] | None,
    settings: Mapping[str, Any],
    objects: Mapping[str, Any],
    collate: Callable[[Any], Any] | None,
    tolerance: float | None,
    progress: bool,
) -> Store:
    """See `Run.rerun`. `objects` has the arguments that only one kind of loop takes."""
    settings = _without_logging(settings)
    target = _checked_target(reader, settings)
    if not (tolerance is None or (isinstance(tolerance, int | float) and tolerance >= 0)):
        raise ConfigError(f"tolerance={tolerance!r}: write a relative difference, such as 0.01")
    train, is_transformers = _loop_for(model, objects)
    guide = Rerun(reader, steps, is_transformers, collate, tolerance)
    is_shown = progress and not settings.get("quiet") and Ranks.detect().rank == 0
    with (
        generators.forked(model.model if is_transformers else model),
        progress_bar("Rerunning", len(guide.steps), is_shown, in_bytes=False) as advance,
    ):
        guide.on_step_done = advance
        try:
            train(guide, settings=settings)
            if not guide.is_finished:
                raise TapError(f"The trainer stopped at step {guide.step.number}, before the last")
        except Exception as error:
            if isinstance(error, AttributeError | TypeError) and guide.has_begun and not collate:
                error.add_note(_COLLATE)
            _discard(guide, target)
            raise
        finally:
            guide.undo.close()
    guide.ranks.barrier()
    if guide.largest and guide.ranks.rank == 0:
        warn(
            f"{target.path} is approximate: a {guide.largest.what} differs from the recorded one "
            f"by {guide.largest.size:.1e} of its size, the most in these steps"
            + (f". That is rounding, since {guide.why_not_exact}" if tolerance is None else "")
        )
    return target


def _loop_for(model: Any, objects: Mapping[str, Any]) -> tuple[Callable[..., None], bool]:
    """Return the function that trains this kind of model, and whether it is for transformers."""
    given = {key: value for key, value in objects.items() if value is not None}
    transformers = sys.modules.get("transformers.trainer")
    if transformers and isinstance(model, transformers.Trainer):
        from lightning_tap.rerun.transformers_trainer import rerun_trainer

        _refuse_others(given, (), "a Trainer of transformers, which has all that it needs")
        return partial(rerun_trainer, trainer=model), True
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"rerun was given a {type(model).__name__}: give a LightningModule, a Trainer of "
            "transformers, or a module together with train_step="
        )
    if "train_step" in given:
        from lightning_tap.rerun.own_loop import rerun_loop

        _refuse_others(given, ("train_step", "optimizers", "schedulers", "scaler"), "train_step")
        if not callable(given["train_step"]):
            raise ConfigError("train_step is not a function: give one that takes a batch")
        return partial(rerun_loop, model=model, **given), False
    from lightning_tap.rerun.lightning_trainer import rerun_module
    from lightning_tap.taps.lightning.plan import package_of

    if not (package := package_of(Layers(model).root)):
        raise ConfigError(
            f"a {type(model).__name__} has no training step: give its Trainer, or write "
            "rerun(model, train_step=f, optimizers=optimizer, ...), where f(batch) trains one step "
            "and returns the loss"
        )
    _refuse_others(given, ("callbacks", "datamodule", "trainer_options"), "a LightningModule")
    return partial(
        rerun_module,
        model=model,
        package=package,
        callbacks=several(given.get("callbacks")),
        datamodule=given.get("datamodule"),
        options=given.get("trainer_options"),
    ), False


def _refuse_others(given: Mapping[str, Any], allowed: Iterable[str], case: str) -> None:
    if others := sorted(given.keys() - set(allowed)):
        raise ConfigError(f"{others[0]} does not go with {case}: leave it out")


def _without_logging(keys: Any) -> Any:
    """Drop `log` from settings and their rules, so that those of training can be used again."""
    if isinstance(keys, list | tuple):
        return list(map(_without_logging, keys))
    if not isinstance(keys, Mapping):
        return keys
    return {
        key: _without_logging(value) if key == "rules" else value
        for key, value in keys.items()
        if plain_word(str(key)) != "log"
    }


def _checked_target(reader: RunReader, keys: Mapping[str, Any]) -> Store:
    settings = tap_settings(keys)
    if not settings.path:
        raise ConfigError("path is missing: write rerun(model, path='detail.zarr', ...)")
    if not settings.rules:
        raise ConfigError("rerun has nothing to record: add, say, layers='**', record='output'")
    if settings.mode == "append":
        raise ConfigError("mode='append': a rerun makes a run of its own, so choose a new path")
    target = open_store(settings.path, settings.storage_options)
    if target.lies_in(reader.store) or reader.store.lies_in(target):
        raise ConfigError(f"{target.path} overlaps the run that is rerun: choose a path beside it")
    return target


def _discard(guide: Rerun, target: Store) -> None:
    """Delete the new run if it can't be trusted, or has nothing that is worth keeping."""
    if guide.has_diverged:  # all ranks come here
        guide.ranks.barrier()
        if guide.ranks.rank == 0:
            delete_run(target)
        guide.ranks.barrier()
    elif guide.has_opened and not guide.has_records and guide.world_size == 1:
        delete_run(target)
