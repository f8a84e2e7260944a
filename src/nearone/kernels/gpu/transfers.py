"""Move small tables to and from a GPU without making the host wait for it."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_captured: list[Any] = []
"""What CUDA graphs read by address. There is no telling when a graph ends, so it is never freed."""


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    host = torch.from_numpy(array)
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


def fetched(numbers: Sequence[float | Tensor]) -> list[float]:
    """As floats, with one transfer for all those that are tensors."""
    tensors = [number.reshape(()) for number in numbers if isinstance(number, Tensor)]
    arrived = iter(torch.stack(tensors).tolist() if tensors else ())
    return [next(arrived) if isinstance(number, Tensor) else number for number in numbers]


class Mirror:
    """A row of int64 on the GPU that follows one on the host."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.host = np.zeros(size, np.int64)
        self.on_device = torch.zeros(size, dtype=torch.int64, device=device)
        self._sent: bytes | None = None
        self._replayed = False
        self._spare: Tensor | None = self._buffer()

    def _buffer(self) -> Tensor:
        """torch reuses pinned memory only once the copy from it has finished."""
        return torch.empty_like(self.on_device, device="cpu", pin_memory=self.on_device.is_cuda)

    def mark_overwritten(self) -> None:
        """Take note that the GPU's row has been written to."""
        self._sent = None

    def send(self, owner: object) -> None:
        content = self.host.tobytes()
        if is_capturing(self.on_device):
            # Each replay copies from this buffer again, and none may be allocated now.
            buffer, self._spare, self._replayed = self._spare, None, True
            if buffer is None:
                raise RuntimeError("Take one ordinary step between two captures of step().")
            _captured.append((owner, buffer))
        elif content == self._sent and not self._replayed:
            return
        else:
            buffer = self._buffer()
            if self._spare is None:
                self._spare = self._buffer()
        buffer.numpy()[:] = self.host
        self.on_device.copy_(buffer, non_blocking=True)
        self._sent = content


class AsyncReader:
    """Numbers on a GPU, read once they are there."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Tensor, torch.cuda.Event]] = deque()

    def request(self, number: Tensor) -> Iterator[float]:
        """Ask for one more, and yield those that have arrived."""
        if not number.is_cuda:
            yield number.item()
        elif not is_capturing(number):
            copy = number.to("cpu", non_blocking=True)
            self._waiting.append((copy, torch.cuda.current_stream(number.device).record_event()))
            while self._waiting and self._waiting[0][1].query():
                yield self._waiting.popleft()[0].item()
