import copy
import io
import pickle
import weakref
from collections import UserDict

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.pairs import (
    Pair,
    assert_near,
    assert_same,
    parameters,
    parameters_of,
    snapshot,
    train,
)
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.nn import Parameter

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.bfloat16, torch.float16]


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def copies(optimizer):
    return [Parameter(p.detach().clone()) for p in parameters_of(optimizer)]


def vector_keys(optimizer):
    keys = [k for k, v in optimizer.state.get(parameters_of(optimizer)[0], {}).items() if v.dim()]
    return keys or pytest.skip("this optimizer keeps no vectors")


@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [
        *((dtype, None) for dtype in DTYPES),
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.float32),
    ],
    ids=str,
)
def test_resume_is_bit_identical(variant, dtype, state_dtype):
    unbroken = variant.build(parameters(dtype=dtype), state_dtype=state_dtype)
    train(unbroken, range(5))
    resumed = variant.build(copies(unbroken), lr=123.0)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    for optimizer in (unbroken, resumed):
        train(optimizer, range(5, 10))
    assert_same(snapshot(resumed), snapshot(unbroken))  # dtypes included


def test_loading_shares_no_memory_with_the_source(variant):
    source = variant.build(parameters())
    train(source, range(3))
    before = snapshot(source)
    target = variant.build(copies(source))
    train(target, range(2))
    target.load_state_dict(source.state_dict())
    train(target, range(3))
    assert_same(snapshot(source), before)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("ours_first", [False, True])
def test_checkpoints_load_both_ways(drop_in, ours_first, foreach):
    builders = [drop_in.reference, drop_in.build]
    first, second = reversed(builders) if ours_first else builders
    source = first(parameters(), foreach=foreach)
    train(source, range(5))
    target = second(copies(source))
    target.load_state_dict(through_a_file(source.state_dict()))
    for optimizer in (source, target):
        train(optimizer, range(5, 10))
    assert_near(parameters_of(target), parameters_of(source))
    saved = [optimizer.state_dict() for optimizer in (source, target)]
    assert saved[0]["param_groups"] == saved[1]["param_groups"]
    torch.testing.assert_close(saved[0]["state"], saved[1]["state"], check_dtype=False)


def test_our_keywords_survive_a_checkpoint_of_torch(drop_in):
    theirs = drop_in.reference(parameters())
    train(theirs, range(3))
    ours = drop_in.build(copies(theirs), lr_power=0.5)
    ours.load_state_dict(theirs.state_dict())
    assert ours.param_groups[0]["lr_power"] == 0.5
    for optimizer in (theirs, ours):
        train(optimizer, range(3))
    assert not torch.allclose(parameters_of(ours)[0], parameters_of(theirs)[0], atol=1e-4)


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize("flatten", [False, True])
def test_checkpoint_of_torch_through_distributed_checkpoint(drop_in, tmp_path, flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    model = torch.nn.ParameterList(parameters())
    theirs = drop_in.reference(model.parameters())
    train(theirs, range(5))
    dcp.save(get_optimizer_state_dict(model, theirs, options=options), checkpoint_id=tmp_path)

    resumed = torch.nn.ParameterList(copies(theirs))
    ours = drop_in.build(resumed.parameters(), lr=123.0)
    loaded = get_optimizer_state_dict(resumed, ours, options=options)
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_optimizer_state_dict(resumed, ours, loaded, options=options)
    for optimizer in (theirs, ours):
        train(optimizer, range(5, 10))
    assert_near(resumed, model)


@pytest.mark.parametrize("shape", [(5, 7), (2,), (700, 5)], ids=str)
def test_checkpoint_of_other_shapes_names_the_parameter(variant, shape):
    source = variant.build(parameters([shape, (3,)]), lr=0.5)
    train(source, range(2))
    vector_keys(source)
    target = variant.build(zip(["head.weight", "b"], parameters([(7, 5), (3,)]), strict=True))
    train(target, range(2))
    before = snapshot(target)
    with pytest.raises(ValueError, match=r"head\.weight"):
        target.load_state_dict(source.state_dict())
    assert_same(snapshot(target), before)
    assert target.param_groups[0]["lr"] == 0.01


def test_state_of_another_shape_written_directly_raises(variant):
    optimizer = variant.build(params := parameters())
    train(optimizer, range(2))
    optimizer.state[params[2]][vector_keys(optimizer)[0]] = torch.zeros(2)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="parameter 2 of group 0"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copy_steps_alone(variant, clone):
    original = variant.build(parameters())
    train(original, range(3))
    before, duplicate = snapshot(original), clone(original)
    train(duplicate, range(3, 6))
    assert_same(snapshot(original), before)
    train(original, range(3, 6))
    assert_same(snapshot(duplicate), snapshot(original))


def replace_data(optimizer):
    p = parameters_of(optimizer)[0]
    old, p.data = p.data, p.data.clone()
    return [old]


def replace_data_with_another_layout(optimizer):
    p = parameters_of(optimizer)[0]
    old, p.data = p.data, p.data.T.contiguous().T
    return [old]


def swap_tensor(optimizer):
    p = parameters_of(optimizer)[0]
    other = Parameter(p.detach().clone())
    torch.utils.swap_tensors(p, other)
    return [other.data]


def replace_parameters(optimizer):
    old, new = parameters_of(optimizer), copies(optimizer)
    optimizer.param_groups[0]["params"] = new
    for was, now in zip(old, new, strict=True):
        optimizer.state[now] = optimizer.state.pop(was, {})
    return [p.data for p in old]


def replace_state_tensors(optimizer):
    old = [value for state in optimizer.state.values() for value in state.values()]
    for state in optimizer.state.values():
        state.update({key: value.clone() for key, value in state.items()})
    return old


def replace_state_data(optimizer):
    values = [value for state in optimizer.state.values() for value in state.values()]
    old = [value.data for value in values]
    for value in values:
        value.data = value.data.clone()
    return old


def replace_steps_with_numbers(optimizer):
    counted = [state for state in optimizer.state.values() if "step" in state]
    old = [state["step"] for state in counted]
    for state in counted:
        state["step"] = int(state["step"])
    return old


@pytest.mark.parametrize(
    "replace",
    [
        replace_data,
        replace_data_with_another_layout,
        swap_tensor,
        replace_parameters,
        replace_state_tensors,
        replace_state_data,
        replace_steps_with_numbers,
    ],
)
def test_tensors_replaced_between_steps_are_used(variant, replace):
    pair = Pair(variant)
    pair.run(3)
    old = replace(pair.ours)
    before = copy.deepcopy(old)
    pair.params = parameters_of(pair.ours)
    pair.run(3)
    assert_same(old, before)


def test_replaced_state_is_freed_at_once(variant):
    optimizer = variant.build(params := parameters())
    train(optimizer, range(2))
    state, key = optimizer.state[params[0]], vector_keys(optimizer)[0]
    old = weakref.ref(state[key])
    state[key] = state[key].clone()
    assert old() is None


def test_cleared_state_starts_again(variant):
    pair = Pair(variant)
    pair.run(3)
    pair.ours.state.clear()
    pair.theirs = variant.reference(pair.twins)
    pair.run(3)


def test_parameter_moved_to_the_next_group(variant):
    pair = Pair(variant, arrange=lambda ps: [{"params": ps[:2]}, {"params": ps[2:], "lr": 0.1}])
    pair.run(3)
    for first, second in (pair.ours.param_groups, pair.theirs.param_groups):
        second["params"].insert(0, first["params"].pop())
    pair.run(3)


def test_model_converted_to_float64_mid_run(variant):
    pair = Pair(variant)
    pair.run(3)
    torch.nn.ParameterList(pair.params).double()
    train(pair.ours, range(3))
    assert all(
        value.dtype == torch.float64 for s in pair.ours.state.values() for value in s.values()
    )


@pytest.mark.parametrize("kind", [dict, UserDict])
def test_state_replaced_while_the_user_keeps_the_old_under_another_key(variant, kind):
    pair = Pair(variant)
    pair.run(2)
    key, first = vector_keys(pair.ours)[0], pair.params[0]
    state = pair.ours.state[first] = kind(pair.ours.state[first])
    state["kept"] = state[key]
    pair.run(2)
    before = state[key].clone()
    state[key] = before.clone()
    pair.run(2)
    assert_same(state["kept"], before)
