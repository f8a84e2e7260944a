"""Other libraries' 8-bit optimizers and averages. `pip install -e ".[benchmarks]"` brings them."""

import importlib.util
from pathlib import Path

import torch


def bitsandbytes(params, **settings):
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(params, **settings)


def torchao(params, **settings):
    from torchao.optim import AdamW8bit

    params = list(params)
    return AdamW8bit(params, bf16_stochastic_round=params[0].dtype == torch.bfloat16, **settings)


EIGHT_BIT = {"bitsandbytes": bitsandbytes, "torchao": torchao}


def timm_ema(model, decay):
    """Its module is loaded alone, since the whole package needs a torchvision that fits torch."""
    package = Path(importlib.util.find_spec("timm").origin).parent
    spec = importlib.util.spec_from_file_location("model_ema", package / "utils/model_ema.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.ModelEmaV3(model, decay)


def state_bytes(optimizer):
    """For each weight. Tables that the parameters share count once."""

    def parts(value):
        if hasattr(value, "__tensor_flatten__"):
            return [getattr(value, name) for name in value.__tensor_flatten__()[0]]
        return [value] if isinstance(value, torch.Tensor) else []

    values = (value for state in optimizer.state.values() for value in state.values())
    sizes = {x.data_ptr(): x.nbytes for value in values for x in parts(value)}
    return sum(sizes.values()) / sum(p.numel() for p in optimizer.state)
