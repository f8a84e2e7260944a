"""What a study's first screen says. tests/study runs a whole one."""

from types import SimpleNamespace

import pytest

from nearone.report.study.text import claim_notes, claim_verdict, headline
from nearone.study.claims import MEASURES, Change
from nearone.study.intervals import compare

AFTER = {"supported": [1.0, 1.01], "contradicted": [4.0, 4.01], "unclear": [1.0, 4.0]}


def change(claim, outcome):
    effect = compare([2.0, 2.0], AFTER[outcome])
    return Change(claim, "a test", None, None, dict.fromkeys([*MEASURES, "training loss"], effect))


@pytest.mark.parametrize(
    ("outcomes", "verdict"),
    [
        (["supported", "unclear"], "supported"),
        (["unclear", "contradicted"], "contradicted"),
        (["supported", "contradicted"], "mixed"),
        (["unclear", "unclear"], "unclear"),
    ],
)
def test_a_claim_has_one_verdict(outcomes, verdict):
    assert claim_verdict([change("A small rate", outcome) for outcome in outcomes]) == verdict


def test_each_claim_is_named_and_explained():
    changes = [change("Condition (1.9)", "supported"), change("β1 near 1", "unclear")]
    study = SimpleNamespace(changes=changes)
    condition, momentum = claim_notes(study)
    assert headline(study) == "The loss supports 1 of the paper's 2 claims"
    assert (condition.title, momentum.title) == ("Condition (1.9): supported", "β1 near 1: unclear")
    assert "second moment never falls" in condition.text
