"""Classifying small images: scikit-learn's digits, and Fashion-MNIST."""

import gzip
import math
import struct
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from nearone.workloads.workload import Workload

FASHION_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # where Debian's package puts it
_CLASSES = 10
_DIGITS_HELD_OUT = 360


class Pixels(nn.Module):
    """Bytes to numbers around zero. Data kept as bytes is a quarter as much to send to a worker."""

    def forward(self, images: Tensor) -> Tensor:
        return images.unsqueeze(1) / 127.5 - 1


def mlp(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(
        Pixels(), nn.Flatten(), nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, _CLASSES)
    )


def logistic(inputs: int) -> nn.Module:
    return nn.Sequential(Pixels(), nn.Flatten(), nn.Linear(inputs, _CLASSES))


def cnn() -> nn.Module:
    return nn.Sequential(
        Pixels(),
        nn.Conv2d(1, 8, kernel_size=4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 16, kernel_size=4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 7 * 7, _CLASSES),
    )


def classification_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    images, labels = batch
    return functional.cross_entropy(model(images), labels)


def digits_logistic() -> Workload:
    return _digits("digits-logistic", partial(logistic, 8 * 8))


def digits_mlp() -> Workload:
    return _digits("digits-mlp", partial(mlp, 8 * 8, 128))


def fashion_mlp(folder: Path = FASHION_FOLDER) -> Workload:
    return _fashion("fashion-mlp", partial(mlp, 28 * 28, 64), folder)


def fashion_cnn(folder: Path = FASHION_FOLDER) -> Workload:
    return _fashion("fashion-cnn", cnn, folder)


def _digits(name: str, model: Callable[[], nn.Module]) -> Workload:
    try:
        from sklearn.datasets import load_digits  # type: ignore[import-untyped]
    except ImportError as error:
        raise ImportError(
            f'{name} needs scikit-learn. In nearone\'s clone, run: pip install ".[datasets]"'
        ) from error
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images = (torch.from_numpy(digits.images) * 255 / 16).round().byte()
    labels = torch.from_numpy(digits.target).long()
    held_out, training = (
        TensorDataset(images[part], labels[part]) for part in order.tensor_split([_DIGITS_HELD_OUT])
    )
    return Workload(
        model, training, classification_loss, validation=held_out, eval_batch_size=2048, name=name
    )


def _fashion(name: str, model: Callable[[], nn.Module], folder: Path) -> Workload:
    training, held_out = (_labelled_images(folder, part) for part in ("train", "t10k"))
    return Workload(model, training, classification_loss, validation=held_out, name=name)


def _labelled_images(folder: Path, part: str) -> TensorDataset:
    images = read_idx(_find(folder, f"{part}-images-idx3-ubyte"))
    labels = read_idx(_find(folder, f"{part}-labels-idx1-ubyte")).long()
    if images.shape != (*labels.shape, 28, 28) or labels.max() >= _CLASSES:
        raise ValueError(
            f"The {part} files in {folder} are not in Fashion-MNIST's form, one label from 0 to 9 "
            f"for each image of 28 × 28: there are {tuple(images.shape)} pixels and "
            f"{tuple(labels.shape)} labels up to {labels.max()}."
        )
    return TensorDataset(images, labels)


def _find(folder: Path, name: str) -> Path:
    for path in folder / name, folder / f"{name}.gz":
        if path.is_file():
            return path
    raise FileNotFoundError(
        f"There is no {name} or {name}.gz in {folder}. Name the folder of Fashion-MNIST's four "
        "IDX files with --data, or install Debian's package dataset-fashion-mnist."
    )


def read_idx(path: Path) -> Tensor:
    """An IDX file of unsigned bytes, which is gzipped if its name ends in .gz."""
    damaged = f"{path} is not a whole IDX file of bytes. Fetch it again."
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        kind, dimensions = struct.unpack_from(">3sB", raw)
        shape = struct.unpack_from(f">{dimensions}I", raw, offset=4)
    except (EOFError, gzip.BadGzipFile, zlib.error, struct.error) as error:
        raise ValueError(damaged) from error
    values = bytearray(raw[4 + 4 * dimensions :])
    if kind != b"\0\0\x08" or not values or len(values) != math.prod(shape):
        raise ValueError(damaged)
    return torch.frombuffer(values, dtype=torch.uint8).reshape(shape).clone()
