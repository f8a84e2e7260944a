"""Telling a loss that no rate can keep finite from a rate that is too high.

If even the untrained model gives NaN or infinity on a batch, the data or the loss is at fault.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from torch import Tensor, enable_grad, nn
from torch.utils.data import Subset

from nearone.trials import Result, Trial
from nearone.trials.sampling import batch_indices
from nearone.trials.training import CHECK_EVERY
from nearone.workloads.models import gradient_of, in_eval_mode
from nearone.workloads.seeding import seeded
from nearone.workloads.workload import Workload, trainable


def require_a_finite_start(workload: Workload, trial: Trial) -> None:
    """Fail before any training if the samples that judge a trial can give no finite loss."""
    with seeded(trial.seed, workload.device):
        model = workload.build()
        if math.isfinite(workload.evaluate(model, trial.eval_samples)):
            return
        # Batch normalisation has no statistics yet, so eval mode alone proves nothing.
        data = workload.judged_data
        batches = workload.evaluation_batches(data, trial.eval_samples)
        if fault := _fault(workload, model, data, batches):
            raise ValueError(fault)


def explain_divergence(workload: Workload, results: Sequence[Result]) -> str | None:
    """Why trials of one seed and batch size all diverged, if their rates are not to blame."""
    if not all(result.diverged for result in results):
        return None
    last = max(results, key=lambda result: result.steps)
    taken = islice(batch_indices(len(workload.dataset), last.trial), last.steps + 1)
    with seeded(last.trial.seed, workload.device):
        # The bad batch may be an earlier one: on an accelerator not every loss is checked.
        suspects = deque(taken, maxlen=CHECK_EVERY + 1)
        return _fault(workload, workload.build(), workload.dataset, reversed(suspects))


def _fault(
    workload: Workload, model: nn.Module, data: Any, batches: Iterable[Tensor]
) -> str | None:
    """The first batch whose loss or gradient is not finite, in words."""
    fetch, is_training = workload.fetcher(data), data is workload.dataset

    def non_finite(indices: Tensor) -> str | None:
        with enable_grad():
            loss = workload.loss_of(model, fetch(indices))
        if not loss.isfinite():
            return "loss"
        parts = gradient_of(loss, trainable(model)) if is_training else []
        return None if all(part.isfinite().all() for part in parts) else "gradient"

    for indices in batches:
        if what := non_finite(indices):
            model = workload.build()  # the batch may have spoilt running statistics
            with in_eval_mode(model):
                bad = [int(i) for i in indices.unique() if non_finite(workload.batch_of_one(i))]
            kind = "training" if is_training else "validation"
            where = f"a batch of {len(indices):,} {kind} samples"
            if len(bad) == len(indices.unique()) > 1:
                where = f"every one of {where}"
            elif bad:
                where = f"{kind} {_named(data, bad[0])}"
            return (
                f"The untrained model's {what} is not finite on {where}, so no rate can help. "
                "Look for NaN or infinite values in the data, and for a logarithm, root or mean "
                "of nothing in the loss."
            )
    return None


def _named(data: Any, index: int) -> str:
    """A sample by its index in the whole data set, as users seldom know a split's order."""
    name = "sample {}"
    while isinstance(data, Subset):
        data, index, name = data.dataset, int(data.indices[index]), "sample {} (before any split)"
    return name.format(index)
