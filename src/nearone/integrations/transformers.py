"""The monitor as a callback of Hugging Face's Trainer."""

from collections.abc import Callable
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

import torch

from nearone.integrations.extras import needs_extra
from nearone.integrations.figures import for_logger
from nearone.integrations.owner import Level, MonitorOwner, RecordPath

with needs_extra("transformers"):
    from transformers import Trainer, TrainerCallback

STATE_FILE = "nearone_monitor.pt"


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
        if not isinstance(trainer, Trainer):
            raise TypeError(
                f"MonitorCallback takes the Trainer first, but got {trainer!r:.60}. Build the "
                "Trainer, then call trainer.add_callback(MonitorCallback(trainer, path))."
            )
        super().__init__(path, level, window)
        self._trainer = trainer
        self._resumed_from: str | None = None
        self._steps_before = 0
        # No event tells of a failure, names a checkpoint's folder, or follows a save on SIGTERM.
        self._wrap("train", self._train)
        self._wrap("_save_optimizer_and_scheduler", self._save)
        self._wrap("_load_optimizer_and_scheduler", self._load)

    def _wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        method = getattr(self._trainer, name)
        setattr(self._trainer, name, update_wrapper(partial(wrapper, method), method))

    def _train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._resumed_from = None
        try:
            return train(*args, **kwargs)
        except BaseException as error:
            self._close(error)
            raise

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

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._steps_before = self.monitor.steps

    def on_log(self, *_: Any, **parts: Any) -> None:
        logs = parts["logs"]
        if "train_loss" in logs:  # the summary, before `load_best_model_at_end` moves the weights
            self._close()
        elif "loss" in logs and self._watching:
            if self.monitor.steps > self._steps_before:  # a skipped step has no row
                self.monitor.log(loss=logs["loss"])
            # An entry of its own, because the loggers have had `logs` by now.
            if figures := for_logger(self.monitor.figures()):
                self._trainer.log(figures)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._close()
