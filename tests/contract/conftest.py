"""The contract suite. Each variant in `support.variants` meets it, on each back end."""

import pytest


@pytest.fixture(autouse=True)
def _on_every_backend(backend):
    return backend
