"""`Runner`: many trials, here or through joblib, with the same results wherever they run."""

import pickle
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from os import PathLike
from typing import Any, TypeVar, overload

import numpy as np
import torch
from numpy.typing import NDArray

from nearone.trials.cache import Cache, fingerprint
from nearone.trials.hashing import content_hash
from nearone.trials.pickling import dumps
from nearone.trials.training import Result, Training
from nearone.trials.trial import Trial
from nearone.workloads.seeding import seeded
from nearone.workloads.workload import Workload, check_count, check_workload

Outcome = TypeVar("Outcome")
Procedure = Callable[[Training], Any]

# Random streams belong to the process, and a Dask worker may run tasks on several threads.
_ONE_AT_A_TIME = threading.RLock()
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left{postfix}"


@dataclass(eq=False)
class _Shared:
    """What the trials of one call share. `key` and `pickled` each read all the data."""

    workload: Workload
    procedure: Procedure
    threads: int
    is_local: bool

    @cached_property
    def key(self) -> str:
        with _ONE_AT_A_TIME:
            return content_hash(fingerprint(self.workload), self.procedure, self.threads)

    @cached_property
    def pickled(self) -> NDArray[np.uint8]:
        """An array, because joblib memory-maps arrays for local workers and sends them once."""
        parts = self.workload, self.procedure, self.threads
        return np.frombuffer(dumps(parts, "workload", same_files=self.is_local), np.uint8)


class Runner:
    """Runs trials, and keeps those that finish.

    Args:
        jobs: the trials at a time on this machine, a process each. -1 is one for each core.
        scheduler: the address of a Dask scheduler, whose workers then run the trials.
        cache: a folder that keeps finished trials, as pickles, for later searches. Without one
            they last as long as the runner.
        threads: torch's threads in each trial. It does not follow `jobs`, because another number
            of threads rounds sums differently.
        progress: show a bar with the time left, on stderr.
    """

    def __init__(
        self,
        jobs: int = 1,
        *,
        scheduler: str | None = None,
        cache: str | PathLike[str] | None = None,
        threads: int = 1,
        progress: bool = True,
    ) -> None:
        if jobs != -1:
            check_count("jobs, unless -1 for every core,", jobs)
        check_count("threads", threads)
        if scheduler is not None and find_spec("distributed") is None:
            raise ImportError(
                'A scheduler needs Dask. In nearone\'s clone, run: pip install ".[dask]"'
            )
        self.jobs, self.scheduler, self.threads, self.progress = jobs, scheduler, threads, progress
        self._cache = Cache(cache)
        # `searching` sets these two, so that a search hashes its workload at most once.
        self._reused: dict[tuple[int, int], _Shared] | None = None
        self._keys_by_identity = False
        self._workers = 1
        self.trials_run = 0  # those that were not in the cache

    @overload
    def run(
        self, workload: Workload, trials: Iterable[Trial], *, label: str | None = None
    ) -> list[Result]: ...
    @overload
    def run(
        self,
        workload: Workload,
        trials: Iterable[Trial],
        procedure: Callable[[Training], Outcome],
        *,
        label: str | None = None,
    ) -> list[Outcome]: ...
    def run(
        self,
        workload: Workload,
        trials: Iterable[Trial],
        procedure: Procedure = Training.run,
        *,
        label: str | None = None,
    ) -> list[Any]:
        """The outcome of each trial, in their order.

        `procedure(training)` calls `training.run()`, with what it likes around it and in its
        hooks, and returns anything that pickles. Its code and the values that it holds (as a
        closure or a `functools.partial`) are part of what identifies a trial.
        """
        from tqdm import tqdm

        check_workload(workload)
        trials, shared = list(trials), self._shared(workload, procedure)
        common = id(shared) if self._keys_by_identity else shared.key
        keys = [content_hash(common, _canonical(trial)) for trial in trials]
        outcomes = self._cache.load(keys)
        waiting = {key: t for key, t in zip(keys, trials, strict=True) if key not in outcomes}
        if waiting:
            self._cache.prepare()
        count, steps_done = len(waiting), 0
        with tqdm(
            total=sum(trial.steps for trial in waiting.values()),
            desc=label or workload.name,
            bar_format=_BAR,
            disable=not (self.progress and waiting),
            leave=False,
            mininterval=0.5,
            smoothing=0,
        ) as bar:

            def report(steps: int) -> None:
                bar.update(steps_done + steps - bar.n)

            # Closed here, so that after an error joblib ends its workers now and not at exit.
            with closing(self._execute(shared, waiting, report)) as finished:
                for number, (key, outcome) in enumerate(finished, start=1):
                    self._cache.save(key, outcome)
                    outcomes[key] = outcome
                    self.trials_run += 1
                    steps_done += waiting[key].steps
                    bar.set_postfix_str(f"{number} of {count} trials done", refresh=False)
                    report(0)
        return [outcomes[key] for key in keys]

    def _shared(self, workload: Workload, procedure: Procedure) -> _Shared:
        shared = _Shared(workload, procedure, self.threads, is_local=self.scheduler is None)
        if self._reused is None:
            return shared
        return self._reused.setdefault((id(workload), id(procedure)), shared)

    def _execute(
        self, shared: _Shared, trials: dict[str, Trial], report: Callable[[int], None]
    ) -> Generator[tuple[str, Any], None, None]:
        """Each key with its outcome, as they finish."""
        if not trials or (shared.is_local and (self.jobs == 1 or len(trials) == 1)):
            workload, procedure = shared.workload, shared.procedure
            for key, trial in trials.items():
                yield key, run_trial(workload, trial, procedure, self.threads, report)
            return
        import joblib  # type: ignore[import-untyped]

        # Start no more processes than trials, but never fewer than before: joblib would restart
        # the pool.
        self._workers = max(self._workers, min(joblib.effective_n_jobs(self.jobs), len(trials)))
        pickled = shared.pickled  # fails early; under Dask, joblib hangs on what will not pickle
        with _cluster(self.scheduler):
            jobs = self._workers if shared.is_local else -1
            parallel = joblib.Parallel(jobs, return_as="generator_unordered", batch_size=1)
            tasks = (joblib.delayed(_run_pickled)(pickled, *item) for item in trials.items())
            try:
                for key, outcome in parallel(tasks):
                    yield key, pickle.loads(outcome)
            except BrokenProcessPool as error:
                raise ChildProcessError(
                    "A worker process died, most often for lack of memory: each holds a model and "
                    "a copy of the data. Search again with fewer jobs."
                ) from error


@contextmanager
def searching(runner: Runner | None) -> Iterator[Runner]:
    """Hash each workload once for the whole block, in which it must not change.

    None gives a new runner whose results last only for the block, so it hashes no workload.
    """
    if runner is None:
        runner = Runner()
        runner._keys_by_identity = True
    outer, runner._reused = runner._reused, {}
    try:
        yield runner
    finally:
        runner._reused = outer


def _canonical(trial: Trial) -> Trial:
    """The trial in a standard form, so that equal trials get equal cache keys."""
    betas = trial.betas and (float(trial.betas[0]), float(trial.betas[1]))
    keywords = dict(sorted(trial.keywords.items()))
    return replace(trial, lr=float(trial.lr), betas=betas, keywords=keywords)


def _run_pickled(shared: NDArray[np.uint8], key: str, trial: Trial) -> tuple[str, bytes]:
    workload, procedure, threads = pickle.loads(shared.data)
    return key, dumps(run_trial(workload, trial, procedure, threads), "outcome")


def run_trial(
    workload: Workload,
    trial: Trial,
    procedure: Procedure,
    threads: int,
    report: Callable[[int], None] | None = None,
) -> Any:
    """Run one trial in this process, under its seed, without the cache."""
    with _ONE_AT_A_TIME, seeded(trial.seed, workload.device):
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            return procedure(Training(workload, trial, report))
        finally:
            torch.set_num_threads(before)


@contextmanager
def _cluster(scheduler: str | None) -> Iterator[None]:
    """Point joblib at the Dask cluster, if there is one."""
    if scheduler is None:
        yield
        return
    import joblib
    from distributed import Client

    try:
        client = Client(scheduler)  # type: ignore[no-untyped-call]
    except OSError as error:
        raise OSError(
            f"No Dask scheduler answers at {scheduler}. Check the address that `dask scheduler` "
            "printed, or leave it out to run here."
        ) from error
    with client, joblib.parallel_config("dask", client=client):
        yield
