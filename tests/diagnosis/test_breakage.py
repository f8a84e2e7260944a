"""The detector that runs while training does."""

import pickle

import numpy as np
import pytest

from nearone.breakage import BreakageDetector

STEPS = np.arange(1, 1001)
HEALTHY = 1 + 3 * STEPS**-0.3 + np.random.default_rng(0).normal(0, 0.05, len(STEPS))


def alarms(losses, piece=1):
    """What it says after each piece, by the piece's last step."""
    detector, said = BreakageDetector(), {}
    for start in range(0, len(losses), piece):
        rows = slice(start, min(start + piece, len(losses)))
        detector.add_losses(STEPS[rows], losses[rows])
        if detector.breakage:
            said[rows.stop] = detector.breakage
    return said


@pytest.mark.parametrize("onset", [2, 95, 500, 501, 506])
def test_a_divergence_is_noticed_within_50_steps(onset):
    said = alarms(np.where(onset <= STEPS, 20, HEALTHY))
    assert onset < min(said) <= onset + 50
    assert {(breakage.kind, breakage.step) for breakage in said.values()} == {("diverged", onset)}


@pytest.mark.parametrize("piece", [7, 256, 1000])
def test_the_pieces_make_no_difference(piece):
    losses = np.where(STEPS >= 503, 20 + HEALTHY, HEALTHY)
    assert alarms(losses, piece)[1000] == alarms(losses)[1000]


def test_a_noisy_level_far_above_the_start_is_no_recovery():
    said = alarms(np.where(STEPS > 1, 40 * HEALTHY, HEALTHY) * (1 + 0.1 * np.sin(STEPS)))
    assert said[1000].step == 2


def test_a_stray_value_is_not_the_onset():
    assert alarms(np.where((STEPS == 493) | (STEPS >= 503), 4, HEALTHY))[1000].step == 503


def test_a_few_bad_batches_are_no_divergence():
    assert not alarms(np.where((STEPS > 100) & (STEPS % 100 < 8), 1e6, HEALTHY))


def test_an_easy_first_batch_is_no_divergence():
    losses = np.random.default_rng(0).exponential(size=1000)
    losses[0] = 0.02
    assert not alarms(losses)


def test_a_recovery_ends_it():
    said = alarms(np.where((STEPS > 500) & (STEPS <= 600), 20, HEALTHY))
    assert 600 < max(said) < 650


def test_non_finite_values_count_at_once():
    said = alarms(np.where(STEPS >= 333, np.nan, HEALTHY))
    assert min(said) == 333
    assert str(said[1000]) == "The loss was not finite at step 333."


def test_a_sound_loss_overrules_the_gradient_norm():
    detector = BreakageDetector()
    detector.add_gradient_norms(STEPS, np.where(STEPS >= 500, 1e4, 1.0))
    assert detector.breakage.step == 500
    detector.add_losses(STEPS, HEALTHY)
    assert detector.breakage is None


def test_memory_is_bounded():
    detector = BreakageDetector()
    for start in range(0, 50_000, 1000):
        detector.add_losses(start + STEPS, HEALTHY[-1] + 0 * STEPS)
    for _ in range(1000):  # as when a loop logs many times a step
        detector.add_losses([50_001], [1.0])
    assert len(pickle.dumps(detector)) < 2000
