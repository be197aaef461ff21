"""Having a Trainer call the tap first or last, whatever its position among the callbacks."""

from collections.abc import Callable
from typing import Any

from lightning_tap._compat import lightning_api
from lightning_tap.taps.recording import Recording

_HOOKS_TO_GET_FIRST = ("_batch_start", "_batch_end", "on_before_optimizer_step")
_OWN_MODULES = ("lightning.", "pytorch_lightning.", "lightning_tap.")
_CLOSING_HOOKS = {
    "train": "on_train_end",
    "val": "on_validation_end",
    "test": "on_test_end",
    "predict": "on_predict_end",
}


def reorder_callbacks(trainer: Any, tap: object, recording: Recording) -> None:
    """Until the recording closes, put the tap first around a batch, and last at the loop's end."""
    closing_hook = _CLOSING_HOOKS[recording.stages[0]]

    def around(run: Callable[..., None], caller: Any, hook: str, *args: Any, **kwargs: Any) -> None:
        is_last = hook == closing_hook
        if caller is not trainer or not (is_last or hook.endswith(_HOOKS_TO_GET_FIRST)):
            return run(caller, hook, *args, **kwargs)
        callbacks = trainer.callbacks
        index = next((i for i, each in enumerate(callbacks) if each is tap), None)
        if index is None:  # another callback passes the hooks on to it
            run(trainer, hook, *args, **kwargs)
        else:
            if is_last and _has_users_hook(callbacks[index + 1 :], hook):  # it may read the run
                recording.writer.flush()
                trainer.strategy.barrier()
            try:
                _move(callbacks, tap, len(callbacks) if is_last else 0)
                run(trainer, hook, *args, **kwargs)
            finally:
                _move(callbacks, tap, index)
        return recording.session.watch_layers(True)

    lightning_api.patch_callback_hooks(recording.undo, around)


def _has_users_hook(callbacks: list[Any], hook: str) -> bool:
    methods = (getattr(callback, hook) for callback in callbacks)
    return not all(getattr(each, "__module__", "").startswith(_OWN_MODULES) for each in methods)


def _move(callbacks: list[Any], tap: object, index: int) -> None:
    others = [each for each in callbacks if each is not tap]
    callbacks[:] = [*others[:index], tap, *others[index:]]
