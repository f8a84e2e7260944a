"""One training run. As a script it takes `train`'s arguments as JSON, and prints its result."""

import json
import math
import sys
from time import perf_counter

import torch
from torch.optim.lr_scheduler import LambdaLR

import nearone
from benchmarks.to_loss.workloads import PROBLEMS
from nearone.optim.roles import parameters_by_role

WARMUP = 0.1


def torch_adamw(model, steps, lr, beta1, beta2, weight_decay):
    return [torch.optim.AdamW(_groups(model, weight_decay), lr, (beta1, beta2), fused=True)]


def our_adamw(model, steps, lr, beta1, beta2, weight_decay):
    return [nearone.AdamW(_groups(model, weight_decay), lr, (beta1, beta2))]


def schedule_free(model, steps, lr, beta1, beta2, weight_decay):
    groups, warmup = _groups(model, weight_decay), round(WARMUP * steps)
    optimizer = nearone.ScheduleFreeAdamW(groups, lr, (beta1, beta2), warmup_steps=warmup)
    optimizer.train()
    return [optimizer]


def our_muon(model, steps, lr, beta1, beta2, weight_decay):
    return [nearone.Muon.for_model(model, lr, (beta1, beta2), weight_decay=weight_decay)]


def torch_muon(model, steps, lr, beta1, beta2, weight_decay):
    """With the choice of parameters and the scale of rate that `for_model` has."""
    matrices, rest = [], []
    for role, named in parameters_by_role(model).items():
        params = [parameter for _, parameter in named]
        if role.use_muon:
            matrices += params
        else:
            rest.append({"params": params, "weight_decay": weight_decay * role.decays})
    # torch's takes only 2-D tensors, so it gets convolution kernels as flat views.
    views = {p: p.detach().flatten(1) for p in matrices if p.dim() > 2}

    def flatten_gradients(*_):
        for kernel, view in views.items():
            view.grad = kernel.grad.flatten(1)

    flat = [views.get(p, p) for p in matrices]
    muon = torch.optim.Muon(flat, lr, weight_decay, beta1, adjust_lr_fn="match_rms_adamw")
    muon.register_step_pre_hook(flatten_gradients)
    return [muon, torch.optim.AdamW(rest, lr, (beta1, beta2), fused=True)]


def _groups(model, weight_decay):
    """As is usual, biases and norms do not decay."""
    return [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0.0},
    ]


CONTENDERS = {
    "torch AdamW": torch_adamw,
    "torch Muon": torch_muon,
    "AdamW": our_adamw,
    "Schedule-Free": schedule_free,
    "Muon": our_muon,
}


def run(problem, contender, settings, steps, seed):
    """Yields the seconds of each iteration, and then the final validation loss."""
    model, data, loss, batch_size, *_ = PROBLEMS[problem]
    torch.manual_seed(seed)
    model, data = model().train(), data()
    optimizers = CONTENDERS[contender](model, steps, **settings)
    is_scheduled = contender != "Schedule-Free"  # whose averaging takes the place of a decay

    def factor(step):
        return min((step + 1) / (WARMUP * steps), (steps - step) / ((1 - WARMUP) * steps), 1.0)

    schedulers = [LambdaLR(optimizer, factor) for optimizer in optimizers if is_scheduled]
    count = len(data["training"][0])
    epochs = [torch.randperm(count) for _ in range(math.ceil(steps * batch_size / count))]
    for rows in torch.cat(epochs).split(batch_size)[:steps]:
        start = perf_counter()
        model.zero_grad()
        loss(model, [x[rows] for x in data["training"]]).backward()
        for each in *optimizers, *schedulers:
            each.step()
        yield perf_counter() - start

    if not is_scheduled:
        optimizers[0].eval()
    with torch.no_grad():
        batches = zip(*(x.chunk(8) for x in data["validation"]), strict=True)
        final = sum(loss(model.eval(), batch).item() for batch in batches) / 8
    yield final if math.isfinite(final) else math.inf


def train(problem, contender, settings, steps, seed):
    *seconds, loss = run(problem, contender, settings, steps, seed)
    return {"loss": loss, "loop": sum(seconds)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps(train(*json.loads(sys.argv[1]))))
