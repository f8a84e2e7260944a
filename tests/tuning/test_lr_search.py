"""The rates that a search asks for next."""

import math

import pytest

from nearone.tuning.lr_search import next_rates


@pytest.mark.parametrize(
    ("scores", "widened", "refined"),
    [
        ({1: 0.5}, [0.25, 4], [0.25, 4]),
        ({1: 0.5, 16: 0.1}, [64], [4, 64]),
        ({16: 0.5, 1: 0.1}, [0.25], [0.25, 4]),
        ({1: 0.5, 16: 0.1, 64: 0.2}, [], [4, 32]),
        ({16: math.inf, 1: math.inf}, [0.25], [0.25, 4]),
    ],
)
def test_it_widens_at_an_edge_and_refines_on_request(scores, widened, refined):
    assert next_rates(scores, 4) == widened
    assert next_rates(scores, 4, refine=True) == refined
