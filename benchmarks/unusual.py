"""Arrangements that the other benchmarks leave out, and the calls around the step."""

import copy
from itertools import count
from statistics import median
from time import perf_counter

import torch
from torch.nn import Parameter
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR

import nearone
from benchmarks.shapes import SHAPE_SETS, mlp, parameters, transformer
from benchmarks.timing import duration, interleaved, table, target

SMALL = transformer(96, 3, 200)
TINY_TENSORS = [(4 + index % 29,) for index in range(5000)]


def fused_adamw(params, **settings):
    return torch.optim.AdamW(params, fused=True, **settings)


def plain(shapes, **settings):
    return lambda build: build(parameters(shapes), **settings).step


def group_a_tensor(build):
    params = parameters(TINY_TENSORS[:1000])
    return build([{"params": [p], "lr": 1e-3 / (i + 1)} for i, p in enumerate(params)]).step


def mixed_dtypes(build):
    dtypes = torch.float32, torch.bfloat16, torch.float64
    return build([p for dtype in dtypes for p in parameters(SMALL, dtype)]).step


def mostly_frozen(build):
    frozen = [Parameter(torch.zeros(64), requires_grad=False) for _ in range(2000)]
    return build(frozen + parameters(SMALL[-8:])).step


def channels_last(build):
    params = parameters([(96, 96, 3, 3), (96, 1, 7, 7), (384, 96, 1, 1)] * 12)
    for p in params:
        p.data, p.grad = (x.to(memory_format=torch.channels_last) for x in (p.data, p.grad))
    return build(params).step


def changing_experts(build):
    params, turns = parameters(mlp(64, 256, 64) * 32), count()
    gradients, optimizer = [p.grad for p in params], build(params)

    def step():
        turn = next(turns)
        for index, (p, gradient) in enumerate(zip(params, gradients, strict=True)):
            p.grad = gradient if (index // 4 + turn) % 3 == 0 else None
        optimizer.step()

    return step


def replaced_data(build):
    """Old code clips weights so. Every address changes."""
    optimizer = build(params := parameters(SMALL))

    def step():
        optimizer.step()
        for p in params:
            p.data = p.data.clamp(-1, 1)

    return step


def transposed_gradients(width):
    def make(build):
        params = parameters([(width, width)] * 4)
        for p in params:
            p.grad = p.grad.T
        return build(params).step

    return make


def weights_with_gaps(build):
    params = parameters([(32, 32)] * 4)
    for p in params:
        p.data = p.data.repeat_interleave(2, dim=1)[:, ::2]
    return build(params).step


def sparse_rows(count):
    def make(build):
        embedding = torch.nn.Embedding(200_000, 64, sparse=True)
        embedding(torch.randint(200_000, (count,))).sum().backward()
        return build([embedding.weight, *parameters(mlp(64, 32, 1))]).step

    return make


def five_steps(build):
    """Meta-learning makes an optimizer for each task."""
    params = parameters(SMALL)

    def adapt():
        optimizer = build(params)
        for _ in range(5):
            optimizer.step()

    return adapt


def scheduled(schedule):
    def make(build):
        optimizer = build(parameters(mlp(32, 64, 4)))
        scheduler = schedule(optimizer)
        return lambda: (optimizer.step(), scheduler.step())

    return make


CASES = {
    "5000 tiny tensors": plain(TINY_TENSORS),
    "1000 groups of one tensor": group_a_tensor,
    "Three dtypes": mixed_dtypes,
    "2000 frozen tensors": mostly_frozen,
    "channels_last convolutions": channels_last,
    "A third of the experts a step": changing_experts,
    "Tiny MLP, cosine scheduler": scheduled(lambda o: CosineAnnealingLR(o, 10**7)),
    "Tiny MLP, OneCycleLR": scheduled(lambda o: OneCycleLR(o, 1e-3, 10**7)),
    "Tiny MLP, tensor rate": plain(mlp(32, 64, 4), lr=torch.tensor(1e-3)),
    "p.data replaced at each step": replaced_data,
    "A new optimizer for 5 steps": five_steps,
    "amsgrad": plain(SMALL, amsgrad=True),
    "One table of 400M weights": plain([(400_000, 1000)]),
}
# torch's fused step gives wrong results for odd strides, and refuses sparse gradients.
BEYOND_FUSED = {
    "4 transposed gradients, 32 by 32": (transposed_gradients(32), "AdamW"),
    "4 transposed gradients, 1024 by 1024": (transposed_gradients(1024), "AdamW"),
    "4 weights with gaps, 32 by 32": (weights_with_gaps, "AdamW"),
    "512 rows of a sparse embedding, SGD": (sparse_rows(512), "SGD"),
    "65,536 rows, SGD": (sparse_rows(65_536), "SGD"),
    "512 rows of a sparse embedding, Adagrad": (sparse_rows(512), "Adagrad"),
    "65,536 rows, Adagrad": (sparse_rows(65_536), "Adagrad"),
}


def lead(name, make, ours=nearone.AdamW, theirs=fused_adamw):
    times = interleaved({"ours": make(ours), "torch": make(theirs)}, 1.5, 5)
    return {
        "Case": name,
        "nearone": duration(times["ours"]),
        "torch": times["torch"] / times["ours"],
    }


def timed(call):
    start = perf_counter()
    call()
    return perf_counter() - start


def around_the_step(name, shapes):
    """Kernels are compiled by now. That one-off cost is in `startup`."""
    row = {"Shapes": name}
    samples = {who: [] for who in (nearone.AdamW, fused_adamw)}
    for _ in range(3):
        for build, times in samples.items():
            optimizer = build(parameters(shapes))
            first = timed(optimizer.step)
            saved = copy.deepcopy(optimizer.state_dict())
            times.append((first, timed(lambda o=optimizer, s=saved: o.load_state_dict(s))))
    for index, what in enumerate(["First step", "load_state_dict"]):
        ours, theirs = (median(t[index] for t in times) for times in samples.values())
        row[what] = f"{duration(ours)} (torch: {duration(theirs)})"
    optimizer = nearone.AdamW(parameters(shapes))
    with nearone.Monitor(optimizer, level="full") as monitor:
        optimizer.step()
        return row | {"Monitor.bounds": duration(median(timed(monitor.bounds) for _ in range(3)))}


def main():
    rows = [lead(name, make) for name, make in CASES.items()]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    rows.append(lead("One thread", plain(SMALL)))
    torch.set_num_threads(threads)
    table("The time of torch's fused AdamW over ours", rows)
    target("worst", min(row["torch"] for row in rows), at_least=0.97)
    rows = [
        lead(name, make, getattr(nearone, cls), getattr(torch.optim, cls))
        for name, (make, cls) in BEYOND_FUSED.items()
    ]
    table("Where torch's fused step fails: the time of its default over ours", rows)
    target("worst", min(row["torch"] for row in rows), at_least=0.97)
    sets = {"5000 tiny tensors": TINY_TENSORS, "ResNet-18": SHAPE_SETS["ResNet-18"]}
    table("Around the step", [around_the_step(name, shapes) for name, shapes in sets.items()])
