"""The small training jobs behind the benchmarks of accuracy."""

import torch
from torch import nn

from nearone.cli import demo
from nearone.workloads import text


class Job:
    def __init__(self, model, data, loss, batch_size, scored=128):
        self.model, self.data, self.loss, self.batch_size = model, data, loss, batch_size
        generator = torch.Generator().manual_seed(0)
        self._held = torch.randperm(len(data), generator=generator)[: scored * batch_size]

    def train(self, optimizer, rates, model=None):
        """A step for each rate."""
        for rate in rates:
            group = optimizer.param_groups[0]
            # torchao insists that its rate stay one tensor.
            group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate
            optimizer.zero_grad()
            batch = self.data[torch.randint(len(self.data), (self.batch_size,))]
            self.loss(model or self.model, batch).backward()
            optimizer.step()

    @torch.no_grad()
    def score(self, model=None):
        """The training loss, on `scored` fixed batches."""
        losses = [self.loss(model or self.model, self.data[rows]) for rows in self._held.chunk(16)]
        return torch.stack(losses).mean().item()


def transformer(seed):
    """The demo's."""
    torch.manual_seed(seed)
    data = text.Characters(text.python_documentation(), text.CONTEXT)
    model = text.CharTransformer(len(data.alphabet), text.CONTEXT)
    return Job(model, data, text.next_character_loss, demo.BATCH_SIZE)


def character_mlp(seed):
    torch.manual_seed(seed)
    data = text.Characters(text.python_documentation(), 8)
    size = len(data.alphabet)
    layers = nn.Embedding(size, 16), nn.Flatten(), nn.Linear(128, 128), nn.ReLU()

    def loss(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1][:, -1])

    return Job(nn.Sequential(*layers, nn.Linear(128, size)), data, loss, 64)


def linear_decay(lr, steps):
    return [lr * (1 - step / steps) for step in range(steps)]
