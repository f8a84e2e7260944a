import copy
import io
import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from support.muon import Reference, model_direction
from support.pairs import assert_near, assert_same, set_gradients, snapshot, train
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR

import nearone


def small_model():
    torch.manual_seed(0)
    layers = {
        "tokens": nn.Embedding(9, 4),
        "conv": nn.Conv2d(4, 6, 3),
        "depthwise": nn.Conv2d(6, 6, 3, groups=6, bias=False),
        "norm": nn.LayerNorm((6, 2), bias=False),
        "attention": nn.MultiheadAttention(6, 2, bias=False),
        "out": nn.Linear(6, 3),
    }
    model = nn.ModuleDict(layers)
    model.positions = nn.Parameter(torch.ones(5, 4))
    return model


def roles(optimizer):
    return {group["role"]: group["param_names"] for group in optimizer.param_groups}


def under_muon(optimizer):
    return {name for x in optimizer.param_groups if x["use_muon"] for name in x["param_names"]}


def test_each_parameter_gets_its_role():
    assert roles(nearone.Muon.for_model(small_model())) == {
        "hidden layers": ["conv.weight", "attention.in_proj_weight", "attention.out_proj.weight"],
        "embeddings": ["tokens.weight"],
        "output layer": ["out.weight"],
        "depthwise kernels": ["depthwise.weight"],
        "other tensors": ["positions"],
        "norms and biases": ["conv.bias", "norm.weight", "out.bias"],
    }


def test_layer_before_a_single_output_is_hidden():
    model = nn.Sequential(nn.LSTM(3, 4), nn.Linear(4, 4), nn.Linear(4, 1))
    expected = {"0.weight_ih_l0", "0.weight_hh_l0", "1.weight"}
    assert under_muon(nearone.Muon.for_model(model)) == expected


def test_choice_can_be_overridden_and_is_shown():
    model = small_model()
    model.depthwise.requires_grad_(False)
    optimizer = nearone.Muon.for_model(model, muon="out", adamw=["*_proj", "conv.weight"])
    assert under_muon(optimizer) == {"attention.in_proj_weight", "out.weight"}
    lines = [" ".join(line.split()) for line in optimizer.summary().splitlines()]
    assert lines[:3] == [
        "Muon hidden layers 108 attention.in_proj_weight",
        "Muon named in muon= 18 out.weight",
        "AdamW named in adamw= 252 conv.weight, attention.out_proj.weight",
    ]
    assert "depthwise" not in optimizer.summary()


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (small_model().parameters(), {}, "Pass model in place"),
        (nn.LazyLinear(3), {}, "forward pass"),
        (small_model(), {"muon": "atention"}, "matches no matrix.*positions"),
        (small_model(), {"muon": "out.bias"}, "Vectors always go to AdamW"),
        (small_model(), {"adamw": [nn.Linear(2, 2)]}, "takes names"),
        (small_model(), {"muon": "out", "adamw": "out.weight"}, "Both"),
        (small_model(), {"ns_steps": 0}, "from 1 to 8"),
        (small_model(), {"betas": (1.0, 0.9)}, r"betas\[0\]"),
        (small_model(), {"momentum": 0.9}, "no keyword 'momentum'"),
    ],
)
def test_bad_input_is_refused(model, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nearone.Muon.for_model(model, **keywords)


def test_equals_torchs_adamw_beside_muon_in_float64(backend, eager_positions):
    ours, theirs = small_model().double(), small_model().double()
    ours.to(memory_format=torch.channels_last)
    optimizer = nearone.Muon.for_model(ours, 0.05, (0.8, 0.9))
    hidden = [theirs.conv.weight, *theirs.attention.parameters()]
    vectors = [theirs.conv.bias, theirs.norm.weight, theirs.out.bias]
    rest = [p for p in theirs.parameters() if p not in {*hidden, *vectors}]
    groups = [{"params": rest, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}]
    pair = [
        Reference(hidden, 0.05, momentum=0.8, direction=model_direction),
        torch.optim.AdamW(groups, 0.05, (0.8, 0.9)),
    ]
    for model, optimizers in (ours, [optimizer]), (theirs, pair):
        schedulers = [CosineAnnealingLR(each, 5) for each in optimizers]
        for step in range(3):
            set_gradients(list(model.parameters()), step)
            for each in *optimizers, *schedulers:
                each.step()
    assert_near(list(ours.parameters()), list(theirs.parameters()))
    assert backend == "eager" or not eager_positions


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_checkpoint_resumes_exactly(dtype):
    keywords = {"state_dtype": "packed", "ema_decay": 0.9} if dtype == torch.bfloat16 else {}
    first = nearone.Muon.for_model(model := small_model().to(dtype), 0.02, **keywords)
    train(first, range(3))
    torch.save(first.state_dict(), file := io.BytesIO())
    second, copied = nearone.Muon.for_model(copy.deepcopy(model)), copy.deepcopy(first)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for optimizer in first, second, copied:
        train(optimizer, range(3, 6))
    assert_same(snapshot(second), snapshot(first))
    assert_same(snapshot(copied), snapshot(first))
    assert copied.summary() == first.summary()


def test_added_group_gets_adamw_unless_it_asks():
    optimizer, layer = nearone.Muon.for_model(small_model()), nn.Linear(2, 2)
    with pytest.raises(ValueError, match="needs a matrix, and bias"):
        optimizer.add_param_group({"params": layer.named_parameters(), "use_muon": True})
    optimizer.add_param_group({"params": layer.named_parameters()})
    train(optimizer, range(1))
    assert "exp_avg_sq" in optimizer.state[layer.weight]


@pytest.mark.parametrize(
    ("kind", "head", "for_adamw"),
    [
        ("gpt2", "CausalLM", {"wte", "wpe"}),
        ("llama", "CausalLM", {"embed_tokens", "lm_head"}),
        (
            "bert",
            "SequenceClassification",
            {"word_embeddings", "position_embeddings", "token_type_embeddings", "classifier"},
        ),
    ],
)
def test_hugging_face_models_train(kind, head, for_adamw):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=30, intermediate_size=32, **sizes)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()
    optimizer = nearone.Muon.for_model(model)
    matrices = {name for name, p in model.named_parameters() if p.dim() > 1}
    assert {name.split(".")[-2] for name in matrices - under_muon(optimizer)} == for_adamw

    tokens, losses = torch.randint(30, (4, 8)), []
    for _ in range(30):
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens if head == "CausalLM" else tokens[:, 0] % 2).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.5 * losses[0]


@pytest.mark.skipif(not find_spec("timm"), reason="needs timm")
def test_timm_models_train():
    script = Path(__file__).with_name("timm_models.py")
    found = json.loads(subprocess.check_output([sys.executable, script]))
    assert all(losses[-1] < 0.5 * losses[0] for _, losses in found.values())
    assert found["test_resnet"][0] == ["fc.weight"]
    assert found["test_vit"][0] == ["head.weight", "pos_embed"]
    *depthwise, head = found["test_convnext"][0][::-1]
    assert head == "head.fc.weight"
    assert len(depthwise) > 3
    assert all(name.endswith("conv_dw.weight") for name in depthwise)
