"""The monitor and the averaged weights as callbacks of Lightning's Trainer."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer

from nearone.integrations.averages import averaging_optimizers
from nearone.integrations.extras import needs_extra
from nearone.integrations.figures import PREFIX, for_logger
from nearone.integrations.owner import Level, MonitorOwner, RecordPath
from nearone.optim import base
from nearone.torch_internals import is_dtensor

with needs_extra("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer

TRAINING_WEIGHTS = "training_state_dict"


class MonitorCallback(MonitorOwner, Callback):
    """Monitors `fit`, sends the figures to its loggers, and goes into its checkpoints.

    Args:
        path, level, window: as for `nearone.Monitor`.
        optimizer: which of several optimizers to watch, counted from 0. Each takes a callback and
            a path of its own.
        loss: the entry of `training_step`'s result to record as the loss.
    """

    def __init__(
        self,
        path: RecordPath = None,
        *,
        level: Level = "basic",
        window: int = 500,
        optimizer: int | None = None,
        loss: str = "loss",
    ) -> None:
        super().__init__(path, level, window)
        self._index, self._loss_name = optimizer, loss
        self._prefix = PREFIX if optimizer is None else f"{PREFIX}/{optimizer}"
        self._loaded: dict[str, Any] = {}

    @property
    def state_key(self) -> str:
        return f"nearone.MonitorCallback/{self._index or 0}"

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or (self._whole_state() if self._monitor else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._watching and state_dict:  # as after a rate finder
            self.monitor.load_state_dict(state_dict)
        else:  # there is no optimizer yet
            self._loaded = state_dict

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loaded = {}  # `validate` and `test` load checkpoints too, which `fit` must not resume

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._optimizer = self._chosen(trainer.optimizers)
        self._watch(self._optimizer, pl_module)
        if self._loaded:
            self.monitor.load_state_dict(self._loaded)
            self._loaded = {}
        self._start_step()

    def _chosen(self, optimizers: list[Optimizer]) -> Optimizer:
        index = 0 if self._index is None and len(optimizers) == 1 else self._index
        if not isinstance(index, int) or index not in range(len(optimizers)):
            raise ValueError(
                f"MonitorCallback has optimizer={self._index!r}, but configure_optimizers gave "
                f"{len(optimizers)}. Say which one to watch by its number, as in "
                "MonitorCallback(path, optimizer=0), and add a callback for each."
            )
        return optimizers[index]

    def _start_step(self) -> None:
        self._losses: list[Tensor | float] = []
        self._norm: Tensor | None = None
        self._steps_before, self._step_was_tried = self.monitor.steps, False

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if optimizer is not self._optimizer:
            return
        self._step_was_tried = True
        if trainer.gradient_clip_val:  # Lightning clips next, and keeps no norm
            gradients = (p.grad for group in optimizer.param_groups for p in group["params"])
            dense = [g for g in gradients if g is not None and not g.is_sparse]
            if not any(map(is_dtensor, dense)):  # whose norm would be a collective
                self._norm = get_total_norm(dense)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._metrics_before = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watching:
            metrics, before = trainer.callback_metrics, self._metrics_before
            self._log_metrics({k: x for k, x in metrics.items() if x is not before.get(k)})

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._record_loss(outputs or {}, trainer.accumulate_grad_batches)
        # The timing and the axis of `self.log`, which would need the figures at every step.
        loop = trainer.fit_loop
        due = trainer._logger_connector.should_update_logs and not loop._should_accumulate()
        if due and trainer.loggers and (figures := for_logger(self._figures(), self._prefix)):
            for logger in trainer.loggers:
                logger.log_metrics(figures, step=loop.epoch_loop._batches_that_stepped)

    def _record_loss(self, outputs: dict[str, Any], accumulated: int) -> None:
        if (loss := outputs.get(self._loss_name)) is not None:
            loss = loss.detach() if isinstance(loss, Tensor) else loss
            # Lightning has divided this one entry by the number of batches in a step.
            self._losses.append(loss * accumulated if self._loss_name == "loss" else loss)
        stepped = self.monitor.steps != self._steps_before
        if stepped:
            self._log_step([loss / len(self._losses) for loss in self._losses], self._norm)
        if stepped or self._step_was_tried:  # a skipped step's batches belong to no row
            self._start_step()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._close(exception)


def _copied(weights: dict[str, Any]) -> dict[str, Any]:
    """To the CPU, keeping the modules' versions, which a `state_dict` has as an attribute."""
    for name, value in weights.items():
        if isinstance(value, Tensor):
            weights[name] = value.to("cpu", copy=True)
    return weights


class AverageCallback(Callback):
    """Validates and saves the optimizers' averaged weights, and ends with them in the model.

    A checkpoint's "state_dict" has the average, so `load_from_checkpoint` gives that. The weights
    from which `fit` resumes are beside it, under "training_state_dict".
    """

    def __init__(self) -> None:
        self._optimizers: list[base.Optimizer] = []
        """Only during `fit`."""
        self._validation = ExitStack()

    def _swap(self, undo: ExitStack) -> None:
        for optimizer in self._optimizers:
            undo.enter_context(optimizer.averaged())

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._optimizers = averaging_optimizers(trainer.optimizers)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap(self._validation)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation.close()  # Lightning calls the callbacks that save after all others

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._validation.close()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._optimizers:
            checkpoint[TRAINING_WEIGHTS] = checkpoint["state_dict"]
            with ExitStack() as undo:
                self._swap(undo)
                checkpoint["state_dict"] = _copied(trainer.strategy.lightning_module_state_dict())

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit" and TRAINING_WEIGHTS in checkpoint:
            weights = {"state_dict": checkpoint[TRAINING_WEIGHTS]}
            trainer.strategy.load_model_state_dict(weights, strict=pl_module.strict_loading)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        while self._optimizers:
            self._optimizers.pop().keep_average()
