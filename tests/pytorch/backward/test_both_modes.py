"""What accumulate_in_backward and step_in_backward have in common."""

import copy
import math
import pickle

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fusestep.testing._bounds import gamma
from fusestep.torch import AdamW
from pytorch.backward.networks import (
    MODES,
    Network,
    backward,
    data,
    each_mode,
    in_mode,
    optimizer_for,
    outcome,
    train,
)
from pytorch.oracle import assert_refused, contents, through_a_file

OPTIONS = {
    "float32": (torch.float32, {}),
    "float64": (torch.float64, {"amsgrad": True, "clip_tensor_norm": 0.5}),
    "float16": (torch.float16, {"clip_value": 0.1, "skip_nonfinite": True}),
    "bfloat16": (torch.bfloat16, {"clip_value": 0.1, "clip_tensor_norm": 0.5, "maximize": True}),
    "compact": (torch.bfloat16, {"master_bits": 24, "moment_bits": 8, "seed": 3}),
}


def assert_same_step(optimizer, ordinary):
    assert contents(optimizer) == contents(ordinary)
    (skipped, norm, norms), expected = outcome(optimizer), outcome(ordinary)
    assert (skipped, norms) == expected[::2]
    # The global norm may be put together from the eight tensors' rounded norms.
    assert norm == (expected[1] and pytest.approx(expected[1], rel=gamma(12), abs=0))


@each_mode
@pytest.mark.parametrize("name", OPTIONS)
def test_one_pass_a_step_has_the_bits_of_an_ordinary_step(mode, name):
    dtype, options = OPTIONS[name]
    runs = [in_mode(way, dtype, **options)[:2] for way in (mode, None)]
    schedules = [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 9) for _, optimizer in runs]
    for seed in range(5):
        for (model, optimizer), schedule in zip(runs, schedules, strict=True):
            model.frozen.requires_grad_(seed == 3)
            backward(model, seed)
            assert optimizer is runs[1][1] or all(param.grad is None for param in model.parameters())
            optimizer.step()
            model.zero_grad()
            schedule.step()
        assert_same_step(runs[0][1], runs[1][1])


@each_mode
@pytest.mark.parametrize("then", ["step", "turn on again"])
def test_a_mode_goes_on_after_the_parameters_were_swapped(mode, then):
    model, optimizer, handle = in_mode(mode)
    for param in model.parameters():
        torch.utils.swap_tensors(param, copy.deepcopy(param))
    if then == "step":
        assert contents(train(model, optimizer, [1])) == contents(train(*in_mode(None)[:2], [1]))
    else:
        handle.remove(), getattr(optimizer, mode)(model)
    backward(model, 1)
    assert all(param.grad is None for param in model.parameters())


@each_mode
def test_each_gradient_is_freed_before_the_next_is_made(mode):
    model, _optimizer, _ = in_mode(mode)
    storages, alive = [], []

    def watch(grad):
        alive.append(sum(not storage.expired() for storage in storages))
        storages.append(StorageWeakRef(grad.untyped_storage()))

    for layer in (model.shared, model.rare, model.first):
        layer.weight.register_hook(watch)
    backward(model, 1)
    assert alive == [0, 0, 0]


@each_mode
@pytest.mark.parametrize("how", ["checkpointed", "compiled"])
def test_checkpointed_and_compiled_models(mode, how):
    def run(mode):
        model = (
            Network(reentrant=False)
            if how == "checkpointed"
            else torch.compile(Network(), backend="aot_eager")
        )
        optimizer = optimizer_for(model)
        mode and getattr(optimizer, mode)(model)
        return train(model, optimizer, [0, 2])

    assert_same_step(run(mode), run(None))


@each_mode
def test_complex_and_strided_weights(mode):
    def run(mode):
        torch.manual_seed(0)
        values = torch.randn(3, dtype=torch.complex64), torch.randn(4, 6).t(), torch.zeros(0)
        model = torch.nn.ParameterList(values)
        optimizer = AdamW(model, clip_tensor_norm=0.5)
        mode and getattr(optimizer, mode)(model)
        for _ in range(2):
            sum((param.conj() - 1).abs().square().sum() for param in model).backward()
            optimizer.step()
            optimizer.zero_grad()
        return list(model)

    torch.testing.assert_close(run(mode), run(None), rtol=0, atol=0)


@each_mode
def test_new_groups_conversions_and_loads_are_followed(mode):
    def run(mode):
        model = Network()
        optimizer = AdamW(model.first.parameters(), clip_tensor_norm=1.0)
        mode and getattr(optimizer, mode)(model)
        saved = through_a_file(train(model, optimizer, [0]).state_dict())
        train(model, optimizer, [1]).load_state_dict(saved)
        model.zero_grad()
        optimizer.add_param_group({"params": model.shared.parameters()})
        backward(model, 2)
        assert (model.shared.weight.grad is None) == bool(mode)
        optimizer.step()
        for dtype in (torch.bfloat16, torch.float64):
            model.zero_grad()
            train(model.to(dtype), optimizer, [3])
        return optimizer

    assert_same_step(run(mode), run(None))


@each_mode
def test_a_gradient_set_by_hand_is_stepped(mode):
    def run(mode):
        model, optimizer, _ = in_mode(mode)
        backward(model, 0)
        model.rare.bias.grad = torch.ones(40)
        optimizer.step()
        return optimizer

    assert_same_step(run(mode), run(None))


@each_mode
def test_what_was_taken_inside_a_with_block_belongs_to_the_next_step(mode):
    model, optimizer, _ = in_mode(None)
    attributes = [set(vars(module)) for module in model.modules()]
    with getattr(optimizer, mode)(model) as handle:
        backward(model, 0)
    other = MODES[mode == MODES[0]]
    assert_refused(optimizer, lambda: getattr(optimizer, other)(model), RuntimeError, "step()")
    optimizer.step()
    assert_same_step(optimizer, ordinary := train(*in_mode(None)[:2], [0]))
    assert [set(vars(module)) for module in model.modules()] == attributes
    backward(model, 1)
    assert model.first.weight.grad is not None
    model.zero_grad()
    getattr(optimizer, other)(model)
    handle.remove()
    backward(model, 1)
    assert model.first.weight.grad is None and ordinary.last_step


@each_mode
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_model_is_an_ordinary_one(mode, duplicate):
    model, optimizer, _ = in_mode(mode)
    twin = duplicate(model)
    backward(model, 0)
    backward(twin, 0)
    assert twin.first.weight.grad is not None
    twin.zero_grad()
    assert twin.first.weight.grad is None
    optimizer.step()
    assert_same_step(optimizer, train(*in_mode(None)[:2], [0]))


@each_mode
def test_an_optimizer_that_was_dropped_takes_no_more_gradients(mode):
    model, optimizer, handle = in_mode(mode)
    train(model, optimizer, [0])
    with pytest.raises(RuntimeError, match=r"another optimizer.*first\.weight"):
        getattr(optimizer_for(model), mode)(model)
    del optimizer
    backward(model, 0)
    assert model.first.weight.grad is not None
    handle.remove()
    getattr(optimizer_for(model), mode)(model)


@each_mode
def test_refusals_at_the_start(mode):
    model, optimizer, _ = in_mode(None)
    turn_on = getattr(optimizer, mode)
    with pytest.raises(ValueError, match="clip_global_norm"):
        getattr(AdamW(model.parameters(), skip_nonfinite=True), mode)(model)
    assert_refused(optimizer, lambda: turn_on(model.parameters()), TypeError, "module")
    assert_refused(optimizer, lambda: turn_on(Network()), ValueError, "none of")
    turn_on(model)
    assert_refused(optimizer, lambda: turn_on(model), RuntimeError, "already")
    assert not model.frozen.weight.requires_grad


@each_mode
def test_grad_scaler_is_refused(mode):
    model, optimizer, _ = in_mode(mode)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(data(0))).backward()
    scaler.unscale_(optimizer)
    assert_refused(optimizer, lambda: scaler.step(optimizer), RuntimeError, "GradScaler", mode)
    assert optimizer.last_step is None


@pytest.mark.parametrize("mode", [None, *MODES])
def test_skipped_steps_counts_steps_in_which_nothing_moved(mode):
    model, optimizer, _ = in_mode(mode)
    before = contents(list(model.parameters()))
    with pytest.warns(RuntimeWarning, match="32 steps in a row"):
        for count in range(32):
            assert optimizer.skipped_steps == count
            backward(model, 0, math.nan)
            optimizer.step()
            optimizer.zero_grad()
    assert optimizer.last_step.skipped and contents(list(model.parameters())) == before
    assert not train(model, optimizer, [0]).last_step.skipped and optimizer.skipped_steps == 32


def test_skipped_steps_counts_grad_scaler_s_skips_too():
    model, optimizer, _ = in_mode(None)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(data(0)) * math.inf).backward()
    scaler.step(optimizer)
    assert optimizer.skipped_steps == 1
    optimizer.step()
    assert optimizer.skipped_steps == 2


def test_tensor_norms_are_keyed_by_parameter_and_outlast_the_step():
    model = torch.nn.ParameterList([torch.ones(2), torch.ones(1), torch.ones(1)])
    optimizer = AdamW(model, clip_global_norm=1.0)
    model[0].grad, model[2].grad = torch.tensor([6.0, 8.0]), torch.tensor([-24.0])
    optimizer.step(grad_multiplier=0.5)
    first = optimizer.last_step
    optimizer.step(known_norm=26.0)
    assert optimizer.last_step.tensor_norms is None
    assert [first.tensor_norms[param] for param in model] == [5.0, 0.0, 12.0] and first.grad_norm == 13.0
    (unclipped := AdamW(model)).step()
    assert unclipped.last_step.tensor_norms is None
