"""`Monitor`: how a run is going, from sums taken inside the optimizer's step."""

import json
import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from os import PathLike
from types import TracebackType
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from nearone.engine.engine import Engine
from nearone.engine.parameters import parameters_of
from nearone.monitor import checkpoint, references
from nearone.monitor.attaching import class_name, unwrapped, watch_zero_grad
from nearone.monitor.bounds.assessment import MEASURES, Assessment, Bound
from nearone.monitor.buffers import ParameterBuffers
from nearone.monitor.foreign import Follower
from nearone.monitor.observer import StepObserver
from nearone.monitor.recorder import Recorder
from nearone.monitor.references import Reference
from nearone.monitor.state import MonitorState, NonFinite
from nearone.monitor.statistics import Statistics
from nearone.optim.base import Optimizer
from nearone.optim.checkpoints import plain_data
from nearone.optim.keywords import KEYWORD_DEFAULTS
from nearone.record import Run
from nearone.theory import Measure
from nearone.torch_internals import local, untraced

_monitored: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
"""The optimizers that have an open monitor, by id."""


class Monitor:
    """Watches an optimizer, from now until `close`. It never alters the training.

    Args:
        optimizer: any `torch.optim.Optimizer`, or a trainer's wrapper around one.
        path: a folder for the run's record. An existing run is continued if its checkpoint is
            loaded before the first step; otherwise that step raises `FileExistsError`.
        level: "basic" keeps one vector the size of the model, for the figures of each step and
            window. "full" keeps twelve, for `measure` and `bounds` too, and needs one of nearone's
            optimizers.
        model: gives the tensors their names.
        window: the steps in a window.
        reference: weights against which both measures are recorded at every step.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        path: str | PathLike[str] | None = None,
        *,
        level: Literal["basic", "full"] = "basic",
        model: torch.nn.Module | None = None,
        window: int = 500,
        reference: Reference | None = None,
    ) -> None:
        if level not in ("basic", "full"):
            raise ValueError(f"level must be 'basic' or 'full', got {level!r}.")
        if not isinstance(window, int) or window < 2:
            raise ValueError(f"window must be a whole number of steps, at least 2; got {window!r}.")
        outer, self._optimizer = unwrapped(optimizer)
        if id(self._optimizer) in _monitored:
            raise ValueError("This optimizer has a monitor already. Close that one first.")
        follower = None
        if isinstance(self._optimizer, Optimizer):
            engine = self._optimizer.engine
        elif level == "basic":
            engine = (follower := Follower(self._optimizer)).engine
        else:
            raise TypeError(
                "level='full' takes its sums from inside nearone's own step, so it cannot watch "
                f"{class_name(self._optimizer)}. Use nearone.AdamW or another of nearone's "
                "optimizers, or level='basic'."
            )
        self._engine = engine
        engine.zero_finder.consider(outer)
        statistics = Statistics(level == "full", reference is not None, knows_rule=not follower)
        self._buffers = buffers = ParameterBuffers(statistics, model, engine.zero_finder)
        buffers.follow(buffers.whole_model(parameters_of(self._optimizer.param_groups)))
        if reference is not None:
            trained = (info.position for info in buffers.infos if info.parameter.requires_grad)
            given = references.resolve(reference, buffers.infos, trained)
            buffers.reference = {position: tensor.clone() for position, tensor in given.items()}
        state = MonitorState(statistics.full, window)
        describe = partial(_describe, weakref.proxy(self._optimizer), engine, level, window)
        self._observer = StepObserver(
            self._optimizer, engine, statistics, state, buffers, Recorder(path), describe
        )
        engine.set_observer(observer := self._observer)
        _monitored[id(self._optimizer)] = self._optimizer
        observer.hooks.callback(_monitored.pop, id(self._optimizer), None)
        observer.hooks.callback(watch_zero_grad(outer, observer))
        if follower:
            observer.hooks.enter_context(follower.attach(self._optimizer, observer))

    def __deepcopy__(self, _: object) -> Self:
        """A copy of a model that holds its monitor refers to the same one."""
        return self

    def __enter__(self) -> Self:
        if self._observer.is_closed:
            raise ValueError("The monitor is closed. Create a new one.")
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:  # the other ranks may not have failed, and would never join a collective
            self._observer.close_alone()

    def close(self) -> None:
        """Stop watching and finish the record. `measure` and `bounds` still answer."""
        self._observer.close(with_collectives=True)

    @property
    def steps(self) -> int:
        """How many steps it has seen, those before a checkpoint included."""
        with self._engine.lock:
            return self._observer.queue.step_count

    @property
    def first_non_finite(self) -> NonFinite | None:
        """The step and the tensor of the first gradient with a NaN or an infinity."""
        with self._up_to_date() as state:
            return state.non_finite

    @property
    def has_broken(self) -> bool:
        """Whether it has warned that the run has broken. The run may have recovered since."""
        return self._observer.queue.alarm.has_fired

    @property
    def last_window(self) -> dict[str, Any] | None:
        """The last whole window, as the record has it."""
        return self._observer.queue.state.last_window

    @untraced
    def log(self, /, **values: float | Tensor) -> None:
        """Add numbers, such as `loss`, to the row of their batch's step, before it or after it."""
        numbers = {name: _loggable(name, value) for name, value in values.items()}
        with self._engine.lock:
            if self._observer.is_closed:
                raise ValueError("The monitor is closed. Log before closing it.")
            self._observer.log(numbers)

    def figures(self) -> dict[str, float]:
        """The latest step's columns, and the last whole window's numbers as "window/...".

        It is for a logger, and leaves out what is NaN or unknown. For a sharded model the step is
        the last window's last, so that asking is no collective.
        """
        with self._engine.lock if self._buffers.sharding else self._up_to_date():
            figures, window = dict(self._observer.queue.latest), self.last_window or {}
        for name in ("gradient_measure", "momentum_measure", "cooldown_gain"):
            figures[f"window/{name}"] = math.nan if window.get(name) is None else window[name]
        return {name: value for name, value in figures.items() if not math.isnan(value)}

    def snapshot(self) -> Run:
        """The record so far, the unfinished window included. `nearone.diagnose` reads this.

        For a sharded model it has only the rates and the logs of that window, so that asking is no
        collective.
        """
        observer = self._observer
        with observer.exclusive():
            if not observer.is_closed:
                (observer.queue.write if self._buffers.sharding else observer.end_window)()
            return observer.recorder.load()

    def cooldown_gain(self) -> float | None:
        """An estimate of the loss that decaying the rate to zero would gain.

        It is for the last whole window. None if there is no reliable one, and then
        `last_window["cooldown_status"]` says why.
        """
        return self.last_window["cooldown_gain"] if self.last_window else None

    def measure(
        self, measure: Measure, reference: Reference | None = None, radius: float = 0.0
    ) -> float:
        """The exact mean, over all steps, of g·(θ_k - θ) ("gradient") or m·(θ_k - θ) ("momentum").

        θ is `reference`: a `state_dict`, a list in the optimizer's order, or None for the current
        weights. With a `radius` it is the point within that distance which gives the most.
        """
        if measure not in MEASURES:
            raise ValueError(f"No measure {measure!r}; choose 'momentum' or 'gradient'.")
        if not 0 <= radius < math.inf:
            raise ValueError(f"radius must be finite and at least 0, got {radius}.")
        assessment = self._assess(reference)
        at = assessment.at
        growth = radius * getattr(at.slopes, measure) if radius else 0.0
        return float(getattr(at.measures, measure) + growth) / assessment.sums.steps

    def split(self, reference: Reference | None = None) -> dict[str, float]:
        """The measures' exact parts: progress + drift + step, and the gradient's further lag."""
        return self._assess(reference).split()

    def constants(self, reference: Reference | None = None) -> dict[str, float]:
        """The paper's constants as this run realised them. D is an upper bound; the rest exact."""
        return self._assess(reference).constants()

    def bounds(self, reference: Reference | None = None) -> list[Bound]:
        """Every bound on both measures: its value for this run, or why it has none."""
        return list(self._assess(reference).bounds())

    @contextmanager
    def _up_to_date(self) -> Iterator[MonitorState]:
        with self._observer.exclusive():
            self._observer.flush()
            yield self._observer.queue.state
        self._observer.queue.alarm.warn()

    def _assess(self, reference: Reference | None) -> Assessment:
        if not self._observer.queue.state.full:
            raise ValueError(
                "This needs the whole run's sums. Create the Monitor with level='full'."
            )
        with self._up_to_date() as state:
            if not state.sums.steps:
                raise ValueError("The monitor has seen no step yet. Call optimizer.step() first.")
            buffers, given = self._buffers, None
            if reference is not None:
                given = references.resolve(reference, buffers.infos, buffers.by_position)
            return state.assess(buffers, given)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the monitor's state, to save beside the model's and the optimizer's."""
        with self._up_to_date() as state:
            stepped, unmoved = self._buffers.stepped_and_unmoved()
            about = checkpoint.About(self._observer.recorder.identity(), stepped, unmoved)
            vectors = self._buffers.state_dict(set(stepped))
            return {**checkpoint.to_texts(about, state), "vectors": vectors}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a checkpoint. Steps recorded after it are superseded, not erased."""
        if not {"about", "course", "vectors"} <= state_dict.keys():
            raise ValueError("This is not a Monitor's state. Pass what its state_dict() returned.")
        observer, buffers = self._observer, self._buffers
        with _naming_damage():
            about, saved = checkpoint.from_texts(state_dict)
            mine, level = observer.queue.state, "full" if saved.full else "basic"
            if (saved.full, saved.window_length) != (mine.full, mine.window_length):
                raise ValueError(
                    f"The checkpoint is of a Monitor with level={level!r} and "
                    f"window={saved.window_length}. Create this one with the same."
                )
            vectors = buffers.unflatten(state_dict["vectors"], about.stepped)
        with observer.exclusive():
            if not observer.is_closed:  # the plan has the addresses of the buffers to be replaced
                self._engine.set_observer(observer)
            observer.flush()
            own = list(parameters_of(self._optimizer.param_groups))
            buffers.follow(buffers.whole_model(own))
            buffers.load(vectors, about.unmoved, own)
            observer.resume(saved, about.record)


@contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except (KeyError, json.JSONDecodeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else "its text is not JSON"
        raise ValueError(
            f"The monitor's checkpoint is damaged: {cause}. Load an earlier checkpoint, or go on "
            "without the monitor's state, in a new folder."
        ) from error


def _describe(optimizer: Any, engine: Engine, level: str, window: int) -> dict[str, Any]:
    groups = (engine.zero_finder.zero or optimizer).param_groups
    names = optimizer.defaults.keys() | KEYWORD_DEFAULTS
    settings = [{k: v for k, v in group.items() if k in names} for group in groups]
    return {
        "optimizer": optimizer.__class__.__name__,
        "level": level,
        "window": window,
        "weights": sum(p.numel() for group in groups for p in group["params"] if not is_lazy(p)),
        "nearone": metadata.version("nearone"),
        "torch": str(torch.__version__),
        "groups": json.loads(json.dumps(plain_data(settings), default=_plain)),
    }


def _plain(setting: Any) -> Any:
    return setting.tolist() if hasattr(setting, "tolist") else str(setting)


def _loggable(name: str, value: Any) -> float | Tensor:
    if isinstance(value, (float, int)):
        return float(value)
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        value = local(value.detach())
        return value.item() if value.is_cpu else value.clone()  # type: ignore[no-any-return]
    if isinstance(value, Tensor) or not hasattr(value, "__float__") or np.size(value) != 1:
        raise ValueError(f"{name} must be one number, such as a mean; got {value!r:.60}.")
    return float(np.reshape(value, ()))
