"""Five small problems, each with a validation loss that is still falling when its run ends."""

import sysconfig
from collections.abc import Callable
from functools import cache, partial, wraps
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from nearone.workloads import images, text

FOLDER = Path("runs/time_to_loss")
BERT = "google/bert_uncased_L-2_H-128_A-2"


class Problem(NamedTuple):
    model: Callable[[], nn.Module]
    data: Callable[[], dict]
    """The "training" and "validation" parts, each a tuple of inputs and targets."""
    loss: Callable
    batch_size: int
    steps: int
    """The length of AdamW's run, which sets the loss to reach."""
    first_lr: float = 0.004
    """Where every contender's search starts."""


def prepared(make):
    """Keep the tensors on disk, so that a timed script does not spend its time on parsing."""

    @cache
    @wraps(make)
    def load():
        path = FOLDER / f"{make.__name__}.pt"
        if not path.exists():
            FOLDER.mkdir(parents=True, exist_ok=True)
            torch.save(make(), path)
        return torch.load(path, mmap=True)

    return load


@prepared
def fashion():
    workload = images.fashion_mlp()
    validation = tuple(x[:5000].clone() for x in workload.validation.tensors)
    return {"training": workload.dataset.tensors, "validation": validation}


@prepared
def python_source():
    """About 4 MB of the standard library, as ASCII. A run sees under a tenth of it."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = bytearray(b"".join(path.read_bytes() for path in files))
    codes = torch.frombuffer(source, dtype=torch.uint8).clamp(max=127)
    rows = _shuffled_rows(codes, text.CONTEXT + 1)
    parts = {"validation": rows[:512], "training": rows[512:]}
    return {name: (x[:, :-1].clone(), x[:, 1:].clone()) for name, x in parts.items()}


@prepared
def masked_documentation():
    """Python's documentation with 15% of its tokens hidden, in the vocabulary that it uses."""
    from transformers import BertTokenizer

    tokenizer = BertTokenizer.from_pretrained(BERT)
    tokens = tokenizer(text.python_documentation(), verbose=False)["input_ids"]
    vocabulary, codes = torch.tensor([tokenizer.mask_token_id, *tokens]).unique(return_inverse=True)
    rows = _shuffled_rows(codes[1:], text.CONTEXT)
    is_hidden = torch.rand(rows.shape, generator=torch.Generator().manual_seed(0)) < 0.15
    inputs, targets = rows.where(~is_hidden, codes[0]), rows.where(is_hidden, -1)
    return {
        "vocabulary": vocabulary,
        "validation": (inputs[:384], targets[:384]),
        "training": (inputs[384:], targets[384:]),
    }


def _shuffled_rows(codes, length):
    rows = codes.unfold(0, length, length)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def mlp():
    layers = nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(images.Pixels(), nn.Flatten(), *layers)


def cnn():
    """Group norms, since batch norms' statistics would not fit Schedule-Free's averaged weights."""
    layers = [images.Pixels()]
    for inputs, outputs in (1, 16), (16, 32), (32, 64):
        convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1)
        layers += convolution, nn.GroupNorm(4, outputs), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 64), nn.ReLU(), nn.Linear(64, 10))


def bert():
    """Pretrained, less the rows of the tokens that the text never uses."""
    from transformers import BertForMaskedLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = BertForMaskedLM.from_pretrained(BERT, **no_dropout)
    kept, head = masked_documentation()["vocabulary"], model.cls.predictions
    head.decoder.weight = nn.Parameter(head.decoder.weight.detach()[kept])
    head.bias = head.decoder.bias = nn.Parameter(head.decoder.bias.detach()[kept])
    model.get_input_embeddings().weight = head.decoder.weight
    model.get_input_embeddings().padding_idx = None
    return model


def next_byte_loss(model, batch):
    return text.next_character_loss(model, [x.long() for x in batch])


def masked_token_loss(model, batch):
    inputs, targets = batch
    hidden = model.bert(inputs).last_hidden_state[targets >= 0]
    return nn.functional.cross_entropy(model.cls(hidden), targets[targets >= 0])


transformer = partial(text.CharTransformer, 128, text.CONTEXT)
PROBLEMS = {
    "MLP": Problem(mlp, fashion, images.classification_loss, 128, 1400),
    "CNN": Problem(cnn, fashion, images.classification_loss, 64, 600),
    "transformer, width 64": Problem(transformer, python_source, next_byte_loss, 16, 500),
    "transformer, width 128": Problem(
        partial(transformer, width=128), python_source, next_byte_loss, 16, 300
    ),
    "fine-tune": Problem(bert, masked_documentation, masked_token_loss, 16, 120, first_lr=0.001),
}
HELD_OUT = ("CNN", "transformer, width 128")
"""No default of `Muon.for_model` was chosen by looking at these."""
PRETRAINED = ("fine-tune",)
