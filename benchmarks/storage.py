"""Packed state, averaged weights and Schedule-Free: the time of each peer's step over ours."""

from statistics import geometric_mean

import schedulefree
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import nearone
from benchmarks import peers
from benchmarks.shapes import LARGE, SHAPE_SETS, parameters
from benchmarks.timing import interleaved, table, target

DECAY, LIMIT = 0.999, 0.1


def leads(ours, seconds=2.0, **theirs):
    times = interleaved({"ours": ours, **theirs}, seconds, least_rounds=5)
    return {name: times[name] / times["ours"] for name in theirs}


def packed(shapes):
    mine, params = parameters(shapes), parameters(shapes)
    fused = torch.optim.AdamW(params, fused=True)

    def clip_and_step():
        torch.nn.utils.clip_grad_norm_(params, LIMIT)
        fused.step()

    plain = nearone.AdamW(mine, state_dtype="packed")
    clipping = nearone.AdamW(mine, state_dtype="packed", max_grad_norm=LIMIT)
    return leads(plain.step, fused=fused.step) | leads(clipping.step, clipping=clip_and_step)


def eight_bit(shapes):
    optimizers = {name: build(parameters(shapes)) for name, build in peers.EIGHT_BIT.items()}
    ours = nearone.AdamW(parameters(shapes), state_dtype="packed")
    row = leads(ours.step, **{name: optimizer.step for name, optimizer in optimizers.items()})
    optimizers["packed"] = ours
    return row | {f"Bytes, {name}": peers.state_bytes(x) for name, x in optimizers.items()}


def average(shapes):
    model = torch.nn.ParameterList(parameters(shapes))
    fused = torch.optim.AdamW(model.parameters(), fused=True)
    torchs = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    timms = peers.timm_ema(model, DECAY)
    return leads(
        nearone.AdamW(parameters(shapes), ema_decay=DECAY).step,
        AveragedModel=lambda: (fused.step(), torchs.update_parameters(model)),
        timm=lambda: (fused.step(), timms.update(model)),
    )


def schedule_free(shapes):
    """The package overwrites its gradients, which settle near ±1. That costs it no time."""
    forms = {}
    for name, foreach in ("foreach", True), ("loop", False):
        optimizer = schedulefree.AdamWScheduleFree(parameters(shapes), foreach=foreach)
        optimizer.train()
        forms[name] = optimizer.step
    return leads(nearone.ScheduleFreeAdamW(parameters(shapes)).step, **forms)


def measured(title, measure, names=SHAPE_SETS):
    rows = {name: measure(SHAPE_SETS[name]) for name in names}
    table(title, [{"Shapes": name} | row for name, row in rows.items()])
    return rows


def time_packed():
    rows = measured("Packed state, against fused AdamW alone and after clip_grad_norm_", packed)
    target("worst large set", min(rows[name]["fused"] for name in LARGE), at_least=1.5)
    target("the same with clipping", min(rows[name]["clipping"] for name in LARGE), at_least=2.2)
    target("worst of all", min(min(row.values()) for row in rows.values()), at_least=1)


def time_eight_bit():
    rows = measured("Packed state, against 8-bit AdamW", eight_bit, LARGE).values()
    target("the faster peer", min(row[x] for row in rows for x in peers.EIGHT_BIT), at_least=5)
    target("bytes a weight", max(row["Bytes, packed"] for row in rows), at_most=2.1)


def time_average():
    rows = measured("ema_decay, against fused AdamW and then an average", average)
    worst = {name: min(row.values()) for name, row in rows.items()}
    target("the faster peer, geometric mean", geometric_mean(worst.values()), at_least=2)
    target("the faster peer, worst large set", min(worst[name] for name in LARGE), at_least=1.1)


def time_schedule_free():
    rows = measured("ScheduleFreeAdamW, against schedulefree", schedule_free).values()
    target("its default, geometric mean", geometric_mean(x["foreach"] for x in rows), at_least=5)
    target("its faster form", geometric_mean(min(x.values()) for x in rows), at_least=5)


def main():
    time_packed()
    time_average()
    time_schedule_free()
    time_eight_bit()
