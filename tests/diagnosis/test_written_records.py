"""Made-up records, so that each shows exactly one thing."""

import math
import subprocess
import sys
from time import process_time
from types import SimpleNamespace

import numpy as np
import pytest

from nearone import diagnose


def kinds(diagnosis):
    return [finding.kind for finding in diagnosis.findings]


def figures(diagnosis):
    return {figure.name: figure for figure in diagnosis.figures}


def at(when, value):
    return lambda step, usual: np.where(step == when, value, usual)


def since(when, value):
    return lambda step, usual: np.where(step >= when, value, usual)


def every(period, change=lambda step, usual: usual):
    return lambda step, usual: np.ma.masked_where(step % period, change(step, usual))


def flat(step, usual):
    return usual - 3 * step**-0.3


def descending(step, usual):
    return usual - 0.3


def window(first, last, **layers):
    names = ["a.weight", "a.bias", "b.weight", "c.weight"]
    usual = dict.fromkeys(["weight_norm", "gradient_norm", "update_norm", "moved"], [1.0] * 4)
    return {"first_step": first, "step": last, "layers": {"name": names, **usual, **layers}}


def test_a_run_a_path_and_a_snapshot_agree(record):
    run = record(loss=at(500, 50))
    monitor = SimpleNamespace(snapshot=lambda: run)
    assert diagnose(run) == diagnose(run.path) == diagnose(str(run.path)) == diagnose(monitor)
    with pytest.raises(TypeError, match="got dict"):
        diagnose({})


def test_it_needs_no_torch(record):
    code = "import sys, nearone; nearone.diagnose(sys.argv[1]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, record().path]).returncode == 0


def test_the_text_leads_with_the_verdict_and_labels_figures(record):
    diagnosis = diagnose(record(loss=at(500, 50)))
    lines = str(diagnosis).splitlines()
    assert lines[0] == "Warning: spike at step 500."
    assert lines[1].startswith("Next: Keep going")
    assert "Steps: 1,000 (exact)" in lines
    assert not figures(diagnosis)["Loss now"].exact


def test_a_run_without_steps_is_not_healthy(record):
    diagnosis = diagnose(record(0))
    assert (diagnosis.headline, diagnosis.action.kind) == ("Warning: no steps", "check")


@pytest.mark.parametrize("steps", [1, 2, 9, 21, 200])
def test_short_runs_are_healthy(record, steps):
    diagnosis = diagnose(record(steps))
    assert (diagnosis.verdict, diagnosis.action.kind) == ("healthy", "keep going")
    assert ("rate was not judged" in str(diagnosis)) == (steps < 150)


@pytest.mark.parametrize(
    "loss",
    [None, every(10), every(250), lambda step, usual: usual - 2, lambda step, usual: usual - 99],
    ids=["none", "every 10", "every 250", "through zero", "negative"],
)
def test_any_way_of_logging_the_loss(record, loss):
    assert diagnose(record(loss=loss)).verdict == "healthy"
    assert kinds(diagnose(record(loss=loss, gradient_from_start=descending))) == ["rate too low"]
    (spike,) = diagnose(record(loss=loss, gradient_norm=at(505, 100))).findings
    assert (spike.kind, spike.step) == ("spike", 505)


@pytest.mark.parametrize(
    ("changes", "step"),
    [
        ({"loss": since(903, 9)}, 903),
        ({"loss": lambda step, usual: np.where(step >= 903, 2, usual - 3)}, 903),
        ({"loss": every(20, since(903, 9))}, 920),
        ({"loss": every(20, since(903, 9)), "lr": since(902, 1)}, 902),
        ({"loss": None, "gradient_norm": since(903, 1e4)}, 903),
    ],
    ids=["plain", "negative", "seldom logged", "jump of the rate", "no loss"],
)
def test_divergence(record, changes, step):
    diagnosis = diagnose(record(**changes))
    assert diagnosis.headline == f"Broken: diverged at step {step}"
    assert 895 <= diagnosis.action.step < 903
    assert ("rate too high" in kinds(diagnosis)) == ("lr" in changes)


def test_a_spike_says_whether_the_run_recovered(record):
    def lasting(step, usual):
        return np.where(step == 700, 50, usual + 0.3 * (step > 700))

    assert "too early" in diagnose(record(loss=at(999, 50))).findings[0].text
    diagnosis = diagnose(record(loss=lasting))
    assert "has not recovered" in diagnosis.findings[0].text
    assert (diagnosis.verdict, diagnosis.action.kind) == ("warning", "go back")


@pytest.mark.parametrize("seed", range(5))
def test_noisy_dips_are_no_recovery(record, seed):
    def loss(step, _):
        noise = np.random.default_rng(seed).normal(0, 0.06, len(step))
        return np.where(step == 700, 50, 0.31 + np.exp(-step / 50) + 0.11 * (step > 700) + noise)

    (spike,) = diagnose(record(loss=loss)).findings
    assert "has not recovered:" in spike.text


def test_a_restart_may_give_back_what_the_decay_gained(record):
    def restart(step, usual):
        return usual * np.where((step > 800) & (step < 900), 0.01, 1)

    assert diagnose(record(lr=restart, loss=since(900, 2.5))).verdict == "healthy"
    assert diagnose(record(lr=restart, loss=since(900, 9))).verdict == "broken"


def test_of_many_spikes_the_largest_are_listed(record):
    def growing(step, usual):
        return np.where(step % 100, usual, 10 ** (step / 100))

    diagnosis = diagnose(record(loss=growing))
    assert [finding.step for finding in diagnosis.findings] == [1000, 900, 800]
    assert "9 other spikes" in diagnosis.findings[0].text


def test_a_clipped_spike_is_seen_and_located(record):
    layers = {"name": ["a", "b"], "gradient_norm": [1, 260], "usual_gradient_norm": [1, 1]}
    events = [
        {"step": step, "kind": "gradient spike", "tensor": "b", "layers": layers}
        for step in (200, 600)  # the columns show nothing at the first
    ]
    run = record(gradient_norm=at(600, 2), unclipped_gradient_norm=at(600, 260), events=events)
    diagnosis = diagnose(run)
    (spike,) = diagnosis.findings
    assert (spike.kind, spike.step, spike.tensors) == ("spike", 600, ("b",))
    assert "to 260" in spike.text
    share = figures(diagnosis)["Share of steps clipped"]
    assert (share.value, share.exact) == (0.001, True)


def test_often_clipped(record):
    def ceiling(step, usual):
        return np.minimum(usual, 0.1)

    inferred = diagnose(record(gradient_norm=ceiling))
    known = diagnose(
        record(
            gradient_norm=ceiling,
            unclipped_gradient_norm=lambda _, usual: usual,
            gradient_from_start=lambda _, usual: usual / 10,
        )
    )
    assert figures(known)["Loss due to noise in steps 501 to 1,000"].value > 0.04
    assert kinds(inferred) == kinds(known) == ["often clipped"]
    assert not inferred.findings[0].figures[0].exact
    assert "rate was not judged" in str(inferred)
    assert "limit to about 2" in known.next_step
    assert kinds(diagnose(record(gradient_norm=lambda _, usual: np.minimum(usual, 1.1)))) == []


@pytest.mark.parametrize("period", [1, 10, 50])
@pytest.mark.parametrize("own", [None, lambda _, usual: 0.1], ids=["alone", "beside the column"])
def test_a_trainer_logs_the_norm_before_clipping(record, period, own):
    def norm(step):
        return np.ma.masked_where(step % period, np.where(step == 600, 260, 1.0))

    run = record(
        gradient_norm=lambda *_: 0.1,
        unclipped_gradient_norm=own,
        gradient_from_start=lambda _, usual: usual / 10,
        logs={"unclipped_gradient_norm": norm},
    )
    diagnosis = diagnose(run)
    spikes = [finding.step for finding in diagnosis.findings if finding.kind == "spike"]
    assert spikes == [600]
    assert "often clipped" in kinds(diagnosis)
    share = figures(diagnosis)["Share of steps clipped"]
    assert (share.value, share.exact) == (1, period == 1)
    noise = figures(diagnosis)["Loss due to noise in steps 501 to 1,000"]
    assert noise.value == pytest.approx(0.05, rel=0.5)


def test_a_logged_norm_that_differs_by_rounding_is_no_clipping(record):
    def norm(step):
        return np.ma.masked_where(step % 10, 1.004 * (1 + step / 7777))

    run = record(
        gradient_norm=lambda step, _: 1 + step / 7777, logs={"unclipped_gradient_norm": norm}
    )
    assert "Share of steps clipped" not in figures(diagnose(run))


@pytest.mark.parametrize(
    ("norms", "tensors", "words"),
    [
        ([math.nan, math.inf], (), "Every gradient was hit"),
        ([1.0, math.nan], ("b",), "only b"),
        (None, (), "does not show where"),
    ],
)
def test_the_origin_of_a_nan(record, norms, tensors, words):
    event = {"step": 400, "kind": "non-finite gradient", "tensor": "a"}
    if norms:
        event["layers"] = {"name": ["a", "b"], "gradient_norm": norms}
    run = record(gradient_norm=since(400, np.nan), loss=since(401, np.nan), events=[event])
    (finding,) = diagnose(run).findings
    assert (finding.kind, finding.step, finding.tensors) == ("non-finite", 400, tensors)
    assert words in finding.text


def test_an_explosion_that_overflows_goes_back_to_before_it(record):
    def exploding(step, usual):
        return np.where(step > 506, np.nan, usual * 1e3 ** (step - 501.0).clip(0, 9))

    diagnosis = diagnose(record(loss=exploding))
    assert kinds(diagnosis)[:2] == ["diverged", "non-finite"]
    assert diagnosis.action.step <= 501


@pytest.mark.parametrize(
    ("skipped", "verdict"),
    [([1] * 12 + [400, 800], "healthy"), (range(1, 1000, 5), "warning"), ([1001] * 30, "broken")],
)
def test_grad_scaler_skips(record, skipped, verdict):
    events = [{"step": step, "kind": "skipped step", "tensor": None} for step in skipped]
    assert diagnose(record(events=events)).verdict == verdict


def test_unknown_is_not_non_finite(record):
    unknown = since(700, np.nan)
    columns = dict.fromkeys(["gradient_norm", "update_norm", "gradient_from_start"], unknown)
    last = window(501, 1000, gradient_norm=[math.nan] * 4, weight_norm=[math.nan] * 4)
    assert diagnose(record(**columns, windows=[window(1, 500), last])).verdict == "healthy"
    assert diagnose(record(**dict.fromkeys(columns), lr=None)).verdict == "healthy"


def test_a_decay_is_weighed_against_going_on(record):
    assert diagnose(record()).action.kind == "keep going"
    noisy = diagnose(record(gradient_from_start=lambda _, usual: usual + 0.2))
    assert (noisy.verdict, noisy.action.kind, noisy.action.decay_steps) == ("healthy", "decay", 200)


def test_a_bad_batch_does_not_sway_the_gain_of_a_decay(record):
    diagnosis = diagnose(record(gradient_from_start=at(800, 1e4), loss=at(800, 1e4)))
    noise = figures(diagnosis)["Loss due to noise in steps 501 to 1,000"]
    assert noise.value == pytest.approx(0.05, rel=0.1)


def test_a_rate_that_was_too_high_and_has_been_cut(record):
    high = {"gradient_from_start": lambda _, usual: usual + 2}
    assert kinds(diagnose(record(**high))) == ["rate too high"]
    assert kinds(diagnose(record(**high, lr=since(800, 1e-4)))) == []


def test_steps_that_overshoot_are_not_too_small(record):
    smooth = {"gradient_from_start": descending, "info": {"groups": [{"betas": [0.9, 0.999]}]}}
    assert kinds(diagnose(record(**smooth, momentum_norm=lambda *_: 0.9))) == ["rate too low"]
    assert kinds(diagnose(record(**smooth, momentum_norm=lambda *_: 0.06))) == []


@pytest.mark.parametrize(("moved", "found"), [(2.0, []), (5.0, ["rate too low"])])
def test_weights_that_drift_further_than_a_random_walk(record, moved, found):
    run = record(
        gradient_from_start=lambda _, usual: 10 * (usual - usual[500:].mean()),
        windows=[window(1, 500), window(501, 1000, moved=[moved] * 4)],
        info={"groups": [{"betas": [0.9, 0.999]}]},
    )
    assert kinds(diagnose(run)) == found


def test_a_blow_up_before_anything_was_learnt_is_put_down_to_the_rate(record):
    def loss(step, usual):
        return np.where((step > 200) & (step < 240), 600, flat(step, usual))

    assert kinds(diagnose(record(loss=loss)))[0] == "rate too high"


def test_a_warm_up_is_not_a_low_rate(record):
    run = record(lr=lambda step, usual: usual * step, gradient_from_start=descending)
    assert diagnose(run).next_step == "Keep going: the rate is still warming up."


def test_a_flat_loss_is_not_learning_unless_the_record_starts_late(record):
    assert kinds(diagnose(record(loss=flat, gradient_from_start=None))) == ["not learning"]
    assert kinds(diagnose(record(loss=flat, start=5001))) == []


def test_a_model_that_converges_in_100_steps_has_learnt(record):
    def converging(step, usual):
        return flat(step, usual) + 0.6 * np.exp(-step / 25)

    run = record(loss=converging, gradient_norm=lambda step, usual: usual + 3 / step)
    assert "not learning" not in kinds(diagnose(run))


def test_a_fall_that_noise_could_hide_is_not_called_absent(record):
    def noisy(step, usual):
        return 1 + 30 * (flat(step, usual) - 1)

    assert kinds(diagnose(record(loss=noisy, gradient_from_start=None))) == []


def test_overfitting_takes_a_training_loss_that_falls(record):
    def rising(step):
        return np.ma.masked_where(step % 50, 2 + np.abs(step - 300) / 1000)

    diagnosis = diagnose(record(logs={"eval/loss": rising}, gradient_from_start=descending))
    assert diagnosis.headline == "Warning: overfitting after step 300"
    assert kinds(diagnosis) == ["overfitting"]  # and no advice to raise the rate
    both_rise = record(logs={"eval/loss": rising}, loss=lambda step, usual: usual + step / 3000)
    assert "overfitting" not in kinds(diagnose(both_rise))
    assert kinds(diagnose(record(logs={"kl_loss": rising, "val_accuracy": rising}))) == []


def test_a_gain_that_does_not_carry_over_is_overfitting(record):
    def found(validation):
        logs = {"val_loss": lambda step: np.ma.masked_where(step % 50, validation(step))}
        run = record(loss=lambda step, _: np.exp(-step / 50), gradient_from_start=None, logs=logs)
        return kinds(diagnose(run))

    assert found(lambda step: 0.9 + 0 * step) == ["overfitting"]
    assert found(lambda step: 0.9 + 9 * np.exp(-step / 50)) == []  # on another scale


def test_layers_that_only_look_odd(record):
    tiny_and_frozen = window(1, 1000, gradient_norm=[1, 1e-12, math.nan, 1])
    wide = window(1, 1000, weight_norm=[50, 1, 2, 2], moved=[50, 1, 2, 2])
    assert kinds(diagnose(record(windows=[tiny_and_frozen]))) == []
    assert kinds(diagnose(record(windows=[wide]))) == []


def test_a_layer_that_outgrew_the_rest(record):
    windows = [window(1, 400), window(401, 800, weight_norm=[2, 1, 90, 2]), window(801, 1000)]
    (finding,) = diagnose(record(windows=windows)).findings
    assert (finding.kind, finding.tensors) == ("runaway layer", ("b.weight",))


@pytest.mark.parametrize("seed", range(100))
def test_any_mixture_of_faults_gives_one_consistent_story(record, seed):
    rng = np.random.default_rng(seed)
    steps = int(rng.choice([3, 30, 200, 700]))

    def change():
        when = rng.integers(1, steps + 1)
        value = rng.choice([0, -3, 1e-9, 50, 1e300, np.nan, np.inf])
        one = [at(when, value), since(when, value), flat, descending, lambda _, usual: usual]
        return one[rng.integers(len(one))]

    names = "gradient_norm", "update_norm", "gradient_from_start", "unclipped_gradient_norm", "lr"
    columns = {name: change() for name in names if rng.random() < 0.4}
    loss = every(rng.choice([1, 1, 7, 100]), change())
    logs = {"val_loss": lambda step: every(25, change())(step, np.cos(step / 100))}
    diagnosis = diagnose(record(steps, loss=loss, logs=logs, **columns))
    found = set(kinds(diagnosis))
    assert (diagnosis.verdict == "healthy") == (not found)
    if "rate too low" in found:
        assert not found & {"rate too high", "diverged", "overfitting", "not learning"}
    if diagnosis.verdict == "broken":
        assert diagnosis.action.kind in ("go back", "lower rate")
    assert "nan" not in str(diagnosis).split()


def test_a_million_steps(record):
    run = record(10**6, loss=at(777_777, 50))
    start = process_time()
    diagnosis = diagnose(run)
    assert process_time() - start < 3  # the benchmark has the real target
    assert diagnosis.headline == "Warning: spike at step 777,777"
