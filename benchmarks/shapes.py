"""The parameter shapes of six familiar models."""

from itertools import pairwise

import torch
from torch.nn import Parameter


def mlp(*widths):
    return [shape for a, b in pairwise(widths) for shape in ((b, a), (b,))]


def transformer(width, layers, vocabulary):
    norm = [(width,), (width,)]
    attention = mlp(width, 3 * width) + mlp(width, width)
    block = norm + attention + norm + mlp(width, 4 * width, width)
    return [(vocabulary, width)] + block * layers


def resnet18():
    def convolution(outputs, inputs, size):
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes = convolution(64, 3, 7)
    for inputs, outputs in pairwise((64, 64, 128, 256, 512)):
        shapes += convolution(outputs, inputs, 3) + convolution(outputs, outputs, 3) * 3
        if inputs != outputs:
            shapes += convolution(outputs, inputs, 1)
    return shapes + mlp(512, 1000)


SHAPE_SETS = {
    "MLP 64-128-10": mlp(64, 128, 10),
    "MLP 784-256-256-10": mlp(784, 256, 256, 10),
    "small transformer": transformer(128, 4, 96),
    "LoRA": [(8, 768), (768, 8)] * 96,
    "ResNet-18": resnet18(),
    "GPT-2": transformer(768, 12, 50257),
}
LARGE = ("ResNet-18", "GPT-2")
MANY_TENSORS = ("small transformer", "LoRA")


def weight_count(shapes):
    return sum(torch.Size(shape).numel() for shape in shapes)


def parameters(shapes, dtype=torch.float32, device="cpu"):
    """Fresh weights with gradients, in memory of their own."""
    torch.manual_seed(0)
    params = [Parameter(torch.randn(shape, dtype=dtype, device=device)) for shape in shapes]
    for p in params:
        p.grad = torch.randn_like(p).mul_(0.01)
    return params
