"""Copying a user's model and taking its gradients, without disturbing it."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn


def copy_of(model: nn.Module) -> nn.Module:
    """`deepcopy` alone refuses a computed tensor, such as a kept activation or a normed weight."""
    held = [value for module in model.modules() for value in vars(module).values()]
    computed = {
        id(value): value.detach().clone()
        for value in (*held, *model.buffers())
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, computed)


def gradient_of(loss: Tensor, parameters: list[nn.Parameter]) -> list[Tensor]:
    """Dense gradients, zero where unused, and not put in `.grad`."""
    parts = torch.autograd.grad(loss, parameters, allow_unused=True) if loss.requires_grad else ()
    require_a_gradient(parts)
    return [
        torch.zeros_like(parameter) if part is None else part.to_dense()
        for parameter, part in zip(parameters, parts, strict=True)
    ]


def require_a_gradient(gradients: Iterable[Tensor | None]) -> None:
    if all(gradient is None for gradient in gradients):
        raise ValueError(
            "The loss does not depend on the model's weights. Compute it from the model that "
            "loss(model, batch) is given, which is a copy, and without detach() or no_grad()."
        )


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for module in model.modules():  # some may have been in eval mode on purpose
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        for module in model.modules():
            if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass for them in eval mode
                undo.callback(setattr, module, "dropout", module.dropout)
                module.training, module.dropout = True, 0.0
        yield
