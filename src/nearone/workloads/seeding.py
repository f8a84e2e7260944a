"""Seeding that leaves the caller's random streams where they were."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


@contextmanager
def seeded(seed: int, device: str | torch.device = "cpu") -> Iterator[None]:
    """Seed Python, NumPy and torch (the CPU and `device`) for the block, then put them back."""
    device = torch.device(device)
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(int(seed))
        np.random.seed(seed)
        # torch.manual_seed would also reseed every other device, for good.
        torch.default_generator.manual_seed(int(seed))
        if device.type != "cpu":
            backend = torch.get_device_module(device)
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
