"""Next-character prediction with a small transformer."""

from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Subset

from nearone.workloads.workload import Workload

CONTEXT = 32
_HELD_OUT = 0.1
_MIN_CHARACTERS = 1000


def python_documentation() -> str:
    """Half a megabyte of English that ships with Python."""
    return "\n".join(topics[name] for name in sorted(topics))


class Characters(torch.utils.data.TensorDataset):
    """Every run of `context` characters of a text, each with the run one character later."""

    def __init__(self, text: str, context: int) -> None:
        if len(text) <= context:
            raise ValueError(f"The text has {len(text)} characters; it needs over {context}.")
        codes = torch.frombuffer(bytearray(text.encode("utf-32-le")), dtype=torch.int32)
        alphabet, tokens = codes.unique(return_inverse=True)
        self.alphabet = "".join(map(chr, alphabet.tolist()))
        super().__init__(tokens[:-1].unfold(0, context, 1), tokens[1:].unfold(0, context, 1))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.attention_in = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width)
        self.mlp_out = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        projected = self.attention_in(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        mixed: Tensor = self.attention_out(attended.transpose(1, 2).flatten(2))
        x = x + mixed
        change: Tensor = self.mlp_out(functional.gelu(self.mlp_in(self.mlp_norm(x))))
        return x + change


class CharTransformer(nn.Module):
    """A decoder in the style of GPT-2."""

    def __init__(
        self, alphabet_size: int, context: int, width: int = 64, layers: int = 2, heads: int = 4
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(alphabet_size, width)
        self.positions = nn.Parameter(torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, alphabet_size)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions[: tokens.shape[1]]
        logits: Tensor = self.head(self.norm(self.blocks(x)))
        return logits


def next_character_loss(model: nn.Module, batch: tuple[Tensor, ...]) -> Tensor:
    """Cross-entropy in nats a character."""
    inputs, targets = batch
    return functional.cross_entropy(model(inputs).flatten(0, 1).float(), targets.flatten())


def transformer(path: Path | None = None) -> Workload:
    """The demo's model on a UTF-8 text, by default Python's documentation.

    The last tenth is held out, and no run of characters crosses into it.
    """
    text = python_documentation() if path is None else _read(path)
    data = Characters(text, CONTEXT)
    cut = int(len(text) * (1 - _HELD_OUT))
    return Workload(
        partial(CharTransformer, len(data.alphabet), CONTEXT),
        Subset(data, range(cut - CONTEXT)),
        next_character_loss,
        validation=Subset(data, range(cut, len(data), CONTEXT)),
        eval_batch_size=64,
        name="transformer",
    )


def _read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    if text.count("\0") > len(text) / 10:  # UTF-16 without its mark passes for UTF-8
        raise ValueError(f"{path} is not UTF-8 text (it is full of zero bytes). Save it as UTF-8.")
    if len(text) < _MIN_CHARACTERS:
        raise ValueError(
            f"{path} has {len(text)} characters. Give a text of at least {_MIN_CHARACTERS:,}."
        )
    return text
