"""step_in_backward, in one process."""

import copy
import gc
import itertools
import math
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fusestep.torch import AdamW
from pytorch.backward.networks import Network, backward, in_mode, optimizer_for, train
from pytorch.oracle import assert_refused, contents
from support.interrupts import interrupt_at

MODE = "step_in_backward"


def counts(optimizer, model):
    return [int(optimizer.state.get(param, {}).get("step", 0)) for param in model.parameters()]


def test_tensors_move_during_backward_and_step_only_reports():
    (model, optimizer, _), ordinary = in_mode(MODE), train(*in_mode(None)[:2], [0])
    backward(model, 0)
    assert contents(optimizer) == contents(ordinary) and optimizer.last_step is None
    optimizer.zero_grad()
    model.zero_grad()
    optimizer.step()
    assert contents(optimizer) == contents(ordinary) and optimizer.last_step.grad_norm > 0


def test_a_second_gradient_raises_before_it_is_written():
    model, optimizer, _ = in_mode(MODE)
    backward(model, 0)
    loss = model.first.bias.sum()
    assert_refused(optimizer, loss.backward, RuntimeError, "first.bias", "second gradient")
    model.first.bias.grad, model.rare.bias.grad = torch.ones(40), torch.ones(40)
    assert_refused(optimizer, optimizer.step, RuntimeError, "first.bias", "second gradient")
    model.zero_grad()
    optimizer.step()
    assert contents(train(model, optimizer, [1])) == contents(train(*in_mode(None)[:2], [0, 1]))


def test_reentrant_checkpointing_of_a_shared_weight_raises():
    model = Network(reentrant=True)
    optimizer = optimizer_for(model)
    optimizer.step_in_backward(model)
    with pytest.raises(RuntimeError, match=r"shared.*use_reentrant=False"):
        backward(model, 0)


@pytest.mark.parametrize("arguments", [{"grad_multiplier": 0.5}, {"known_norm": 1.0}])
def test_arguments_that_come_too_late_raise(arguments):
    _, optimizer, _ = in_mode(MODE)
    assert_refused(optimizer, lambda: optimizer.step(**arguments), ValueError, *arguments)


def test_a_finite_global_clip_raises_even_when_it_is_set_later():
    with pytest.raises(ValueError, match="clip_tensor_norm"):
        in_mode(MODE, clip_global_norm=1.0)
    model, optimizer, _ = in_mode(MODE)
    train(model, optimizer, [0])
    for group in optimizer.param_groups:
        group["clip_global_norm"] = 1.0
    assert_refused(optimizer, lambda: backward(model, 0), ValueError, "clip_global_norm")


@pytest.mark.parametrize(
    "options", [{}, {"clip_tensor_norm": 1.0}, {"clip_value": 1.0, "skip_nonfinite": True}]
)
def test_a_gradient_that_is_not_finite_skips_its_own_tensor(options):
    model = torch.nn.ParameterList([torch.ones(1), torch.ones(1)])
    optimizer = AdamW(model, **options or {"clip_global_norm": math.inf})
    optimizer.step_in_backward(model)
    torch.autograd.backward(list(model), [torch.tensor([math.nan]), torch.tensor([2.0])])
    optimizer.step()
    assert counts(optimizer, model) == [0, 1] and model[0] == 1 and model[1] < 1
    step = optimizer.last_step
    assert not step.skipped and optimizer.skipped_steps == 0
    if "skip_nonfinite" not in options:
        assert not math.isfinite(step.tensor_norms[model[0]]) and step.tensor_norms[model[1]] == 2
        assert not math.isfinite(step.grad_norm)


def test_after_an_exception_in_backward_tensor_norms_tells_which_tensors_moved():
    model, optimizer, _ = in_mode(MODE)
    with model.first.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        backward(model, 0)
    optimizer.step()
    moved = [norm > 0 for norm in optimizer.last_step.tensor_norms.values()]
    assert moved == counts(optimizer, model) and not moved[0] and moved[4]
    assert counts(train(model, optimizer, [0]), model)[:5:4] == [1, 2]


@pytest.mark.parametrize("steps", [0, 1])
def test_after_an_interrupt_each_tensor_has_taken_one_whole_step_or_none(steps):
    def after(steps):
        model = torch.nn.ParameterList([torch.ones(2, dtype=torch.bfloat16)])
        (optimizer := AdamW(model, clip_tensor_norm=1.0)).step_in_backward(model)
        for _ in range(steps):
            model[0].sum().backward()
            optimizer.step()
        return model, optimizer

    outcomes = [contents(after(steps + more)[1]) for more in (1, 2)]
    for position in itertools.count():
        model, optimizer = after(steps)
        with interrupt_at(position, "torch") as place:
            model[0].sum().backward()
        if not place:
            break
        optimizer.step()
        model[0].sum().backward()
        assert contents(optimizer) in outcomes, place
    assert position > 0


def two_layers(use, reentrant, checkpoint=checkpoint):
    """The first layer is checkpointed, and multiplies its result by `use(the second's weight)`."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(first := torch.nn.Linear(4, 4), last := torch.nn.Linear(4, 4))
    x = torch.ones(4, 4, requires_grad=True)
    hidden = checkpoint(lambda x: (first(x) * use(last.weight)).tanh(), x, use_reentrant=reentrant)
    return model, AdamW(model.parameters(), clip_value=1), last(hidden).sum()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda w: w.detach(),
        lambda w: w.data,
        torch.no_grad()(lambda w: w * 2),
        copy.deepcopy,
    ],
    ids=["detach", "data", "no_grad", "deepcopy"],
)
def test_a_recomputation_with_a_weight_that_has_moved_raises(use, reentrant):
    model, optimizer, loss = two_layers(use, reentrant)
    optimizer.step_in_backward(model)
    with pytest.raises(RuntimeError, match=r"recomputed.*accumulate_in_backward"):
        loss.backward()
    optimizer.step()
    assert model[0].weight not in optimizer.state
    assert all(type(param) is torch.nn.Parameter for param in model.parameters())


class OwnCheckpoint(torch.autograd.Function):
    """As DeepSpeed and Megatron have."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x.detach().requires_grad_()
        return layer(x)

    @staticmethod
    @torch.enable_grad()
    def backward(ctx, grad):
        ctx.layer(ctx.x).backward(grad)
        return None, ctx.x.grad


def test_another_library_s_recomputation_with_its_own_class_of_parameter_raises():
    class Tagged(torch.nn.Parameter):
        pass

    model, optimizer, loss = two_layers(torch.detach, True, lambda f, x, **_: OwnCheckpoint.apply(f, x))
    model[1].weight.__class__ = Tagged
    optimizer.step_in_backward(model)
    with pytest.raises(RuntimeError, match="recomputed"):
        loss.backward()
    optimizer.step()
    assert type(model[1].weight) is Tagged


class Doubled(torch.nn.Parameter):
    """A class with an operation of its own, which it applies only to tensors of exactly that class."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        return 2 * result if func is torch.sum and type(args[0]) is Doubled else result


def test_a_class_with_operations_of_its_own_keeps_them_and_is_checked_too():
    model, optimizer, loss = two_layers(torch.detach, False)
    model[1].weight.__class__ = Doubled
    optimizer.step_in_backward(model)
    with pytest.raises(RuntimeError, match="recomputed"):
        loss.backward()
    assert torch.sum(model[1].weight) == 2 * model[1].weight.sum()
    optimizer.step()
    assert type(model[1].weight) is Doubled


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("made_in_step", [0, 2])
@pytest.mark.parametrize(
    "make_alias",
    [torch.detach, lambda w: w.data[1], lambda w: torch.nn.Parameter(w.detach(), requires_grad=False)],
    ids=["detach", "row", "frozen"],
)
def test_a_recomputation_with_an_alias_from_outside_raises(make_alias, made_in_step, reentrant):
    model = torch.nn.Sequential(first := torch.nn.Linear(4, 4), last := torch.nn.Linear(4, 4))
    optimizer = AdamW(model.parameters(), clip_value=1)
    optimizer.step_in_backward(model)
    x, alias = torch.ones(4, 4, requires_grad=True), last.weight.detach()
    for _ in range(made_in_step):
        model(x).sum().backward()
        optimizer.step()
    kind = type(alias := make_alias(last.weight))  # the storage has as many users as before
    loss = last(checkpoint(lambda x: (first(x) * alias).tanh(), x, use_reentrant=reentrant)).sum()
    with pytest.raises(RuntimeError, match="recomputed"):
        loss.backward()
    optimizer.step()
    assert type(alias) is kind


@pytest.mark.parametrize("use", [torch.matmul, torch.nn.functional.linear])
def test_a_moved_weight_that_was_saved_through_its_data_raises(use):
    model = torch.nn.Sequential(first := torch.nn.Linear(4, 4), last := torch.nn.Linear(4, 4))
    optimizer = AdamW(model.parameters(), clip_value=1)
    optimizer.step_in_backward(model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        last(use(first(torch.ones(4, 4)), last.weight.data)).sum().backward()


def test_a_loss_whose_class_would_hide_the_reads_is_refused_and_the_cure_works():
    class Tagged(torch.Tensor):
        pass

    model, optimizer, loss = two_layers(torch.ones_like, False)
    optimizer.step_in_backward(model)
    with pytest.raises(RuntimeError, match="as_subclass"):
        (loss := loss.as_subclass(Tagged)).backward(retain_graph=True)
    assert not optimizer.state
    loss.as_subclass(torch.Tensor).backward()
    assert counts(optimizer, model) == [1] * 4


def test_a_read_that_is_under_way_as_the_step_closes_leaves_no_mark():
    model, optimizer, loss = two_layers(torch.ones_like, False)
    optimizer.step_in_backward(model)
    loss.backward()
    weight = model[1].weight
    type(weight).__torch_function__(lambda _: optimizer.step(), (), (weight,))
    assert type(weight) is torch.nn.Parameter


def test_neighbours_in_one_buffer_may_be_recomputed_and_a_held_state_dict_is_looked_for_once(monkeypatch):
    def run(in_backward):
        flat = torch.linspace(-1, 1, 48)
        first, constant, last = flat.view(3, 4, 4).unbind()
        model = torch.nn.ParameterList([first, last])
        optimizer, held = AdamW(model, clip_value=1), model.state_dict()
        in_backward and optimizer.step_in_backward(model)
        for _ in range(3):
            hidden = checkpoint(lambda: (model[0] @ constant).tanh(), use_reentrant=False)
            (hidden @ model[1]).sum().backward()
            copies = [copy.deepcopy(held), pickle.loads(pickle.dumps(held))]
            assert all(type(tensor) is torch.Tensor for each in copies for tensor in each.values())
            optimizer.step()
            optimizer.zero_grad()
        return contents([optimizer, held])

    searches, get_objects = [], gc.get_objects
    monkeypatch.setattr(gc, "get_objects", lambda: searches.append(1) or get_objects())
    assert run(True) == run(False) and len(searches) == 1


def test_a_model_compiles_whole_between_backward_and_step():
    model, optimizer, loss = two_layers(torch.ones_like, False)
    optimizer.step_in_backward(model)
    loss.backward()
    x = torch.ones(4)
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_form_of_a_moved_weight_may_be_read_and_hooks_may_read_its_values(reentrant):
    def use(weight):
        return weight.new_ones(weight.shape).to(weight) + torch.zeros_like(weight)

    (model, optimizer, loss), (_, ordinary, same_loss) = (two_layers(use, reentrant) for _ in range(2))
    optimizer.step_in_backward(model)
    seen = []
    model[0].weight.register_post_accumulate_grad_hook(lambda _: seen.append(model[1].weight.clone()))
    loss.backward(), same_loss.backward()
    optimizer.step(), ordinary.step()
    assert contents(optimizer) == contents(ordinary) and torch.equal(seen[0], model[1].weight)


@pytest.mark.parametrize("ending", ["copy", "remove", "drop"])
def test_an_open_step_leaves_no_parameter_in_another_class(ending):
    model, optimizer, handle = in_mode(MODE)
    backward(model, 0)
    if ending == "copy":
        model = copy.deepcopy(model)
    elif ending == "remove":
        handle.remove()
    else:
        del optimizer
        gc.collect()
    assert all(type(param) is torch.nn.Parameter for param in model.parameters())
