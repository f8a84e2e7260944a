"""Turning indices into a batch on a device, as a `DataLoader` would."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

Collate = Callable[[list[Any]], Any]
Fetch = Callable[[Tensor], Any]


def columns(dataset: Any) -> tuple[Tensor, ...] | None:
    """The tensors whose rows are the samples, if reading a sample does nothing else."""
    plain = type(dataset).__getitem__ is TensorDataset.__getitem__
    return dataset.tensors if plain and not hasattr(dataset, "__getitems__") else None


def fetcher(dataset: Any, collate: Collate | None, device: torch.device) -> Fetch:
    """A function from a tensor of indices to the collated batch."""
    if type(dataset) is Subset:
        whole, size = fetcher(dataset.dataset, collate, device), len(dataset.dataset)  # type: ignore[arg-type]
        return lambda indices: whole(_chosen(dataset.indices, indices, size))
    if collate is None and (tensors := columns(dataset)):
        if all(tensor.is_cpu for tensor in tensors) and device.type == "cpu":
            return lambda indices: [tensor.index_select(0, indices) for tensor in tensors]
        return lambda indices: [tensor[indices].to(device) for tensor in tensors]
    return lambda indices: moved((collate or _stack)(samples(dataset, indices.tolist())), device)


def _chosen(subset: Any, indices: Tensor, size: int) -> Tensor:
    """A Subset's indices for one batch. Converting all of them can take longer than a trial."""
    if isinstance(subset, Tensor):
        return subset[indices].cpu().long() % size
    return torch.from_numpy(np.array([subset[i] for i in indices.tolist()], np.int64) % size)


def samples(dataset: Any, indices: list[int]) -> list[Any]:
    if read_many := getattr(dataset, "__getitems__", None):
        return read_many(indices)  # type: ignore[no-any-return]
    return [dataset[index] for index in indices]


def _stack(items: list[Any]) -> Any:
    try:
        return default_collate(items)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"The samples cannot be stacked into a batch ({error}). Give the Workload a collate "
            "function, as you would a DataLoader."
        ) from error


def moved(batch: Any, device: torch.device) -> Any:
    """The batch with every tensor in it on `device`, in containers of the same types."""
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        result = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        result.update({key: moved(value, device) for key, value in batch.items()})
        return result
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))(moved(item, device) for item in batch)
    return batch
