"""`nearone bound`: evaluate one of the paper's bounds from its constants."""

import argparse
import math
import textwrap

from nearone import theory
from nearone.theorems import THEOREMS, theorem_settings
from nearone.theory.paper import SINGLE_STEP, evaluate

_DESCRIPTION = """\
Evaluate one of the paper's upper bounds, term by term, from constants that you supply.
Theorems 3.1 and 3.2 bound one step k; 3.3 to 3.6 bound the mean over steps 1 to K."""

_EXAMPLES = """\
examples:
  nearone bound 3.5 --D 1 --B 1 --v-min 1e-4 --d 10 --lr 0.1 --steps 1e6 --precision 0.5
  nearone bound 3.1 --corollary --D 1 --B 1 --v-min 1e-4 --lr 1e-3 --measure gradient"""

_QUANTITIES = {
    "momentum": "E[m_k . (theta_k - theta)]",
    "gradient": "E[grad f(theta_k) . (theta_k - theta)]",
}
_POWERS = ("lr_power", "beta1_power", "beta2_power")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description, parser.epilog = _DESCRIPTION, _EXAMPLES
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("theorem", choices=list(THEOREMS), help="the theorem's number")
    add("--steps", type=_count, metavar="N", help="evaluate it at this k or K")
    add("--precision", type=float, metavar="X", help="find the steps that bring it down to X")
    add("--corollary", action="store_true", help="give its limit instead (3.1 and 3.2)")
    add("--measure", choices=list(_QUANTITIES), default="momentum", help="default: momentum")
    add("--printed", action="store_true", help="as the paper prints it, without our corrections")

    add = parser.add_argument_group("constants, over all steps and runs").add_argument
    add("--D", type=float, metavar="X", required=True, help="largest distance to the reference")
    add("--B", type=float, metavar="X", required=True, help="largest minibatch gradient norm")
    add("--v-min", type=float, metavar="X", required=True, help="v*, the smallest entry of v")
    add("--d", type=_count, metavar="N", help="number of weights (needed for 3.3 to 3.6)")
    add("--D-tilde", type=float, metavar="X", help="largest squared distance of one weight (D^2)")
    add("--M", type=float, metavar="X", help="largest squared gradient entry (B^2)")
    add("--G", type=float, metavar="X", help="largest full gradient norm (B)")
    add("--variance", type=float, metavar="X", help="of one sample's gradient (needed if G < B)")
    add("--batch-size", type=_count, metavar="N", default=1, help="default: 1")

    add = parser.add_argument_group("Adam's settings (powers default by theorem)").add_argument
    add("--lr", type=float, metavar="X", required=True, help="learning rate, before any decay")
    add("--beta1", type=float, metavar="X", help=f"default: {theory.Settings.beta1}")
    add("--beta2", type=float, metavar="X", help=f"default: {theory.Settings.beta2}")
    add("--lr-power", type=float, metavar="a", help="the rate at step k is lr / k^a")
    add("--beta1-power", type=float, metavar="b1", help="beta1 = 1 - k^-b1")
    add("--beta2-power", type=float, metavar="b2", help="beta2 = (1 - k^-b2)^(1/(k+1))")


def run(args: argparse.Namespace) -> int:
    if args.corollary and (args.steps is not None or args.precision is not None):
        raise ValueError("A corollary is a limit; leave out --steps and --precision.")
    if not args.corollary and args.steps is None and args.precision is None:
        raise ValueError("Give --steps, --precision or both, or --corollary for the limit.")
    schedule = _schedule(args)
    constants, settings = _constants(args), theory.Settings(**schedule)
    problem = args.theorem, constants, settings
    steps, needed = args.steps, None
    if args.precision is not None:
        needed = theory.steps_needed(*problem, args.precision, args.measure, printed=args.printed)
        steps = needed.steps if steps is None else steps

    if args.corollary:
        terms = theory.corollary(*problem, args.measure)
    elif steps is None:  # The precision is out of reach, and the limit shows which term is why.
        terms = evaluate(*problem, math.inf, args.measure, printed=args.printed)
    else:
        terms = theory.theorem(*problem, steps, args.measure, printed=args.printed)

    lines = [_title(args, steps), "", *_table(terms, constants, args.measure), ""]
    if needed is not None:
        lines += [_verdict(needed, args), ""]
    if constants.v_min == 0:
        lines += ["v* = 0 makes every theorem infinite; Monitor.bounds() has finite bounds.", ""]
    print("\n".join([*lines, _conditions(args.theorem, schedule)]))
    return 0


def _count(text: str) -> int:
    """An integer, which may be written as 1e6."""
    try:
        if text.isdigit():
            return int(text)
        if float(text).is_integer():
            return int(float(text))
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a whole number such as 1000 or 1e6, got {text!r}")


def _schedule(args: argparse.Namespace) -> dict[str, float]:
    """The settings that the theorem uses, with their defaults filled in."""
    powers = theorem_settings(args.theorem, **{name: getattr(args, name) for name in _POWERS})
    schedule = {"lr": args.lr}
    for beta in ("beta1", "beta2"):
        given = getattr(args, beta)
        if f"{beta}_power" not in powers:
            schedule[beta] = getattr(theory.Settings, beta) if given is None else given
        elif given is not None:
            raise ValueError(
                f"Theorem {args.theorem} schedules {beta}; give --{beta}-power, not --{beta}."
            )
    return schedule | {name: powers[name] for name in _POWERS if name in powers}


def _constants(args: argparse.Namespace) -> theory.Constants:
    """The constants, where G, M and D̃ default to the largest values that B and D allow."""
    if args.d is None and args.theorem not in SINGLE_STEP:
        raise ValueError(f"Theorem {args.theorem} needs the number of weights; give --d.")
    constants = theory.Constants(
        D=args.D,
        D_tilde=args.D * args.D if args.D_tilde is None else args.D_tilde,
        G=args.B if args.G is None else args.G,
        B=args.B,
        M=args.B * args.B if args.M is None else args.M,
        v_min=args.v_min,
        d=1 if args.d is None else args.d,
        variance=args.variance or 0.0,
        batch_size=args.batch_size,
    )
    if constants.G < constants.B and args.variance is None:
        raise ValueError("G below B means that gradients are noisy; give --variance, or no --G.")
    if constants.v_min > constants.M:
        raise ValueError(
            f"v averages squared gradients, so --v-min cannot exceed M = {constants.M:g}; "
            "check --v-min, --M and --B."
        )
    return constants


def _title(args: argparse.Namespace, steps: int | None) -> str:
    quantity = _QUANTITIES[args.measure]
    if args.corollary:
        return f"Corollary {args.theorem}\nUpper bound on limsup {quantity}"
    if args.theorem not in SINGLE_STEP:
        quantity = f"the mean of {quantity}"
    where = "-> infinity" if steps is None else f"= {_steps(steps)}"
    version = "as printed" if args.printed else "corrected"
    return f"Theorem {args.theorem} ({version}), {_index(args)} {where}\nUpper bound on {quantity}"


def _index(args: argparse.Namespace) -> str:
    return "k" if args.theorem in SINGLE_STEP else "K"


def _table(terms: theory.Terms, constants: theory.Constants, measure: theory.Measure) -> list[str]:
    baseline = theory.cauchy_schwarz(constants, measure).total
    rows = [(name, terms[name], "dominant" if name == terms.dominant else "") for name in terms]
    rows.append(("total", terms.total, ""))
    rows.append(("Cauchy-Schwarz", baseline, "tighter" if baseline < terms.total else "no tighter"))
    return [f"  {name:<15}{value:>12.6g}  {note}".rstrip() for name, value, note in rows]


def _verdict(needed: theory.StepsNeeded, args: argparse.Namespace) -> str:
    floor = f"its floor is {needed.floor:.6g}."
    if needed.steps is None:
        return f"The bound never reaches {args.precision:g}; {floor}"
    first = f"{_index(args)} = {_steps(needed.steps)}"
    until = "" if needed.last is None else f" and exceeds it again after {_steps(needed.last)}"
    return f"The bound reaches {args.precision:g} at {first}{until}; {floor}"


def _conditions(name: str, schedule: dict[str, float]) -> str:
    settings = [f"{key}={value}" for key, value in schedule.items()]
    if THEOREMS[name].monotone:
        settings.append("monotone=True (Condition (1.9))")
    return textwrap.fill(
        f"This is a bound, not a prediction. It holds for Adam with {', '.join(settings)}, eps=0 "
        "and no weight decay, if batches are independent and the constants cover every run.",
        width=80,
    )


def _steps(count: int) -> str:
    return f"{count:,}" if count < 10**15 else f"{count:.3e}"
