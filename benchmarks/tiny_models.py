"""Tiny models on synthetic data, each of which trains in about a second."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import nn
from torch.nn import functional as F

SAMPLES, VALIDATION = 40_000, 512
VOCABULARY, LENGTH = 12, 8
NODES, FEATURES = 6, 4


@dataclass(frozen=True)
class Problem:
    build: Callable  # () -> model
    data: Callable  # () -> inputs, targets
    loss: Callable  # outputs, targets -> loss
    layer: str  # the tensor in which faults are planted
    batch: int = 32
    is_full_batch: bool = False


def seeded(make):
    """Make it once, from a seed of its own."""

    @cache
    def once(*args):
        with torch.random.fork_rng():
            torch.manual_seed(1234)
            return make(*args)

    return once


def mlp(*widths, activation=nn.ReLU):
    layers = []
    for index in range(len(widths) - 1):
        layers += [nn.Linear(widths[index], widths[index + 1]), activation()]
    return nn.Sequential(*layers[:-1])


def teacher(inputs, outputs):
    hidden = torch.tanh(inputs @ torch.randn(inputs.shape[1], 16) * 1.5 / inputs.shape[1] ** 0.5)
    values = hidden @ torch.randn(16, outputs)
    return values / values.std()


@seeded
def regression_data(noise):
    inputs = torch.randn(SAMPLES, 12)
    return inputs, teacher(inputs, 4) + noise * torch.randn(SAMPLES, 4)


def gaussian_loss(outputs, targets):
    """A log-likelihood, which falls below zero."""
    mean, raw_scale = outputs.chunk(2, dim=1)
    scale = F.softplus(raw_scale) + 0.01
    return (scale.log() + 0.5 * ((targets - mean) / scale).square()).mean()


@seeded
def image_data():
    labels = torch.randint(8, (SAMPLES,))
    patterns = torch.randn(8, 1, 8, 8)
    images = patterns[labels] + 1.8 * torch.randn(SAMPLES, 1, 8, 8)
    for shift, part in enumerate(images.chunk(3)):
        part.copy_(part.roll(shift, -1))
    order = torch.randperm(SAMPLES)
    return images[order] / 2, labels[order]


def cnn():
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, stride=2, padding=1),
        nn.GroupNorm(2, 8),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(256, 8),
    )


@seeded
def text_data(drift):
    """Each token depends on the two before it. `drift` makes a related language."""
    logits = 1.5 * (torch.randn(VOCABULARY, 1, VOCABULARY) + torch.randn(1, VOCABULARY, VOCABULARY))
    logits = logits + torch.randn(VOCABULARY, VOCABULARY, VOCABULARY)
    table = (logits + drift * torch.randn(1, VOCABULARY, VOCABULARY)).softmax(-1)
    tokens = torch.randint(VOCABULARY, (SAMPLES, LENGTH + 1))
    for at in range(2, LENGTH + 1):
        tokens[:, at] = torch.multinomial(table[tokens[:, at - 2], tokens[:, at - 1]], 1)[:, 0]
    return tokens[:, :-1], tokens[:, 1:]


def token_loss(outputs, targets):
    return F.cross_entropy(outputs[:, 1:].flatten(0, 1), targets[:, 1:].flatten())


class Transformer(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.position = nn.Parameter(0.5 * torch.randn(LENGTH, width))
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        x = self.embedding(tokens) + self.position
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        x = x + self.down(F.relu(self.up(self.norm2(x))))
        return self.head(self.norm3(x))


class LoRA(nn.Module):
    def __init__(self, base, rank=4):
        super().__init__()
        self.base = base
        self.a = nn.Linear(base.in_features, rank, bias=False)
        self.b = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


@seeded
def pretrained():
    model, (inputs, targets) = Transformer(), text_data(0.0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.01, 1000)
    for rows in torch.randint(SAMPLES, (1000, 32)):
        optimizer.zero_grad()
        token_loss(model(inputs[rows]), targets[rows]).backward()
        optimizer.step()
        schedule.step()
    optimizer.zero_grad()
    return model.requires_grad_(False)


def lora():
    model = copy.deepcopy(pretrained())
    model.qkv, model.up, model.down = LoRA(model.qkv), LoRA(model.up), LoRA(model.down)
    return model


class Recurrent(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.gru(self.embedding(tokens))[0])


@seeded
def manifold_data():
    clean = teacher(torch.randn(SAMPLES, 5), 24)
    return clean + 0.3 * torch.randn_like(clean), clean + 0.3 * torch.randn_like(clean)


class Residual(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.first, self.head = nn.Linear(12, width), nn.Linear(width, 6)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.BatchNorm1d(width), *mlp(width, width, width)) for _ in range(2)
        )

    def forward(self, inputs):
        x = self.first(inputs)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


@seeded
def class_data():
    inputs = torch.randn(SAMPLES, 12)
    return inputs, (teacher(inputs, 6) + 0.3 * torch.randn(SAMPLES, 6)).argmax(1)


class Recommender(nn.Module):
    def __init__(self, width=12):
        super().__init__()
        self.users, self.items = nn.Embedding(60, width), nn.Embedding(60, width)
        self.head = mlp(3 * width, 32, 1)

    def forward(self, pairs):
        users, items = self.users(pairs[:, 0]), self.items(pairs[:, 1])
        return self.head(torch.cat([users, items, users * items], dim=1))


@seeded
def rating_data():
    pairs = torch.randint(60, (SAMPLES, 2))
    ratings = (torch.randn(60, 3) + 0.5) @ (torch.randn(3, 60) + 0.5)
    noise = 0.3 * torch.randn(SAMPLES, 1)
    return pairs, ratings[pairs[:, 0], pairs[:, 1], None] / ratings.std() + noise


class GraphNetwork(nn.Module):
    """A graph is a row for each node: its features, and then its links."""

    def __init__(self, width=24):
        super().__init__()
        self.first, self.head = nn.Linear(FEATURES, width), nn.Linear(width, 1)
        self.rounds = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(2))

    def forward(self, graphs):
        features, links = graphs.split([FEATURES, NODES], dim=-1)
        x = self.first(features)
        for layer in self.rounds:
            x = F.relu(layer(torch.cat([x, links @ x], dim=-1)))
        return self.head(x)


@seeded
def graph_data():
    """A node's class depends on its own features and on its neighbours'."""
    features = torch.randn(SAMPLES, NODES, FEATURES)
    links = (torch.rand(SAMPLES, NODES, NODES) < 0.3).float()
    links = links / links.sum(-1, keepdim=True).clamp(min=1)
    seen = torch.cat([features, links @ features], dim=-1).flatten(0, 1)
    scores = teacher(seen, 1).view(SAMPLES, NODES, 1)
    labels = scores + 0.3 * torch.randn_like(scores) > 0
    return torch.cat([features, links], dim=-1), labels.float()


class Denoiser(nn.Module):
    """A diffusion model. The last input is the noise level, which scales and shifts each layer."""

    def __init__(self, width=48):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(8, width), nn.Linear(width, width)])
        self.level = mlp(1, 16, 4 * width, activation=nn.SiLU)
        self.head = nn.Linear(width, 8)

    def forward(self, inputs):
        x, film = inputs[:, :-1], self.level(inputs[:, -1:]).unflatten(1, (2, 2, -1))
        for layer, (scale, shift) in zip(self.layers, film.permute(1, 2, 0, 3), strict=True):
            x = F.silu(F.layer_norm(layer(x), scale.shape[1:]) * (1 + scale) + shift)
        return self.head(x)


@seeded
def diffusion_data():
    clean, noise = teacher(torch.randn(SAMPLES, 2), 8), torch.randn(SAMPLES, 8)
    angle = torch.rand(SAMPLES, 1) * torch.pi / 2
    return torch.cat([angle.cos() * clean + angle.sin() * noise, angle], dim=1), noise


DESIGN = {
    "MLP": Problem(
        lambda: mlp(12, 48, 48, 4), lambda: regression_data(0.4), F.mse_loss, "2.weight"
    ),
    "Gaussian MLP": Problem(
        lambda: mlp(12, 48, 48, 8, activation=nn.SiLU),
        lambda: regression_data(0.1),
        gaussian_loss,
        "2.weight",
    ),
    "CNN": Problem(cnn, image_data, F.cross_entropy, "3.weight"),
    "Transformer": Problem(Transformer, lambda: text_data(0.0), token_loss, "up.weight", 16),
    "LoRA": Problem(lora, lambda: text_data(1.2), token_loss, "up.b.weight", 16),
    "GRU": Problem(Recurrent, lambda: text_data(0.5), token_loss, "gru.weight_hh_l0", 16),
    "Autoencoder": Problem(
        lambda: mlp(24, 48, 6, 48, 24, activation=nn.GELU), manifold_data, F.mse_loss, "4.weight"
    ),
    "Residual net": Problem(Residual, class_data, F.cross_entropy, "blocks.0.1.weight"),
    "Recommender": Problem(Recommender, rating_data, F.mse_loss, "items.weight"),
}
LITTLE_NOISE = {
    "Noiseless MLP": replace(DESIGN["MLP"], data=lambda: regression_data(0.0)),
    "Full-batch MLP": replace(DESIGN["MLP"], batch=256, is_full_batch=True),
    "Full-batch autoencoder": replace(DESIGN["Autoencoder"], batch=128, is_full_batch=True),
}
HELD_OUT = {
    "Graph network": Problem(
        GraphNetwork, graph_data, F.binary_cross_entropy_with_logits, "rounds.0.weight", 16
    ),
    "Diffusion model": Problem(Denoiser, diffusion_data, F.mse_loss, "layers.1.weight"),
}
