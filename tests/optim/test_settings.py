import math
import warnings

import pytest
import torch
from support.pairs import assert_same, parameters, snapshot, train

import nearone

BAD_SETTINGS = [
    ({"lr": math.inf}, "Invalid lr"),
    ({"lr": torch.ones(2)}, "1 element"),
    ({"eps": -1e-8}, "Invalid eps"),
    ({"weight_decay": math.nan}, "Invalid weight_decay"),
    ({"betas": (1.0, 0.9)}, r"betas\[0\]"),
    ({"betas": (0.9, -0.1)}, r"betas\[1\]"),
    ({"betas": 0.9}, "must be a pair"),
    ({"lr_power": -0.5}, "Invalid lr_power"),
    ({"beta1_power": 0}, "Invalid beta1_power"),
    ({"beta2_power": math.inf}, "Invalid beta2_power"),
    ({"beta2_power": 1}, "needs monotone=True"),
    ({"monotone": True, "amsgrad": True}, "choose one"),
    ({"bias_correction": False}, "'power', 'product', 'none'"),
    ({"state_dtype": torch.float16}, "underflow"),
    ({"state_dtype": torch.int8}, "torch.bfloat16"),
    ({"max_grad_norm": 0}, "Invalid max_grad_norm"),
]


@pytest.mark.parametrize(("bad", "message"), BAD_SETTINGS, ids=lambda x: str(x)[:40])
def test_bad_settings_raise_wherever_they_come_from(bad, message):
    with pytest.raises(ValueError, match=message):
        nearone.Adam(parameters(), **bad)

    optimizer = nearone.Adam(parameters())
    train(optimizer, range(2))
    before, groups = snapshot(optimizer), optimizer.state_dict()["param_groups"]
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": parameters(), **bad})
    if not bad.keys() & {"lr", "betas"}:  # which a scheduler may have left so; see below
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict({"state": {}, "param_groups": [groups[0] | bad]})
    assert optimizer.state_dict()["param_groups"] == groups

    optimizer.param_groups[0].update(bad)
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("name", ["lr", "weight_decay", "momentum"])
def test_constructor_refuses_a_negative_setting_as_torchs_does(name):
    with pytest.raises(ValueError, match=f"Invalid {name}"):
        nearone.SGD(parameters(), **{name: -1e-20})


def test_a_number_read_as_text_is_named():
    with pytest.raises(TypeError, match="lr must be a number, got '1e-3'"):
        nearone.Adam(parameters(), lr="1e-3")


def test_unknown_keyword_is_named():
    with pytest.raises(TypeError, match="lr_pwer"):
        nearone.AdamW(parameters(), lr_pwer=0.5)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"betas": (0.99, 0.9)}, "exceeds β2"),
        ({"beta1_power": 0.5}, "β1 rises to 1"),
        ({"beta1_power": 1.5, "monotone": True}, "momentum freezes"),
    ],
)
def test_risky_settings_warn_once(keywords, message):
    with pytest.warns(UserWarning, match=message) as caught:  # noqa: PT031
        warnings.simplefilter("always")
        optimizer = nearone.Adam([{"params": [p]} for p in parameters()], **keywords)
        train(optimizer, range(3))
    assert len(caught) == 1


def test_risky_betas_from_a_scheduler_warn_unless_there_is_a_maximum():
    plain, guarded = nearone.Adam(parameters()), nearone.Adam(parameters(), monotone=True)
    for optimizer in (plain, guarded):
        train(optimizer, range(1))
        optimizer.param_groups[0]["betas"] = (0.99, 0.9)
    guarded.step()
    with pytest.warns(UserWarning, match="exceeds β2"):
        plain.step()


def test_keywords_are_plain_data_in_the_groups():
    optimizer = nearone.Adam(parameters(), lr_power=0.5, state_dtype=torch.bfloat16)
    group = optimizer.state_dict()["param_groups"][0]
    assert (group["lr_power"], group["state_dtype"]) == (0.5, "bfloat16")


def test_checkpoint_of_another_kind_of_optimizer_is_refused():
    other = torch.optim.RMSprop(parameters())
    train(other, range(1))
    with pytest.raises(ValueError, match="kind of optimizer"):
        nearone.Adam(parameters()).load_state_dict(other.state_dict())


def test_adamw_stays_decoupled_after_a_checkpoint_of_adam():
    optimizer = nearone.AdamW(parameters())
    optimizer.load_state_dict(torch.optim.Adam(parameters(), weight_decay=0.1).state_dict())
    assert optimizer.param_groups[0]["decoupled_weight_decay"] is True


@pytest.mark.parametrize(
    ("theorem", "powers", "message"),
    [
        ("3.7", {}, "choose one of '3.1'"),
        ("3.1", {"lr_power": 0.5}, "has no lr_power"),
        ("3.2", {"beta1_power": 0.75}, r"a - b1 \+ b2/2 > 0"),
        ("3.4", {"beta2_power": 2}, "b2 < 2"),
        ("3.5", {"lr_power": 1}, "a < 1"),
        ("3.5", {"lr_power": 0}, "above 0"),
        ("3.6", {"lr_power": 0.5, "beta2_power": 1}, r"a \+ b2/2 < 1"),
    ],
)
def test_theorem_settings_check_their_ranges(theorem, powers, message):
    with pytest.raises(ValueError, match=message):
        nearone.theorem_settings(theorem, **powers)


@pytest.mark.parametrize("theorem", ["3.4", "3.5", "3.6"])
def test_default_exponents_give_the_best_rate(theorem):
    keywords = nearone.theorem_settings(theorem)
    assert keywords.get("lr_power", 0) + keywords.get("beta2_power", 0) / 2 == 0.5
    assert (keywords["monotone"], keywords["eps"]) == (True, 0)


def test_checkpoint_from_after_a_schedulers_end_loads():
    optimizer = nearone.AdamW(parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 20, anneal_strategy="linear")
    for step in range(20):
        train(optimizer, [step])
        scheduler.step()
    resumed = nearone.AdamW(parameters())
    resumed.load_state_dict(optimizer.state_dict())
    assert resumed.param_groups[0]["lr"] < 0
    with pytest.warns(UserWarning, match="lr is -0.0007"):
        train(resumed, range(1))


def test_unused_lazy_layer_and_users_own_entries_in_the_state(tmp_path):
    optimizer = nearone.Adam([*(params := parameters()), *torch.nn.LazyLinear(3).parameters()])
    optimizer.state["epoch"] = 0
    with nearone.Monitor(optimizer, tmp_path) as monitor:
        for _ in range(2):
            params[0].grad = torch.ones_like(params[0])
            optimizer.step()
        monitor.load_state_dict(monitor.state_dict())
    optimizer.load_state_dict(optimizer.state_dict())
    assert (optimizer.state["epoch"], optimizer.state[params[0]]["step"]) == (0, 2)


def test_adagrad_goes_on_in_shared_memory():
    shared, private = (nearone.Adagrad(parameters()) for _ in range(2))
    train(shared, range(2))
    shared.share_memory()
    train(shared, range(2, 4))
    train(private, range(4))
    assert all(state["sum"].is_shared() for state in shared.state.values())
    assert_same(snapshot(shared), snapshot(private))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128, torch.bfloat16], ids=str)
def test_sparse_sgd_equals_dense_under_clipping_a_power_law_and_maximize(dtype):
    sparse, dense = (parameters([(6, 4)], dtype)[0] for _ in range(2))
    settings = {"lr": 0.5, "lr_power": 0.5, "max_grad_norm": 2.0, "maximize": True}
    optimizers = [nearone.SGD([table], **settings) for table in (sparse, dense)]
    for step in range(4):
        rows, values = torch.tensor([[1, step, 1]]), torch.ones(3, 4, dtype=dtype)
        sparse.grad = torch.sparse_coo_tensor(rows, values, (6, 4), check_invariants=True)
        dense.grad = sparse.grad.to_dense()
        for optimizer in optimizers:
            optimizer.step()
    rounding = {"rtol": 0.03, "atol": 0.03} if dtype == torch.bfloat16 else {}
    torch.testing.assert_close(sparse, dense, **rounding)
