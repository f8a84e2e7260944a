import gzip
import math
import struct
import sys

import pytest
import torch

from nearone.trials import Runner, Trial
from nearone.workloads import BUILT_IN, load_workload
from nearone.workloads.images import FASHION_FOLDER

TEXT = "Grüße aus 東京, where the quick brown fox jumps.\n" * 40


def idx(values):
    header = struct.pack(f">3sB{values.dim()}I", b"\0\0\x08", values.dim(), *values.shape)
    return header + values.byte().numpy().tobytes()


@pytest.fixture
def fashion(tmp_path):
    """Images whose bright row is their label. The training files are gzipped."""
    labels = torch.arange(40) % 10
    images = torch.zeros(40, 28, 28)
    images[torch.arange(40), 2 * labels] = 255
    for name, values in ("images-idx3", images), ("labels-idx1", labels):
        (tmp_path / f"train-{name}-ubyte.gz").write_bytes(gzip.compress(idx(values)))
        (tmp_path / f"t10k-{name}-ubyte").write_bytes(idx(values[:20]))
    return tmp_path


@pytest.mark.parametrize("name", sorted(set(BUILT_IN) - {"reddi"}))
def test_each_one_learns(name, fashion):
    (fashion / "text").write_text(TEXT, encoding="utf-8")
    data = {"fashion": fashion, "transformer": fashion / "text"}.get(name.partition("-")[0])
    trial = Trial(lr=0.01, steps=30, batch_size=8, eval_every=30)
    (result,) = Runner(progress=False).run(load_workload(name, data), [trial])
    assert result.loss < 0.8 * result.curve[0][1]


def test_the_synthetic_problems_have_their_stated_answers():
    quadratic, reddi = load_workload("quadratic"), load_workload("reddi")
    model = quadratic.build()
    torch.testing.assert_close(quadratic.gradient(model), [torch.logspace(-1, 0, 20)])
    model = reddi.build()
    for position, slope in (0.5, 0.2), (-1.002, 0.0), (2.0, 100.2):
        model.position.data.fill_(position)
        assert reddi.gradient(model)[0].item() == pytest.approx(slope, abs=1e-4)


@pytest.mark.skipif(not FASHION_FOLDER.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_real_fashion_mnist():
    workload = load_workload("fashion-mlp")
    images, labels = workload.dataset.tensors
    assert labels.bincount().tolist() == [6000] * 10
    assert images[::10].float().mean() / 255 == pytest.approx(0.286, abs=0.005)
    assert len(workload.validation) == 10_000


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("t10k-labels-idx1-ubyte", None, "dataset-fashion-mnist"),
        ("t10k-labels-idx1-ubyte", b"", "not a whole IDX file"),
        ("t10k-labels-idx1-ubyte", idx(torch.zeros(20))[:-1], "not a whole IDX file"),
        ("t10k-labels-idx1-ubyte", idx(torch.zeros(19)), "one label from 0 to 9"),
        ("t10k-labels-idx1-ubyte", idx(torch.full((20,), 10)), "up to 10"),
        ("train-labels-idx1-ubyte.gz", b"<html>Not found</html>", "not a whole IDX file"),
    ],
    ids=["missing", "empty", "cut", "too few", "other classes", "not gzip"],
)
def test_bad_image_files(fashion, file, content, message):
    (fashion / file).unlink()
    if content is not None:
        (fashion / file).write_bytes(content)
    with pytest.raises((ValueError, OSError), match=message):
        load_workload("fashion-cnn", fashion)


def test_text_from_windows_is_the_same_text_and_the_held_out_part_is_unseen(tmp_path):
    path = tmp_path / "text"
    cut = math.floor(0.9 * 2000)
    text = "ab\n" * (cut // 3) + "é" * (2000 - cut)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    workload = load_workload("transformer", path)
    alphabet = workload.dataset.dataset.alphabet
    assert alphabet == "\nabé"
    for data, letters in (workload.dataset, "\nab"), (workload.validation, "é"):
        seen = torch.cat(workload.fetcher(data)(torch.arange(len(data)))).unique()
        assert "".join(alphabet[token] for token in seen) == letters


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("utf-16"), "Save it as UTF-8"),
        (1000 * "a".encode("utf-16-le"), "Save it as UTF-8"),
        (b"short", "at least"),
    ],
    ids=["utf-16", "utf-16 without a mark", "short"],
)
def test_bad_text(tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_workload("transformer", tmp_path / "text")


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[datasets\]"'):
        load_workload("digits-mlp")


OWN = """
import argparse, torch, nearone

argparse.ArgumentParser().parse_args()

def sized(path):
    data = torch.randn(int(path.read_text()), 2)
    return nearone.Workload(lambda: torch.nn.Linear(2, 1), data, lambda m, x: m(x).mean())

ready = nearone.Workload(lambda: torch.nn.Linear(2, 1), torch.randn(9, 2), lambda m, x: m(x).sum())
number = 3
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["nearone", "advise"])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "size").write_text("5")


@pytest.mark.usefixtures("own")
def test_a_workload_from_a_file_is_the_same_every_time():
    assert len(load_workload("own.py:sized", "size").dataset) == 5
    first, second = (load_workload("own.py:ready") for _ in range(2))
    assert first.name == "own.py:ready"
    assert torch.equal(first.dataset, second.dataset)


@pytest.mark.usefixtures("own")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mnist"], "choose from quadratic"),
        (["own.py"], "file.py:name"),
        (["gone.py:ready"], "There is no file"),
        (["own.py:redy"], "It has ready"),
        (["own.py:number"], "must be a nearone.Workload"),
        (["own.py:sized"], "with --data"),
        (["own.py:ready", "size"], "Leave out --data"),
        (["quadratic", "size"], "Leave out --data"),
    ],
)
def test_bad_names(arguments, message):
    with pytest.raises((ValueError, OSError), match=message):
        load_workload(*arguments)
