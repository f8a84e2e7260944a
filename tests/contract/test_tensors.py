import weakref

import pytest
import torch
from support.pairs import (
    Pair,
    assert_near,
    assert_same,
    parameters,
    set_gradients,
    snapshot,
    tensors,
    train,
    widened,
)
from torch.nn import Parameter

from nearone.engine.plan import Plan


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_sizes_around_vector_and_chunk_edges(variant, dtype, backend, eager_positions):
    shapes = [(n,) for n in (1, 15, 16, 17, 8191, 8193)] + [(3, 50_001)]
    Pair(variant, parameters(shapes, dtype)).run(3)
    assert bool(eager_positions) == (backend == "eager")


@pytest.mark.core
def test_mixed_dtypes_and_groups(variant):
    params = parameters() + parameters(dtype=torch.float64)

    def arrange(ps):
        return [{"params": ps[::2], "weight_decay": 0.0}, {"params": ps[1::2], "lr": 0.03}]

    Pair(variant, params, arrange).run()


def test_gradient_transposed_against_its_parameter(variant, backend, eager_positions):
    pair = Pair(variant, parameters([(6, 6), (7, 5), (9,)]))

    def transpose():
        for p in pair.params[:2]:
            p.grad = p.grad.T.contiguous().T

    pair.run()
    pair.run(alter=transpose)
    assert (2 in eager_positions) == (backend == "eager"), "an odd tensor must not slow the rest"
    eager_positions.clear()
    pair.run()
    assert bool(eager_positions) == (backend == "eager")


def test_gradient_that_is_expanded_or_lazily_negated(variant):
    pair = Pair(variant, parameters([(4, 6), (1,)]))

    def disguise():
        first, second = pair.params
        first.grad = first.grad[:1].expand(4, 6)
        second.grad = torch.complex(second.grad, second.grad).conj().imag

    pair.run()
    pair.run(alter=disguise)


def test_gradients_that_are_unaligned_views_into_one_bucket(variant):
    pair = Pair(variant)

    def into_bucket():
        bucket = torch.cat([torch.zeros(1), *(p.grad.flatten() for p in pair.params)])[1:]
        for p, view in zip(
            pair.params, bucket.split([p.numel() for p in pair.params]), strict=True
        ):
            p.grad = view.view_as(p)

    pair.run(alter=into_bucket)


def test_strided_view_leaves_its_neighbours_alone(variant):
    (whole,) = tensors([(6, 10)])
    neighbours = whole[:, 1::2].clone()
    Pair(variant, [Parameter(whole[:, ::2])]).run()
    assert_same(whole[:, 1::2], neighbours)


def test_channels_last_takes_the_fast_path(variant, backend, eager_positions):
    weights = tensors([(4, 3, 5, 5), (4, 3, 1, 1)])
    Pair(variant, [Parameter(w.to(memory_format=torch.channels_last)) for w in weights]).run()
    assert bool(eager_positions) == (backend == "eager")


def test_late_gradient_starts_at_its_own_first_step(variant):
    pair = Pair(variant)
    untouched = pair.params[1].detach().clone()
    pair.run(100, alter=lambda: setattr(pair.params[1], "grad", None))
    assert_same(pair.params[1].detach(), untouched)
    pair.run(3)


def test_gradients_that_come_and_go(variant):
    pair = Pair(variant)

    def drop_some():
        for index, p in enumerate(pair.params):
            if pair.steps >> index & 1:
                p.grad = None

    pair.run(20, alter=drop_some)


def test_empty_group_and_degenerate_tensors(variant):
    params = parameters([(0,), (), (3, 0, 2), (1, 1)])
    Pair(variant, params, lambda ps: [{"params": []}, {"params": ps}]).run()


def test_step_without_any_gradient_changes_nothing(variant):
    optimizer = variant.build(parameters())
    before = snapshot(optimizer)
    optimizer.step()
    optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_group_added_mid_run(variant):
    pair = Pair(variant, arrange=lambda ps: ps[:2])
    pair.run()
    pair.ours.add_param_group({"params": pair.params[2], "lr": 0.05})
    pair.theirs.add_param_group({"params": pair.twins[2], "lr": 0.05})
    pair.run()


def test_parameter_listed_twice_is_stepped_twice(variant):
    with pytest.warns(UserWarning, match="duplicate parameters"):
        pair = Pair(variant, parameters([(40_000,), (3,)]), lambda ps: [*ps, ps[0]])
    if variant.settings.get("momentum") and variant.cls.__name__ == "SGD":
        # torch's two copies each start a buffer of their own, and it then drops one.
        pair.theirs.param_groups[0]["params"].pop()
        pair.ours.param_groups[0]["params"].pop()
        pair.run(1)
        pair.theirs.param_groups[0]["params"].append(pair.twins[0])
        pair.ours.param_groups[0]["params"].append(pair.params[0])
    pair.run()


def test_parameters_that_share_memory(variant):
    (ours,) = tensors([(60_000,)])
    theirs = widened(ours)
    pair = Pair(variant, [Parameter(ours[:50_000]), Parameter(ours[10_000:])])
    pair.twins[0].data, pair.twins[1].data = theirs[:50_000], theirs[10_000:]
    pair.run()


def test_parameters_that_come_to_share_memory(variant):
    pair = Pair(variant, parameters([(50_000,), (50_000,)]))
    pair.run(2)
    for first, second in (pair.params, pair.twins):
        both = torch.cat([first.data, second.data])
        first.data, second.data = both[:50_000], both[10_000:60_000]
    pair.run(2)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex_equals_its_real_view(variant, dtype):
    params = parameters(dtype=dtype)
    reals = [Parameter(torch.view_as_real(p.detach()).clone()) for p in params]
    optimizers = [variant.build(ps, weight_decay=0.1) for ps in (params, reals)]
    for step in range(6):
        set_gradients(params, step)
        if step >= 3:
            params[0].grad = params[0].grad.conj()
        for p, real in zip(params, reals, strict=True):
            real.grad = torch.view_as_real(p.grad.resolve_conj()).clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_near([torch.view_as_real(p) for p in params], reals)


def test_sparse_gradient(variant):
    pair = Pair(variant)
    pair.run(2)

    def sparsen():
        rows = torch.tensor([[4, 1, 4]])  # uncoalesced, as an embedding's is
        p = pair.params[0]
        p.grad = torch.sparse_coo_tensor(rows, p.grad[:3], p.shape, check_invariants=True)

    if variant.cls.__name__ in ("SGD", "Adagrad"):
        pair.run(alter=sparsen)
        return
    before = snapshot(pair.ours)
    with pytest.raises(RuntimeError, match="sparse gradients, and parameter 0 of group 0"):
        pair.run(alter=sparsen)
    assert_same(snapshot(pair.ours), before)


def test_backward_through_a_graph_from_before_the_step_raises(variant):
    used, idle = params = parameters([(4,), (4,)])
    optimizer = variant.build(params)
    train(optimizer, range(2))
    stale, sound = (used * used).sum(), (idle * idle).sum()
    idle.grad = None
    optimizer.step()
    sound.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_gradients_are_left_alone_and_not_kept_alive(variant):
    params = parameters()
    optimizer = variant.build(params)
    for step in range(2):
        set_gradients(params, step)
        before = [p.grad.clone() for p in params]
        optimizer.step()
        assert_same([p.grad for p in params], before)
        gradient = weakref.ref(params[0].grad)
        optimizer.zero_grad()
        assert gradient() is None


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: p.untyped_storage().resize_(0), "freed"),
        (lambda p: p.grad.untyped_storage().resize_(0), "freed"),
        (lambda p: p.grad.untyped_storage().resize_(16), "freed"),
        (lambda p: setattr(p, "data", torch.zeros(5)), "its gradient is"),
        (lambda p: setattr(p.grad, "data", torch.zeros(5)), "its gradient is"),
        (lambda p: setattr(p, "data", torch.zeros(1).expand(p.shape)), "expanded"),
    ],
    ids=[
        "freed weights",
        "freed gradient",
        "shrunk gradient",
        "resized weights",
        "resized gradient",
        "expanded",
    ],
)
def test_unusable_tensor_raises_before_anything_changes(variant, spoil, message):
    params = parameters()
    optimizer = variant.build(zip("abc", params, strict=True))
    train(optimizer, range(2))
    before = params[0].detach().clone()
    spoil(params[2])
    with pytest.raises(RuntimeError, match=message) as error:
        optimizer.step()
    assert "c " in str(error.value)
    assert_same(params[0].detach(), before)


def test_thread_count_changes_nothing(variant, set_threads):
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        optimizer = variant.build(parameters([(50_001,), (3,), (20_000,)]))
        train(optimizer, range(3))
        results.append(snapshot(optimizer))
    assert_same(results[1:], results[:1] * 2)


def test_parameters_that_join_one_by_one(variant, monkeypatch):
    """As per-sample codes do. A plan for each would take time quadratic in their number."""
    plans, start = [], Plan.__init__
    monkeypatch.setattr(Plan, "__init__", lambda *given: plans.append(1) or start(*given))
    pair = Pair(variant, parameters([(3,)] * 24))

    def keep_two():
        for index, p in enumerate(pair.params):
            if index not in (pair.steps, pair.steps // 2):
                p.grad = None

    pair.run(24, alter=keep_two)
    assert len(plans) == 1
    pair.run(2)


def test_group_whose_parameters_become_a_tuple(variant):
    pair = Pair(variant)
    pair.run(2)
    pair.ours.param_groups[0]["params"] = tuple(pair.params)
    pair.run(2)
    pair.params[0].data = pair.params[0].data.clone()
    pair.run(2)
