import pytest
import torch
from support.pairs import assert_same, parameters, parameters_of, snapshot, train, widened
from torch.nn import Parameter

import nearone


def test_mean_path_is_float64s_and_resumes_bit_for_bit_under_a_monitor(packable):
    """All elements get the same gradients, so only the rounding sets them apart."""
    p, twin = Parameter(torch.ones(3001)), Parameter(torch.ones(1).double())
    ours, theirs = packable.build([p], state_dtype="packed"), packable.reference([twin])
    for step in range(12):
        p.grad = torch.full_like(p, 1.5 - step % 3)
        twin.grad = widened(p.grad[:1])
        ours.step()
        theirs.step()
    assert p.mean().item() - 1 == pytest.approx(twin.item() - 1, rel=0.02)
    state = ours.state[p]
    assert state["packed_moments"].dtype == torch.int16
    assert not state.keys() & {"exp_avg", "exp_avg_sq", "exp_inf"}

    resumed = packable.build([Parameter(p.detach().clone())])
    resumed.load_state_dict(ours.state_dict())
    train(ours, range(2))
    with nearone.Monitor(resumed):
        train(resumed, range(2))
    assert_same(snapshot(resumed), snapshot(ours))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_every_back_end_and_thread_count_stores_the_same_words(
    dtype, backend, eager_positions, monkeypatch, set_threads
):
    def words():
        params = parameters([(20_003,), (7, 5), (), (0,)], dtype)
        optimizer = nearone.AdamW(params, state_dtype="packed", max_grad_norm=1.0, ema_power=3)
        train(optimizer, range(3))
        return torch.cat([optimizer.state[p]["packed_moments"].flatten() for p in params])

    set_threads(1)
    mine = words()
    assert bool(eager_positions) == (backend == "eager")
    set_threads(3)
    assert_same(words(), mine)
    monkeypatch.undo()  # back to the CPU's kernel, whose last bits may tip a rounding
    assert (words() != mine).sum() <= 5


def test_strided_and_complex_parameters():
    whole = torch.randn(6, 10, generator=torch.Generator().manual_seed(0))
    runs = []
    for state_dtype in (None, "packed"):
        params = [Parameter(whole.clone()[:, ::2]), *parameters([(5,)], torch.complex64)]
        runs.append(nearone.Adam(params, state_dtype=state_dtype))
        train(runs[-1], range(3))
        runs[-1].load_state_dict(runs[-1].state_dict())
    plain, packed = map(parameters_of, runs)
    torch.testing.assert_close(packed[0], plain[0], rtol=0, atol=5e-4)
    assert_same(packed[1], plain[1])  # which is not packed


def test_bad_gradients_spoil_only_their_own_weights():
    (p,) = parameters([(40,)])
    optimizer = nearone.Adam([p], state_dtype="packed")
    for _ in range(3):
        p.grad = torch.ones(40)
        p.grad[[3, 20, 39]] = torch.tensor([torch.nan, 1e30, torch.inf])
        optimizer.step()
    assert p.isnan().nonzero().flatten().tolist() == [3, 39]
