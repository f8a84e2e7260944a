"""The integrations' libraries are optional."""

import importlib
import re
import subprocess
import sys

import pytest

EXTRAS = ["lightning", "tensorboard", "transformers"]


def test_importing_nearone_loads_none_of_them():
    code = "import sys, nearone; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "nearone" in loaded
    assert not loaded & {*EXTRAS, "accelerate", "nearone.integrations"}


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_missing_one_names_its_install_command(extra, monkeypatch):
    module = f"nearone.integrations.{extra}"
    for name in [name for name in sys.modules if name.startswith(f"{extra}.")]:
        monkeypatch.delitem(sys.modules, name)
    for name in (module, "torch.utils.tensorboard"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ModuleNotFoundError, match=re.escape(f'pip install ".[{extra}]"')):
        importlib.import_module(module)
