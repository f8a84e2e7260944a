"""The monitor and the averaged weights as callbacks of Hugging Face's Trainer."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

import torch

from nearone.integrations.averages import averaging_optimizers
from nearone.integrations.extras import needs_extra
from nearone.integrations.figures import for_logger
from nearone.integrations.owner import Level, MonitorOwner, RecordPath
from nearone.optim.base import Optimizer
from nearone.torch_internals import is_dtensor

with needs_extra("transformers"):
    from transformers import Trainer, TrainerCallback

STATE_FILE = "nearone_monitor.pt"
_NOT_METRICS = ("epoch", "_runtime", "_per_second", "_time")
AVERAGE_FOLDER = "averaged"


def _require_trainer(trainer: object, callback: str, arguments: str) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"{callback} takes the Trainer first, but got {trainer!r:.60}. Build the "
            f"Trainer, then call trainer.add_callback({callback}({arguments}))."
        )


def _wrap(trainer: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls of the trainer's method go to `wrapper(method, ...)`."""
    method = getattr(trainer, name)
    setattr(trainer, name, update_wrapper(partial(wrapper, method), method))


class MonitorCallback(MonitorOwner, TrainerCallback):
    """Monitors `train`, sends the figures to its loggers, and goes into its checkpoints.

    Add it with `trainer.add_callback(MonitorCallback(trainer, "runs/first"))`.

    Args:
        trainer: the Trainer, since events alone reach neither its loggers nor its checkpoints.
        path, level, window: as for `nearone.Monitor`.
    """

    def __init__(
        self,
        trainer: Trainer,
        path: RecordPath = None,
        *,
        level: Level = "basic",
        window: int = 500,
    ) -> None:
        _require_trainer(trainer, "MonitorCallback", "trainer, path")
        super().__init__(path, level, window)
        self._trainer = trainer
        self._resumed_from: str | None = None
        self._steps_before, self._accelerator = 0, None
        self._losses: list[torch.Tensor] = []
        self._norm: torch.Tensor | None = None
        # No event tells of a failure, names a checkpoint's folder, or follows a save on SIGTERM.
        _wrap(trainer, "train", self._train)
        # Trainer logs its loss only now and then, and a diagnosis needs each step's.
        _wrap(trainer, "training_step", self._training_step)
        _wrap(trainer, "_save_optimizer_and_scheduler", self._save)
        _wrap(trainer, "_load_optimizer_and_scheduler", self._load)

    def _train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._resumed_from = None
        try:
            return train(*args, **kwargs)
        except BaseException as error:
            self._close(error)
            raise

    def _training_step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._losses.append(loss := training_step(*args, **kwargs))
        return loss

    def _clip(self, clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        norm = clip(*args, **kwargs)
        self._norm = norm if self._trainer.args.max_grad_norm and not is_dtensor(norm) else None
        return norm

    def _save(self, save: Callable[[str], None], output_dir: str) -> None:
        save(output_dir)
        if self._watching:
            state = self._whole_state()  # on every rank, as it may be a collective
            if self._trainer.args.should_save:
                torch.save(state, Path(output_dir, STATE_FILE))

    def _load(self, load: Callable[[str | None], None], checkpoint: str | None) -> None:
        load(checkpoint)
        self._resumed_from = checkpoint

    def on_train_begin(self, *_: Any, **parts: Any) -> None:
        if not self._watching:  # `auto_find_batch_size` begins again, with the same optimizer
            self._watch(parts["optimizer"], parts["model"])
        if self._resumed_from and (file := Path(self._resumed_from, STATE_FILE)).exists():
            self.monitor.load_state_dict(torch.load(file, weights_only=True, mmap=True))
        if self._trainer.accelerator is not self._accelerator:
            self._accelerator = self._trainer.accelerator
            _wrap(self._accelerator, "clip_grad_norm_", self._clip)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._losses.clear()
        self._steps_before = self.monitor.steps

    def on_optimizer_step(self, *_: Any, **parts: Any) -> None:
        if self.monitor.steps != self._steps_before:
            self._log_step(self._losses, self._norm)
        else:  # Trainer would drop the gradients where the monitor cannot see the skip
            parts["optimizer"].zero_grad()

    def on_evaluate(self, *_: Any, **parts: Any) -> None:
        if self._watching:
            metrics = parts["metrics"].items()
            self._log_metrics({k: x for k, x in metrics if not k.endswith(_NOT_METRICS)})

    def on_log(self, *_: Any, **parts: Any) -> None:
        logs = parts["logs"]
        if "train_loss" in logs:  # the summary, before `load_best_model_at_end` moves the weights
            self._close()
        # An entry of its own, because the loggers have had `logs` by now.
        elif "loss" in logs and self._watching and (figures := for_logger(self._figures())):
            self._trainer.log(figures)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._close()


class AverageCallback(TrainerCallback):
    """Evaluates and saves the optimizer's averaged weights, and ends with them in the model.

    Each checkpoint has the training weights as usual, and the average in its folder `averaged`.
    Add it with `trainer.add_callback(AverageCallback(trainer))`.
    """

    def __init__(self, trainer: Trainer) -> None:
        _require_trainer(trainer, "AverageCallback", "trainer")
        self._trainer = trainer
        self._optimizer: Optimizer | None = None
        """Only during training."""
        # No event comes before an evaluation or names a checkpoint's folder.
        _wrap(trainer, "evaluate", self._on_average)
        _wrap(trainer, "predict", self._on_average)
        _wrap(trainer, "save_model", self._save_model)
        _wrap(trainer, "_load_best_model", self._load_best_model)

    def on_train_begin(self, *_: Any, **parts: Any) -> None:
        (self._optimizer,) = averaging_optimizers([parts["optimizer"]])

    def _on_average(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._optimizer.averaged() if self._optimizer else nullcontext():
            return method(*args, **kwargs)

    def _save_model(
        self, save: Callable[..., None], output_dir: str | None = None, _internal_call: bool = False
    ) -> None:
        if self._optimizer and _internal_call and output_dir:  # a checkpoint
            save(output_dir, _internal_call)
            output_dir = str(Path(output_dir, AVERAGE_FOLDER))
        self._on_average(save, output_dir, _internal_call)

    def _load_best_model(self, load: Callable[[], None]) -> None:
        """It is the average that was found best."""
        self.on_train_end()
        state = self._trainer.state
        best = state.best_model_checkpoint
        if (folder := Path(best, AVERAGE_FOLDER)).is_dir():
            state.best_model_checkpoint = str(folder)
        try:
            load()
        finally:
            state.best_model_checkpoint = best

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._optimizer:
            self._optimizer.keep_average()
            self._optimizer = None
