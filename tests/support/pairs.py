"""Run one of our optimizers and its float64 reference side by side."""

import copy

import torch
from torch.nn import Parameter

SHAPES = [(7, 5), (33,), (2, 3, 4)]


def tensors(shapes=SHAPES, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, dtype=dtype, generator=generator) for shape in shapes]


def parameters(shapes=SHAPES, dtype=torch.float32, seed=0):
    return [Parameter(tensor) for tensor in tensors(shapes, dtype, seed)]


def widened(tensor):
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().to(wide, copy=True, memory_format=torch.contiguous_format)


def set_gradients(params, seed):
    """Seeded gradients, laid out like their parameters."""
    generator = torch.Generator().manual_seed(1000 + seed)
    for p in params:
        values = torch.randn(p.shape, dtype=p.dtype, generator=generator)
        p.grad = torch.empty_like(p).copy_(values)


def parameters_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def train(optimizer, seeds):
    for seed in seeds:
        set_gradients(parameters_of(optimizer), seed)
        optimizer.step()


def snapshot(optimizer):
    """Everything that a step may change."""
    return copy.deepcopy(
        ([p.detach() for p in parameters_of(optimizer)], optimizer.state_dict()["state"])
    )


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_near(actual, expected):
    """Equal up to the rounding of `actual`'s dtype, over a few hundred steps."""
    for mine, theirs in zip(actual, expected, strict=True):
        tolerance = 1e-11 if mine.dtype.to_real() == torch.float64 else 1e-5
        torch.testing.assert_close(widened(mine), widened(theirs), rtol=tolerance, atol=tolerance)


class Pair:
    """`arrange` turns a list of parameters into what the constructors are given."""

    def __init__(self, variant, params=None, arrange=list, **changes):
        self.params = parameters() if params is None else params
        self.twins = [Parameter(widened(p)) for p in self.params]
        self.ours = variant.build(arrange(self.params), **changes)
        self.theirs = variant.reference(arrange(self.twins), **changes)
        self.steps = 0

    def run(self, steps=5, alter=lambda: None):
        """`alter` may change the gradients of `params` before each step."""
        for _ in range(steps):
            self.steps += 1
            set_gradients(self.params, self.steps)
            alter()
            for p, twin in zip(self.params, self.twins, strict=True):
                twin.grad = None if p.grad is None else widened(p.grad.to_dense())
            self.ours.step()
            torch.set_default_dtype(torch.float64)  # which torch's NAdam keeps its product in
            try:
                self.theirs.step()
            finally:
                torch.set_default_dtype(torch.float32)
        assert_near(self.params, self.twins)
