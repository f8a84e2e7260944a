"""Interleaved timing, and tables that put each figure beside its target."""

import random
from statistics import median
from time import perf_counter


def interleaved(contenders, seconds=4.0, least_rounds=9, turn=0.005):
    """The median time of each callable, which take turns in a shuffled order.

    A turn is an untimed call, which refills the caches, and then timed calls for `turn` seconds.
    """
    for call in contenders.values():
        for _ in range(3):
            call()
    times = {name: [] for name in contenders}
    order, shuffler = list(contenders), random.Random(0)
    deadline = perf_counter() + seconds
    while len(times[order[0]]) < least_rounds or perf_counter() < deadline:
        shuffler.shuffle(order)
        for name in order:
            call = contenders[name]
            call()
            calls, start = 0, perf_counter()
            while (elapsed := perf_counter() - start) < turn or not calls:
                call()
                calls += 1
            times[name].append(elapsed / calls)
    return {name: median(samples) for name, samples in times.items()}


def duration(seconds):
    if seconds >= 1:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


def table(title, rows):
    """Print rows, which are dicts with the same keys, as Markdown."""
    print(f"\n## {title}\n")
    for index, row in enumerate(rows):
        if index == 0:
            print("| " + " | ".join(row) + " |\n" + "|---" * len(row) + "|")
        cells = (f"{x:.2f}" if isinstance(x, float) else str(x) for x in row.values())
        print("| " + " | ".join(cells) + " |", flush=True)
    print()


def target(what, measured, *, at_least=None, at_most=None):
    met = measured >= at_least if at_most is None else measured <= at_most
    wanted = f"at least {at_least}" if at_most is None else f"at most {at_most}"
    print(f"- {what}: {measured:.3g} (target {wanted}: {'met' if met else 'MISSED'})", flush=True)
