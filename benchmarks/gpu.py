"""AdamW on a CUDA GPU, against torch's fused step and the GPU's copy bandwidth."""

import torch

import nearone
from benchmarks.shapes import MANY_TENSORS, SHAPE_SETS, parameters, transformer, weight_count
from benchmarks.step import ADAM_BYTES
from benchmarks.timing import duration, interleaved, table, target

SETS = {**SHAPE_SETS, "1B weights": transformer(2048, 18, 50257)}
COPY_BYTES, CALLS = 8, 20


def finished(call):
    """The GPU works behind the host, so a timing is of several calls and a wait."""

    def run():
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize()

    return run


def measure(name, shapes):
    params, theirs = (parameters(shapes, device="cuda") for _ in range(2))
    fused = torch.optim.AdamW(theirs, fused=True)
    source, copy = (torch.empty(weight_count(shapes), device="cuda") for _ in range(2))
    plain, clipped = nearone.AdamW(params), nearone.AdamW(params, max_grad_norm=0.1)
    clipped.state = plain.state

    def clip_and_step():
        torch.nn.utils.clip_grad_norm_(theirs, 0.1)
        fused.step()

    calls = {"ours": plain.step, "fused": fused.step, "copy": lambda: copy.copy_(source)}
    calls |= {"our clip": clipped.step, "their clip": clip_and_step}
    times = interleaved({who: finished(call) for who, call in calls.items()})
    return {
        "Shapes": name,
        "nearone": duration(times["ours"] / CALLS),
        "fused": times["fused"] / times["ours"],
        "Clip and step": times["their clip"] / times["our clip"],
        "Bandwidth": (ADAM_BYTES / times["ours"]) / (COPY_BYTES / times["copy"]),
    }


def main():
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU, and a build of torch that sees it.")
    rows = {name: measure(name, shapes) for name, shapes in SETS.items()}
    table(f"{torch.cuda.get_device_name()}: torch's time over ours", rows.values())
    target("worst many-tensor set", min(rows[name]["fused"] for name in MANY_TENSORS), at_least=2)
    shares = (rows[name]["Bandwidth"] for name in ("GPT-2", "1B weights"))
    target("worst share of copy bandwidth", min(shares), at_least=0.9)
    target("worst clip and step", min(row["Clip and step"] for row in rows.values()), at_least=1.5)
