"""The update rules as plain float64 loops, sharing no code with the product."""

import torch


class Loop(torch.optim.Optimizer):
    """Runs `rule(theta, g, state, t, **group)`, which returns the step to subtract."""

    def __init__(self, params, rule, **defaults):
        super().__init__(params, {"weight_decay": 0, "decoupled_weight_decay": False, **defaults})
        self.rule = rule

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                theta, g = (real(x.resolve_conj()) for x in (p, p.grad))
                g = -g if group.get("maximize") else g
                state = self.state[p]
                t = state["t"] = state.get("t", 0) + 1
                alpha = group["lr"] / max(t - 1, 1) ** group.get("lr_power", 0)
                alpha /= t ** group.get("s", 0)
                if group["decoupled_weight_decay"]:
                    theta *= 1 - alpha * group["weight_decay"]
                else:
                    g = g + group["weight_decay"] * theta
                theta -= alpha * self.rule(g, state, t, **group)


class ScheduleFree(torch.optim.Optimizer):
    """The paper's three sequences. Only z is kept, so that others may move the weights y."""

    def __init__(self, params, **defaults):
        super().__init__(params, {"betas": (0.9, 0.999), "weight_decay": 0, **defaults})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            params = [p for p in group["params"] if p.grad is not None]
            for p in params:  # all first, as the authors' code does
                self.state[p].setdefault("z", real(p).clone())
            for p in params:
                y, g, state = real(p), real(p.grad.resolve_conj()), self.state[p]
                t = state["t"] = state.get("t", 0) + 1
                alpha = group["lr"] * min(1, t / group["warmup_steps"])
                state.setdefault("rates", [0]).append(max(alpha, state["rates"][-1]))
                c = state["rates"][-1] ** 2 / (sum(rate**2 for rate in state["rates"]) or 1)
                v = state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * g * g
                direction = g / ((v / (1 - beta2**t)).sqrt() + 1e-8) + group["weight_decay"] * y
                x = (y - (1 - beta1) * state["z"]) / beta1
                z = state["z"] = state["z"] - alpha * direction
                y.copy_((1 - beta1) * z + beta1 * ((1 - c) * x + c * z))


def real(x):
    return torch.view_as_real(x) if x.is_complex() else x


def divide(m, h):
    return torch.where(h == 0, 0.0, m / h)


def algorithm_1(
    g,
    state,
    t,
    *,
    betas=(0.9, 0.999),
    eps=1e-8,
    beta1_power=None,
    beta2_power=None,
    monotone=False,
    amsgrad=False,
    bias_correction="power",
    **_,
):
    k = t - 1
    beta1, beta2 = betas
    if beta1_power:
        beta1 = 1 - k**-beta1_power if k else 0.0
    if beta2_power:
        beta2 = (1 - k**-beta2_power) ** (1 / (k + 1)) if k else 0.0
    m = state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * g
    v = state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * g * g
    state["products"] = [
        a * b for a, b in zip(state.get("products", (1, 1)), (beta1, beta2), strict=True)
    ]
    remains = {"power": (beta1**t, beta2**t), "product": state["products"], "none": (0, 0)}
    c, q = (1 - x for x in remains[bias_correction])
    if amsgrad:
        v = state["max"] = torch.maximum(state.get("max", v), v)
    v_hat = v / q
    if monotone:
        v_hat = state["max"] = torch.maximum(state.get("max", v_hat), v_hat)
    return divide(m / c, v_hat.sqrt() + eps)


def yogi(g, state, t, *, betas, eps=1e-3, initial_accumulator_value=1e-6, **_):
    beta1, beta2 = betas
    m, v = state.get("m", 0), state.get("v", initial_accumulator_value)
    m = state["m"] = beta1 * m + (1 - beta1) * g
    v = state["v"] = v - (1 - beta2) * torch.sign(v - g * g) * g * g
    return divide(m / (1 - beta1**t), (v / (1 - beta2**t)).sqrt() + eps)


def adabelief(g, state, t, *, betas, eps=1e-16, **_):
    beta1, beta2 = betas
    m = state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * g
    v = state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * (g - m) ** 2 + eps
    return divide(m / (1 - beta1**t), (v / (1 - beta2**t)).sqrt() + eps)


def padam(g, state, t, *, betas, eps=1e-8, partial=0.25, **_):
    beta1, beta2 = betas
    m = state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * g
    v = state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * g * g
    largest = state["max"] = torch.maximum(state.get("max", v), v)
    return (
        (1 - beta2**t) ** 0.5 / (1 - beta1**t) * divide(m, (largest.sqrt() + eps) ** (2 * partial))
    )


def adafom(g, state, t, *, beta1=0.9, eps=1e-8, **_):
    m = state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * g
    total = state["sum"] = state.get("sum", 0) + g * g
    return divide(m, (total / t).sqrt() + eps)


def generic_adam(g, state, t, *, theta, r, beta1=0.9, eps=1e-8, **_):
    beta2 = 1 - theta / t**r
    m = state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * g
    v = state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * g * g
    return divide(m, v.sqrt() + eps)
