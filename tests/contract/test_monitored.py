import pytest
import torch
from support.pairs import assert_same, parameters, parameters_of, snapshot, tensors, train
from support.trajectory import Trajectory, flat

import nearone


@pytest.mark.parametrize("level", ["basic", "full"])
def test_weights_are_bit_identical_with_the_monitor(variant, level):
    plain, watched = (variant.build(parameters([(9000,), (7, 5)])) for _ in range(2))
    train(plain, range(7))
    with nearone.Monitor(watched, level=level, window=3):
        train(watched, range(7))
    assert_same(snapshot(watched), snapshot(plain))


@pytest.mark.core
def test_measures_equal_brute_force_and_no_bound_is_violated(variant):
    params = parameters(dtype=torch.float64)
    optimizer = variant.build([{"params": params[:1], "lr": 0.03}, {"params": params[1:]}])
    with nearone.Monitor(optimizer, level="full", window=3) as monitor:
        path = Trajectory(optimizer).run(7)
    for reference in (None, tensors(dtype=torch.float64, seed=5)):
        bounds = monitor.bounds(reference)
        for bound in bounds:
            expected = path.measure(bound.measure, reference, bound.steps)
            assert bound.measured == pytest.approx(expected, rel=1e-9)
            assert bound.value is None or bound.value >= expected - 1e-12
        for measure in ("momentum", "gradient"):
            expected = path.measure(measure, reference)
            assert monitor.measure(measure, reference) == pytest.approx(expected, rel=1e-9)
        valued = {bound.name for bound in bounds if bound.value is not None}
        if variant.outside_bounds:
            assert valued == {"cauchy-schwarz"}
        else:
            assert valued >= {"sharp", "lean", "cauchy-schwarz"}


def test_step_columns_equal_brute_force(variant, tmp_path):
    optimizer = variant.build(parameters([(8200,), (3,)], torch.float64))
    reference = [torch.ones_like(p) for p in parameters_of(optimizer)]
    with nearone.Monitor(optimizer, tmp_path, window=4, reference=reference):
        path = Trajectory(optimizer).run(10)
    from_start = path.before - path.before[torch.arange(10) // 4 * 4]
    expected = {
        "gradient_norm": path.gradient.norm(dim=1),
        "momentum_norm": path.momentum.norm(dim=1),
        "update_norm": (path.after - path.before).norm(dim=1),
        "max_gradient_square": path.gradient.square().amax(dim=1),
        "gradient_from_start": (path.gradient * from_start).sum(dim=1),
        "momentum_from_start": (path.momentum * from_start).sum(dim=1),
        "gradient_measure": (path.gradient * (path.before - flat(reference))).sum(dim=1),
        "momentum_measure": (path.momentum * (path.before - flat(reference))).sum(dim=1),
    }
    steps = nearone.load_run(tmp_path).steps
    for name, values in expected.items():
        assert steps[name] == pytest.approx(values.numpy(), rel=1e-9), name
