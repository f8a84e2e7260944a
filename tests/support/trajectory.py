"""Train while storing every iterate, to work out the measures by brute force."""

import torch

from support.pairs import parameters_of, set_gradients, widened


def flat(tensors):
    wide = [widened(t) for t in tensors]
    return torch.cat([(torch.view_as_real(t) if t.is_complex() else t).flatten() for t in wide])


class Trajectory:
    """Rows are steps. A tensor without a gradient has zeros in that step's g and m."""

    def __init__(self, optimizer):
        self.optimizer = optimizer
        self._before, self._after, self._g, self._m = [], [], [], []

    before = property(lambda self: torch.stack(self._before))
    after = property(lambda self: torch.stack(self._after))
    gradient = property(lambda self: torch.stack(self._g))
    momentum = property(lambda self: torch.stack(self._m))

    def step(self):
        pairs = [(group, p) for group in self.optimizer.param_groups for p in group["params"]]
        taken = [self._as_the_rule_takes_it(group, p) for group, p in pairs]
        self._before.append(flat(p for _, p in pairs))
        self.optimizer.step()
        self._after.append(flat(p for _, p in pairs))
        self._g.append(flat(taken))
        self._m.append(flat(self._m_of(*pair, g) for pair, g in zip(pairs, taken, strict=True)))

    def _as_the_rule_takes_it(self, group, p):
        if p.grad is None:
            return torch.zeros_like(p)
        g = widened(p.grad.to_dense()) * (-1 if group["maximize"] else 1)
        if limit := group.get("max_grad_norm"):
            norm = flat(q.grad for q in parameters_of(self.optimizer) if q.grad is not None).norm()
            g = g * min(1, limit / (norm + 1e-6))
        is_decoupled = group.get("decoupled_weight_decay") or "train_mode" in group
        return g if is_decoupled else g + group["weight_decay"] * widened(p)

    def _m_of(self, group, p, g):
        state = self.optimizer.state.get(p, {})
        if p.grad is None:
            return g
        if "dampening" in group and group["momentum"]:
            return (1 - group["momentum"]) * state["momentum_buffer"]
        return state.get("exp_avg", g)

    def run(self, steps, alter=lambda step: None):
        """A noisy quadratic. `alter` may change gradients or settings before each step."""
        params = parameters_of(self.optimizer)
        for _ in range(steps):
            step = len(self._g)
            set_gradients(params, step)
            for p in params:
                p.grad += p.detach()
            alter(step)
            self.step()
        return self

    def summands(self, measure, reference=None):
        theta = self._after[-1] if reference is None else flat(reference)
        return (getattr(self, measure) * (self.before - theta)).sum(dim=1)

    def measure(self, measure, reference=None, steps=None):
        first, last = steps or (1, len(self._g))
        return self.summands(measure, reference)[first - 1 : last].mean().item()
