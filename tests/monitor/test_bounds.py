import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.pairs import parameters, parameters_of, tensors, train
from support.trajectory import Trajectory, flat

import nearone
from nearone import theory

THEOREMS = ["3.1", "3.2", "3.3", "3.4", "3.5", "3.6"]


def run(steps=40, alter=lambda optimizer, step: None, cls=nearone.Adam, **keywords):
    optimizer = cls(parameters(dtype=torch.float64), **{"lr": 0.05, **keywords})
    monitor = nearone.Monitor(optimizer, level="full", window=9)
    return monitor, Trajectory(optimizer).run(steps, lambda step: alter(optimizer, step))


def by_name(monitor, reference=None, measure="momentum"):
    return {bound.name: bound for bound in monitor.bounds(reference) if bound.measure == measure}


@pytest.mark.parametrize(("decay", "seed"), [(0.0, None), (0.3, 7)])
def test_sharp_bound_and_split_equal_their_definitions(decay, seed, backend):
    """(P3), (P4) and (I1), term by term from the stored run."""
    steps, beta1, beta2, eps = 20, 0.9, 0.95, 1e-3
    rates = 0.05 * (1.1 + torch.arange(steps, dtype=torch.float64).cos())

    def set_rate(optimizer, step):
        optimizer.param_groups[0]["lr"] = rates[step].item()

    monitor, path = run(
        steps, set_rate, nearone.AdamW, betas=(beta1, beta2), eps=eps, weight_decay=decay
    )
    reference = seed and tensors(dtype=torch.float64, seed=seed)
    theta = flat(reference) if reference else path.after[-1]

    v, ch = 0, []
    for t, g in enumerate(path.gradient, 1):
        v = beta2 * v + (1 - beta2) * g * g
        ch.append((1 - beta1**t) * ((v / (1 - beta2**t)).sqrt() + eps))
    ch = torch.stack(ch)
    w, x, delta = ch / rates[:, None], path.before - theta, path.after - path.before
    rises = w.diff(dim=0, prepend=0 * w[:1]).clamp(min=0)
    x_last, r = path.after[-1] - theta, beta1 / (1 - beta1)
    step, last = (w * delta**2).sum() / 2, (w[-1] * x_last**2).sum() / 2
    p3 = (rises * x**2).sum() / 2 - last + step + decay / 4 * (ch * theta**2).sum()
    lag = r * path.momentum[-1] @ x_last - r * (path.momentum * delta).sum()
    split = {
        "progress": (w[0] * x[0] ** 2).sum() / 2 - last,
        "drift": (w.diff(dim=0) * x[1:] ** 2).sum() / 2 - decay * (ch * path.before * x).sum(),
        "step": step,
        "lag": lag,
    }

    for measure, total in ("momentum", p3), ("gradient", p3 + lag):
        sharp = by_name(monitor, reference, measure)["sharp"]
        assert sharp.value == pytest.approx(total.item() / steps, rel=1e-9)
        assert sum(sharp.terms.values()) == pytest.approx(sharp.value, rel=1e-9)
    expected = {name: total.item() / steps for name, total in split.items()}
    assert monitor.split(reference) == pytest.approx(expected, rel=1e-8)

    iterates = torch.cat([x, x_last[None]])
    constants = monitor.constants(reference)
    assert constants["D_tilde"] == pytest.approx(iterates.square().max().item())
    assert constants["D"] == pytest.approx(iterates.square().amax(dim=0).sum().sqrt().item())
    assert constants["B"] == pytest.approx(path.gradient.norm(dim=1).max().item())
    assert constants["M"] == pytest.approx(path.gradient.square().max().item())
    lean = by_name(monitor, reference)["lean"]
    assert lean.terms["L1"] == pytest.approx(
        constants["D_tilde"] * rises.sum().item() / (2 * steps)
    )


@pytest.mark.parametrize("name", THEOREMS)
def test_each_theorem_is_recognised_and_evaluated(name):
    monitor, path = run(**nearone.theorem_settings(name))
    bounds = by_name(monitor)
    valued = {key for key in THEOREMS if bounds[f"theorem {key}"].value is not None}
    assert valued == ({"3.1", "3.3"} if name == "3.3" else {name})

    realised = monitor.constants()
    constants = theory.Constants(G=realised["B"], **realised)
    first = 2 if name == "3.2" else 1
    ks = range(first, 40) if name in ("3.1", "3.2") else [39]
    totals = [theory.theorem(name, constants, theory.Settings(lr=0.05), k).total for k in ks]
    bound = bounds[f"theorem {name}"]
    assert bound.value == pytest.approx(sum(totals) / len(totals))
    assert bound.steps == (first + 1, 40)
    assert bound.measured == pytest.approx(path.measure("momentum", steps=bound.steps), rel=1e-9)


def drop_a_gradient(optimizer, step):
    if step == 20:
        parameters_of(optimizer)[0].grad = None


def start_late(optimizer, step):
    if step < 9:
        parameters_of(optimizer)[0].grad = None


def halve_the_rate(optimizer, step):
    optimizer.param_groups[0]["lr"] = 0.05 if step < 30 else 0.025


def clear_the_state(optimizer, step):
    if step == 20:
        optimizer.state.clear()


def lower_the_maximum(optimizer, step):
    for state in optimizer.state.values():
        state["max_corrected_exp_avg_sq"].mul_(0.5 if step == 20 else 1)


def drop_the_maximum(optimizer, step):
    optimizer.param_groups[0]["monotone"] = step < 30


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"monotone": False}, "Condition (1.9)"),  # erratum E8
        ({"eps": 1e-8}, "eps=0"),
        ({"weight_decay": 0.1, "decoupled_weight_decay": True}, "weight decay"),
        ({"lr_power": 0.5}, "this run has lr_power"),
        ({"betas": (0.0, 0.9)}, "beta1 above 0"),
        ({"bias_correction": "none"}, "bias correction"),
        ({"alter": drop_a_gradient}, "no gradient"),
        ({"alter": start_late}, "no gradient"),
        ({"alter": halve_the_rate}, "changed during the run"),
        ({"alter": drop_the_maximum}, "changed during the run"),
        ({"alter": clear_the_state}, "not from the same steps"),
        ({"alter": lower_the_maximum}, "lowered from outside"),
        ({"steps": 1}, "starts at step 2"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_theorem_whose_conditions_fail_has_a_reason_and_no_value(changes, reason):
    monitor, _ = run(**nearone.theorem_settings("3.3") | changes)
    bound = by_name(monitor)["theorem 3.3"]
    assert bound.value is None
    assert reason in bound.status


def test_exponent_outside_the_theorems_range():
    bound = by_name(run(eps=0, monotone=True, lr_power=1.5)[0])["theorem 3.5"]
    assert bound.value is None
    assert "a < 1" in bound.status


def test_theorems_need_the_run_from_its_first_step():
    optimizer = nearone.Adam(parameters(), **nearone.theorem_settings("3.3"))
    train(optimizer, range(3))
    monitor = nearone.Monitor(optimizer, level="full")
    train(optimizer, range(5))
    bounds = by_name(monitor)
    assert "before the monitor began" in bounds["theorem 3.3"].status
    assert bounds["sharp"].value is not None


def kill_a_unit(optimizer, step):
    parameters_of(optimizer)[0].grad[0] = 0


def test_a_dead_unit_makes_the_theorem_infinite():
    bound = by_name(run(alter=kill_a_unit, **nearone.theorem_settings("3.3"))[0])["theorem 3.3"]
    assert bound.value == math.inf
    assert "v* is 0" in bound.status


def test_ordinary_adamw_run_has_a_finite_sharp_bound():
    def warm_up_and_decay(optimizer, step):
        optimizer.param_groups[0]["lr"] = 0.05 * min(step / 5, (39 - step) / 34)
        kill_a_unit(optimizer, step)

    monitor, path = run(alter=warm_up_and_decay, cls=nearone.AdamW)
    for measure in ("momentum", "gradient"):
        sharp = by_name(monitor, measure=measure)["sharp"]
        assert path.measure(measure, steps=sharp.steps) <= sharp.value < math.inf


@pytest.mark.filterwarnings("ignore:nearone")
@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    theorem=st.sampled_from(THEOREMS),
    groups=st.lists(
        st.fixed_dictionaries(
            {},
            optional={
                "lr": st.floats(1e-4, 1),
                "betas": st.tuples(st.floats(0, 0.999), st.floats(0, 0.9999)),
                "weight_decay": st.floats(0, 0.5),
                "decoupled_weight_decay": st.booleans(),
                "eps": st.floats(1e-8, 1),
            },
        ),
        min_size=1,
        max_size=2,
    ),
    rates=st.lists(st.sampled_from([0.0, 0.01, 0.5, 1.0]), min_size=1, max_size=4),
    gaps=st.sampled_from([99, 99, 3]),
    steps=st.integers(1, 25),
    seed=st.none() | st.integers(1, 9),
)
def test_no_bound_is_violated(theorem, groups, rates, gaps, steps, seed):
    params = parameters([(3,), (2,)], torch.float64)
    cut = [params] if len(groups) == 1 else [params[:1], params[1:]]
    groups = [{"params": part, **group} for part, group in zip(cut, groups, strict=True)]
    optimizer = nearone.Adam(groups, lr=0.1, **nearone.theorem_settings(theorem))
    monitor = nearone.Monitor(optimizer, level="full", window=6)
    base_rate = optimizer.param_groups[0]["lr"]

    def alter(step):
        optimizer.param_groups[0]["lr"] = base_rate * rates[step % len(rates)]
        if step % gaps == 1 and gaps < 99:
            params[1].grad = None

    path = Trajectory(optimizer).run(steps, alter)
    reference = seed and tensors([(3,), (2,)], torch.float64, seed)
    for bound in monitor.bounds(reference):
        expected = path.measure(bound.measure, reference, bound.steps)
        assert bound.measured == pytest.approx(expected, rel=1e-8, abs=1e-12)
        if bound.value is None:
            assert bound.name not in ("sharp", "cauchy-schwarz"), bound.status
        else:
            assert bound.value >= expected - 1e-9 * abs(expected) - 1e-12, bound
