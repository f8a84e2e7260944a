"""Train some of timm's models, and print their matrices under AdamW and their losses as JSON.

A script, since it stubs torchvision, which the models do not use.
"""

import json
import sys
from unittest.mock import MagicMock

import torch

import nearone


def trained(model):
    optimizer, losses = nearone.Muon.for_model(model), []
    images, labels = torch.randn(4, 3, 32, 32), torch.arange(4)
    for _ in range(12):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    groups = (x for x in optimizer.param_groups if x["weight_decay"] and not x["use_muon"])
    return [name for group in groups for name in group["param_names"]], losses


if __name__ == "__main__":
    parts = (
        "ops ops.misc transforms transforms.functional datasets models models.feature_extraction"
    )
    for name in "torchvision", *(f"torchvision.{part}" for part in parts.split()):
        sys.modules[name] = MagicMock()
    sys.modules["torchvision.ops.misc"].FrozenBatchNorm2d = type("Frozen", (torch.nn.Module,), {})
    import timm

    torch.manual_seed(0)
    sizes = {"test_resnet": {}, "test_convnext": {}, "test_vit": {"img_size": 32}}
    models = {name: timm.create_model(name, num_classes=4, **x) for name, x in sizes.items()}
    print(json.dumps({name: trained(model) for name, model in models.items()}))
