"""Clipping, 16-bit storage and the other optimizers, each against its fastest peer."""

from functools import partial

import pytorch_optimizer
import torch

import nearone
from benchmarks.shapes import LARGE, SHAPE_SETS, parameters
from benchmarks.timing import interleaved, table, target

BF16 = torch.bfloat16
FUSED_ADAM = partial(torch.optim.Adam, fused=True)


def lead(ours, *peers, seconds=2.0):
    """The fastest peer's time over ours."""
    times = interleaved({"ours": ours, **dict(enumerate(peers))}, seconds, least_rounds=5)
    mine = times.pop("ours")
    return min(times.values()) / mine


def precision_and_clipping(name, shapes):
    params, theirs = parameters(shapes), parameters(shapes)
    fused = FUSED_ADAM(theirs)

    def clip_and_step():
        torch.nn.utils.clip_grad_norm_(theirs, 0.1)
        fused.step()

    def ours(params=params, **keywords):
        return nearone.Adam(params, **keywords).step

    return {
        "Shapes": name,
        "Clip and step": lead(ours(max_grad_norm=0.1), clip_and_step),
        "The same, bf16 state": lead(ours(max_grad_norm=0.1, state_dtype=BF16), clip_and_step),
        "bf16 state": lead(ours(state_dtype=BF16), fused.step),
        "bf16 weights": lead(
            ours(parameters(shapes, BF16)), FUSED_ADAM(parameters(shapes, BF16)).step
        ),
    }


def forms_of_torch(cls, **settings):
    flags = [{"foreach": False}, {"foreach": True}] + [{"fused": True}] * (
        cls is not torch.optim.RMSprop
    )
    return [partial(cls, **settings, **flag) for flag in flags]


OTHERS = {
    "SGD": (nearone.SGD, forms_of_torch(torch.optim.SGD)),
    "SGD, momentum": (
        partial(nearone.SGD, momentum=0.9),
        forms_of_torch(torch.optim.SGD, momentum=0.9),
    ),
    "RMSprop": (nearone.RMSprop, forms_of_torch(torch.optim.RMSprop)),
    "Adagrad": (nearone.Adagrad, forms_of_torch(torch.optim.Adagrad)),
    "Yogi": (nearone.Yogi, [pytorch_optimizer.Yogi]),
    "AdaBelief": (nearone.AdaBelief, [pytorch_optimizer.AdaBelief]),
    "Padam": (nearone.Padam, [pytorch_optimizer.PAdam]),
}


def others(name, shapes):
    row = {"Shapes": name}
    for label, (build, peers) in OTHERS.items():
        mine, theirs = parameters(shapes), parameters(shapes)
        row[label] = lead(build(mine).step, *(peer(theirs).step for peer in peers))
    return row


def main():
    rows = {name: precision_and_clipping(name, shapes) for name, shapes in SHAPE_SETS.items()}
    table("Adam: the time of torch's fused step (after clip_grad_norm_) over ours", rows.values())
    smaller = (row["Clip and step"] for name, row in rows.items() if name != "GPT-2")
    target("clip and step, worst up to ResNet-18", min(smaller), at_least=2)
    target("clip and step, GPT-2", rows["GPT-2"]["Clip and step"], at_least=1.5)
    target("the same with bf16 state", rows["GPT-2"]["The same, bf16 state"], at_least=2)
    target("bf16 state, worst large set", min(rows[n]["bf16 state"] for n in LARGE), at_least=1.35)
    target("bf16 weights, worst", min(row["bf16 weights"] for row in rows.values()), at_least=1)

    rows = [others(name, shapes) for name, shapes in SHAPE_SETS.items()]
    table("The time of torch's fastest form, or pytorch_optimizer's, over ours", rows)
    for label in OTHERS:
        wanted = 5 if label in ("Yogi", "AdaBelief", "Padam") else 1
        target(f"{label}, worst", min(row[label] for row in rows), at_least=wanted)
