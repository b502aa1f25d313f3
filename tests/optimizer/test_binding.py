"""The optimizer never writes through a stale pointer, and PyTorch learns of every write."""

import gc
import weakref

import numpy as np
import pytest
import torch

import fusestep as fs
from fusestep.testing._floats import F32
from support.snapshots import refused


def assign(name, make):
    return lambda params: setattr(params["w"], name, make(params["w"]))


CHANGES = {
    "replaced": (np, lambda params: params.update(w=params["w"].copy())),
    "replaced by None": (np, lambda params: params.update(w=None)),
    "replaced by its transpose": (np, lambda params: params.update(w=params["w"].T)),
    "replaced by another dtype": (np, lambda params: params.update(w=params["w"].view(np.int32))),
    "swapped": (np, lambda params: params.update(b=params["w"], w=params["b"])),
    "removed": (np, lambda params: params.pop("w")),
    "resized": (np, lambda params: params["w"].resize((500, 500), refcheck=False)),
    "reshaped": (np, lambda params: params["w"].resize((16,), refcheck=False)),
    "made read-only": (np, lambda params: params["w"].setflags(write=False)),
    "given new data": (torch, assign("data", torch.clone)),
    "converted": (torch, assign("data", torch.Tensor.bfloat16)),
    "moved to shared memory": (torch, lambda params: params["w"].share_memory_()),
    "transposed in place": (torch, lambda params: params["w"].t_()),
    "grown": (torch, lambda params: params["w"].resize_(500, 500)),
    "freed": (torch, lambda params: params["w"].untyped_storage().resize_(0)),
    "storage shrunk": (torch, lambda params: params["w"].untyped_storage().resize_(8)),
}


def grads():
    return {"b": np.ones((4, 4), F32), "w": np.ones((4, 4), F32)}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_parameter_is_refused(change):
    library, apply = CHANGES[change]
    params = {key: library.ones((4, 4), dtype=library.float32) for key in "bw"}
    opt, bystander = fs.AdamW(params), params["b"]
    opt.step(grads())
    apply(params)
    for call in (lambda: opt.step(grads()), lambda: opt.set_master_weights(grads())):
        with refused(
            ValueError, "params", "'b'" if change == "swapped" else "'w'", unchanged=[opt, bystander]
        ):
            call()


@pytest.mark.parametrize("change", [lambda p: p.append(np.ones(2)), list.pop, list.reverse])
def test_a_changed_list_is_refused(change):
    params = [np.ones(2), np.ones(2)]
    opt = fs.AdamW(params)
    change(params)
    with refused(ValueError, "params", unchanged=[opt, params]):
        opt.step([np.ones(2), np.ones(2)])


def test_a_module_converted_after_binding_is_refused():
    layer = torch.nn.Linear(2, 2)
    opt = fs.AdamW(layer.parameters())
    layer.double()
    with refused(ValueError, "params[0]", "float64", unchanged=[opt, list(layer.parameters())]):
        opt.step([torch.ones_like(p) for p in layer.parameters()])


def test_the_same_memory_put_back_is_accepted():
    params = [original := np.ones(2, F32)]
    opt = fs.AdamW(params)
    params[0] = original.copy()
    with refused(ValueError, "params[0]"):
        opt.master_weights()
    params[0] = original.view()
    opt.step([np.ones(2, F32)])
    assert (original < 1).all()


def test_parameters_live_as_long_as_their_optimizer():
    params = [np.ones(2, F32)]
    opt, alive = fs.AdamW(params), weakref.ref(params[0])
    params.clear()
    gc.collect()
    assert alive() is not None
    del opt
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("kept_bytes", [0, 8])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[1:]], ids=["whole", "offset"])
def test_a_gradient_that_has_lost_its_storage_is_refused(kept_bytes, view):
    grad = torch.ones(5)[view]
    grad.untyped_storage().resize_(kept_bytes)
    with refused(ValueError, "grads[1]", "storage"):
        fs.global_norm([torch.ones(2), grad])


def test_backward_through_a_graph_from_before_the_step_raises(backend):
    p = torch.ones(3, requires_grad=True)
    loss = (p * p).sum()
    fs.AdamW([p], backend=backend).step([torch.ones(3)])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_parameter_without_a_gradient_can_still_be_differentiated_through(backend):
    stepped, idle = (torch.ones(3, requires_grad=True) for _ in range(2))
    loss = (idle * idle).sum()
    fs.AdamW([stepped, idle], backend=backend).step([torch.ones(3), None])
    loss.backward()
    assert idle.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("zero_grads", [False, True])
def test_a_step_advances_the_versions_of_exactly_its_outputs(zero_grads):
    dtypes = dict.fromkeys(("params", "cast_out"), torch.bfloat16) | {"residual": torch.int16}
    names = ("params", "grads", "m", "v", "v_max", "residual", "cast_out")
    tensors = {name: torch.ones(3, dtype=dtypes.get(name)) for name in names}
    fs.adamw_update(**tensors, step=1, zero_grads=zero_grads)
    assert [name for name, x in tensors.items() if not x._version] == ([] if zero_grads else ["grads"])


@pytest.mark.parametrize(
    "call",
    [
        lambda out, x: fs.accumulate([np.ones(3), out], [None, x]),
        lambda out, x: fs.clip_by_value_([out], fs.global_norm(x) / 9),
        lambda out, x: fs.clip_by_norm_([None, out], 0.1),
        lambda out, x: fs.clip_by_global_norm_({"w": out}, 0.1),
        lambda out, x: fs.cast(x, F32, out=out),
        lambda out, x: fs.AdamW(out).set_master_weights(x),
    ],
)
def test_every_other_write_advances_a_version_and_no_read_does(call):
    out, x = torch.ones(3), torch.ones(3)
    call(out, x)
    assert out._version > 0 and x._version == 0
