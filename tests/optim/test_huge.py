import os

import pytest
import torch

import nearone


@pytest.mark.skipif(not os.environ.get("NEARONE_HUGE"), reason="needs 9 GB; set NEARONE_HUGE=1")
def test_offsets_past_2_to_the_31():
    p = torch.zeros(2**31 + 8, dtype=torch.bfloat16)
    p.grad = torch.ones_like(p)
    nearone.SGD([p], lr=0.5).step()
    assert p.min() == p.max() == -0.5
