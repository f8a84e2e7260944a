"""The `nearone bound` calculator."""

import argparse
import shlex

import pytest

from nearone.cli import bound
from nearone.theory import Constants, Settings, corollary, steps_needed, theorem

GIVEN = "--D 2 --B 3 --v-min 0.01 --d 10 --lr 0.1"
CONSTANTS = Constants(D=2, D_tilde=4, G=3, B=3, M=9, v_min=0.01, d=10)


@pytest.fixture
def parser():
    parser = argparse.ArgumentParser(prog="nearone bound")
    bound.add_arguments(parser)
    return parser


@pytest.fixture
def output(parser, capsys):
    def output(arguments):
        assert bound.run(parser.parse_args(shlex.split(arguments))) == 0
        return capsys.readouterr().out

    return output


def assert_shows(text, terms, baseline):
    rows = [line.split() for line in text.splitlines() if line.startswith("  ")]
    expected = {**terms, "total": terms.total, "Cauchy-Schwarz": baseline}
    assert {row[0]: float(row[1]) for row in rows} == pytest.approx(expected, rel=1e-5)
    assert [row[0] for row in rows if row[-1] == "dominant"] == [terms.dominant]


@pytest.mark.parametrize("name", ["3.1", "3.2", "3.3", "3.4", "3.5", "3.6"])
def test_each_theorem_is_shown_with_its_conditions(output, name):
    text = output(f"{name} {GIVEN} --steps 1e4")
    assert_shows(text, theorem(name, CONSTANTS, Settings(0.1), 10_000), 6)
    assert "Upper bound" in text
    assert "eps=0" in text
    assert ("monotone=True" in text) == (name not in ("3.1", "3.2"))


def test_every_option_reaches_the_formula(output):
    text = output(
        f"3.5 {GIVEN} --steps 50 --printed --measure gradient --G 1 --variance 8 --batch-size 4 "
        "--M 5 --D-tilde 3 --beta1 0.8 --beta2 0.9 --lr-power 0.7"
    )
    constants = Constants(D=2, D_tilde=3, G=1, B=3, M=5, v_min=0.01, d=10, variance=8, batch_size=4)
    settings = Settings(0.1, 0.8, 0.9, lr_power=0.7)
    assert_shows(text, theorem("3.5", constants, settings, 50, "gradient", printed=True), 2)
    assert "as printed" in text


@pytest.mark.parametrize("name", ["3.1", "3.2"])
def test_corollaries(output, name):
    assert_shows(
        output(f"{name} --corollary {GIVEN}"), corollary(name, CONSTANTS, Settings(0.1)), 6
    )


def test_precision(output):
    steps = steps_needed("3.5", CONSTANTS, Settings(0.1), 3).steps
    text = output(f"3.5 {GIVEN} --precision 3")
    assert f"reaches 3 at K = {steps:,};" in text
    assert_shows(text, theorem("3.5", CONSTANTS, Settings(0.1), steps), 6)
    assert "never reaches 1; its floor is 1.86667" in output(f"3.5 {GIVEN} --precision 1")
    assert "exceeds it again after" in output(f"3.1 {GIVEN} --precision 40")


def test_zero_v_min_is_explained(output):
    assert "v* = 0 makes every theorem infinite" in output(f"3.3 {GIVEN} --v-min 0 --steps 5")


def test_the_examples_in_the_help_run(parser, output):
    lines = [line.strip() for line in parser.format_help().splitlines()]
    examples = [line for line in lines if line.startswith("nearone bound 3.")]
    assert examples
    for example in examples:
        assert "total" in output(example.removeprefix("nearone bound"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"3.3 {GIVEN}", "Give --steps, --precision"),
        (f"3.1 {GIVEN} --corollary --steps 5", "leave out --steps"),
        (f"3.3 {GIVEN} --corollary", "No corollary"),
        (f"3.4 {GIVEN} --steps 5 --beta2 0.9", "give --beta2-power"),
        (f"3.3 {GIVEN} --steps 5 --G 1", "give --variance"),
        (f"3.3 {GIVEN} --steps 5 --M 0.001", "cannot exceed M"),
        (f"3.3 {GIVEN} --steps 5 --B -1", "B must be"),
        (f"3.3 {GIVEN} --steps 5 --D nan", "D must be"),
        ("3.3 --D 1 --B 1 --v-min 1 --lr 1 --steps 5", "give --d"),
    ],
)
def test_bad_input_is_explained(output, arguments, message):
    with pytest.raises(ValueError, match=message):
        output(arguments)


@pytest.mark.parametrize("steps", ["2.5", "many", "inf"])
def test_steps_must_be_whole(parser, capsys, steps):
    with pytest.raises(SystemExit):
        parser.parse_args(f"3.3 {GIVEN} --steps {steps}".split())
    assert "expected a whole number" in capsys.readouterr().err
