"""`Workload`: a model, its data and its loss."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from nearone.workloads.batches import Collate, Fetch, fetcher
from nearone.workloads.models import copy_of, gradient_of, in_eval_mode
from nearone.workloads.seeding import seeded

# An evaluation may stop early after this many samples and batches, if its mean loss is this many
# standard errors above the target.
_MIN_SAMPLES, _MIN_BATCHES, _STANDARD_ERRORS = 1024, 4, 4


@dataclass(frozen=True, eq=False, repr=False)
class Workload:
    """What to train.

    Args:
        model: returns the model, without arguments. Each trial trains a copy of what it returns,
            so `lambda: pretrained` leaves `pretrained` as it is.
        dataset: any map-style data set: it has a length, and is indexed by whole numbers.
        loss: `loss(model, batch)` returns the mean loss of the batch's samples.
        validation: held-out data. Trials are judged on it, or on `dataset` if there is none.
        collate: makes a batch from a list of samples; by default as a `DataLoader` does.
        device: where the model and each batch go.
        eval_batch_size: the samples in one pass when a loss or a gradient is taken over many.
        name: for progress bars and reports.
    """

    model: Callable[[], nn.Module]
    dataset: Any
    loss: Callable[[Any, Any], Tensor]
    _: KW_ONLY
    validation: Any = None
    collate: Collate | None = None
    device: str | torch.device = "cpu"
    eval_batch_size: int = 256
    name: str = "workload"

    def __post_init__(self) -> None:
        if isinstance(self.model, nn.Module) or not callable(self.model):
            raise TypeError(
                "model must be a function that returns the model, as each trial needs a new one. "
                "To start every trial from one model's weights, pass model=lambda: my_model."
            )
        if isinstance(self.loss, nn.modules.loss._Loss) or not callable(self.loss):
            raise TypeError(
                "loss must be a function of the model and a batch, such as "
                "lambda model, batch: criterion(model(batch[0]), batch[1])."
            )
        _check_data("dataset", self.dataset)
        if self.validation is not None:
            _check_data("validation", self.validation)
        check_count("eval_batch_size", self.eval_batch_size)
        try:
            torch.empty(0, device=self.device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ValueError(
                f"Cannot use the device {self.device!r}: {error}. Name another, such as 'cpu'."
            ) from error

    def __repr__(self) -> str:
        return f"Workload({self.name!r}, {len(self.dataset):,} samples, on {self.device})"

    @property
    def judged_on(self) -> str:
        """Which loss `evaluate` gives: "validation" or "training"."""
        return "training" if self.validation is None else "validation"

    @property
    def judged_data(self) -> Any:
        return self.dataset if self.validation is None else self.validation

    def build(self) -> nn.Module:
        """A new model on the device, in training mode."""
        model = self.model()
        if not isinstance(model, nn.Module):
            raise TypeError(f"model() must return a torch.nn.Module, not {type(model).__name__}.")
        return copy_of(model).to(self.device).train()

    def fetcher(self, data: Any = None) -> Fetch:
        """A function from a tensor of indices to a batch of `data`, by default the training set."""
        data = self.dataset if data is None else data
        return fetcher(data, self.collate, torch.device(self.device))

    def loss_of(self, model: nn.Module, batch: Any) -> Tensor:
        """`loss`, checked to be one number."""
        loss = self.loss(model, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(
                f"loss(model, batch) must return a tensor of one number, the mean over the batch; "
                f"got {got}."
            )
        return loss

    def evaluate(
        self, model: nn.Module, samples: int | None = None, *, training: bool = False
    ) -> float:
        """The mean loss on the validation set, or on the training set if there is none.

        `samples` limits it to that many, the same ones at every call. `training` asks for the
        training set in any case. The model is in eval mode meanwhile.
        """
        data = self.dataset if training else self.judged_data
        batches = self.evaluation_batches(data, samples)
        with self._measuring(model), torch.no_grad():
            return sum(share * loss.item() for share, loss in self._losses(model, data, batches))

    def evaluate_against(self, model: nn.Module, samples: int | None, target: float) -> float:
        """As `evaluate`, but a loss that is clearly above `target` comes from fewer samples."""
        batches = self.evaluation_batches(self.judged_data, samples)
        if sum(map(len, batches)) <= _MIN_SAMPLES or len(batches) <= _MIN_BATCHES:
            return self.evaluate(model, samples)
        with self._measuring(model), torch.no_grad():
            indices = torch.cat(batches)  # the data may be sorted, as by class
            batches = indices[torch.randperm(len(indices))].split(self.eval_batch_size)
            fewest = max(_MIN_SAMPLES / self.eval_batch_size, _MIN_BATCHES)
            losses, total = np.empty(len(batches)), 0.0
            for done, (share, loss) in enumerate(self._losses(model, self.judged_data, batches), 1):
                losses[done - 1] = value = loss.item()
                total += share * value
                if fewest <= done < len(batches) and _is_clearly_above(losses[:done], target):
                    return float(losses[:done].mean())
            return total

    def gradient(self, model: nn.Module, samples: int | None = None) -> list[Tensor]:
        """The gradient of the training loss, for each of the `trainable` parameters.

        It is the full gradient, in eval mode, unless `samples` limits it as in `evaluate`.
        `.grad` is left alone, so this can be called in the middle of a step.
        """
        parameters = trainable(model)
        total = [torch.zeros_like(parameter) for parameter in parameters]
        batches = self.evaluation_batches(self.dataset, samples)
        with self._measuring(model), torch.enable_grad():
            for share, loss in self._losses(model, self.dataset, batches):
                for tensor, part in zip(total, gradient_of(loss, parameters), strict=True):
                    tensor.add_(part, alpha=share)
        return total

    def evaluation_batches(self, data: Any, samples: int | None) -> tuple[Tensor, ...]:
        """The indices of at most `samples` of `data`, the same at every call, in batches."""
        if samples is None or samples >= len(data):
            indices = torch.arange(len(data))
        else:
            indices = torch.from_numpy(np.random.default_rng(0).choice(len(data), samples, False))
        return tuple(indices.split(self.eval_batch_size))

    def batch_of_one(self, index: Tensor) -> Tensor:
        """One sample twice. Its mean loss is the same, and a `squeeze()` keeps the batch's axis."""
        return index.repeat(min(2, self.eval_batch_size))

    @contextmanager
    def _measuring(self, model: nn.Module) -> Iterator[None]:
        """Eval mode and a fixed seed, both undone afterwards so that training is unaffected."""
        with seeded(0, self.device), in_eval_mode(model):
            yield

    def _losses(
        self, model: nn.Module, data: Any, batches: Sequence[Tensor]
    ) -> Iterator[tuple[float, Tensor]]:
        """Each batch's share of the samples, and its loss."""
        fetch, total = self.fetcher(data), sum(map(len, batches))
        for indices in batches:
            batch = fetch(indices if len(indices) > 1 else self.batch_of_one(indices))
            yield len(indices) / total, self.loss_of(model, batch)


def trainable(model: nn.Module) -> list[nn.Parameter]:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ValueError("The model has no parameter with requires_grad=True: nothing to train.")
    return parameters


def check_workload(workload: object) -> None:
    if not isinstance(workload, Workload):
        raise TypeError(
            f"workload must be a nearone.Workload, not {type(workload).__name__}. For a built-in "
            "one, call nearone.workloads.load_workload(name)."
        )


def check_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, at least {least}; got {value!r}.")


def _is_clearly_above(losses: NDArray[np.float64], target: float) -> bool:
    if not np.isfinite(losses).all():
        return False
    return bool(losses.mean() - target > _STANDARD_ERRORS * losses.std(ddof=1) / len(losses) ** 0.5)


def _check_data(name: str, data: Any) -> None:
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    by_column = isinstance(data, dict) or (hasattr(data, "iloc") and data.ndim > 1)
    if not indexed or by_column or isinstance(data, IterableDataset | str):
        raise TypeError(
            f"{name} must be a map-style data set, with a length and samples by index; got "
            f"{type(data).__name__}. Pass a DataLoader's .dataset, or tensors in a TensorDataset."
        )
    if isinstance(data, tuple) and all(isinstance(part, Tensor | np.ndarray) for part in data):
        raise TypeError(f"{name} is a tuple of arrays. Pass TensorDataset(inputs, targets).")
    if len(data) == 0:
        raise ValueError(f"{name} is empty. It needs at least one sample.")
