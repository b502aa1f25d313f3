"""Bad input gets an error that names the argument, the tensor and the cause, and nothing is written."""

import numpy as np
import pytest
import torch

import fusestep as fs
from fusestep.testing._floats import BF16, F16, F32, F64
from support.producers import Exporter
from support.snapshots import refused

SHAPE = (2, 3)


def pair(dtype=F32):
    """The good tensor comes first, and is PyTorch's, so that an early write or version change shows."""
    return {"a": torch.ones(SHAPE, dtype=getattr(torch, dtype.name)), "b": np.ones(SHAPE, dtype)}


def step_arguments():
    tensors = {name: pair() for name in ("params", "grads", "m", "v", "v_max")}
    return tensors | {"cast_out": pair(BF16), "step": 1}


def read_only(x):
    x.flags.writeable = False
    return x


class OnTheGpu(Exporter):
    def __dlpack_device__(self):
        return 2, 0


UNREADABLE = {
    "integers": (lambda: np.ones(SHAPE, np.int32), TypeError, "int32"),
    "int16": (lambda: np.ones(SHAPE, np.int16), TypeError, "int16"),
    "complex": (lambda: np.ones(SHAPE, np.complex64), TypeError, "complex64"),
    "objects": (lambda: np.ones(SHAPE, object), TypeError, "object"),
    "list": (lambda: [[1.0] * 3] * 2, TypeError, "must be a"),  # it is a tree of floats
    "number": (lambda: 1.0, TypeError, "float"),
    "byte order": (lambda: np.ones(SHAPE, F32.newbyteorder()), ValueError, "byte order"),
    "masked": (lambda: np.ma.ones(SHAPE, F32), TypeError, "masked"),
    "negative bit": (lambda: torch.ones(SHAPE, dtype=torch.complex64).conj().imag, ValueError, "negative"),
    "torch integers": (lambda: torch.ones(SHAPE, dtype=torch.int64), TypeError, "int64"),
    "torch float8": (lambda: torch.ones(SHAPE).to(torch.float8_e5m2), TypeError, "float8"),
    "meta device": (lambda: torch.ones(SHAPE, device="meta"), ValueError, "meta"),
    "compressed rows": (lambda: torch.ones(SHAPE).to_sparse_csr(), TypeError, "sparse_csr"),
    "dlpack integers": (lambda: Exporter(np.ones(SHAPE, np.uint8)), TypeError, "uint8"),
    "dlpack device": (lambda: OnTheGpu(np.ones(SHAPE, F32)), ValueError, "cuda"),
}
pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
UNWRITABLE = {
    "read-only": (lambda dtype: read_only(np.ones(SHAPE, dtype)), "read-only"),
    "broadcast": (
        lambda dtype: np.ndarray(SHAPE, dtype, np.ones(3, dtype), 0, (0, dtype.itemsize)),
        "itself",
    ),
    "expanded": (lambda dtype: torch.ones(3, dtype=getattr(torch, dtype.name)).expand(SHAPE), "itself"),
    "windows": (
        lambda dtype: np.ndarray(SHAPE, dtype, np.ones(4, dtype), 0, (dtype.itemsize,) * 2),
        "itself",
    ),
    "half elements": (lambda dtype: np.ndarray(SHAPE, dtype, np.ones(16, dtype), 0, (16, 1)), "itself"),
}


@pytest.mark.parametrize("argument", ["params", "grads", "m", "v", "v_max", "cast_out"])
@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_step_refuses_an_array_it_cannot_read(argument, kind):
    (make, error, cause), arguments = UNREADABLE[kind], step_arguments()
    arguments[argument]["b"] = make()
    with refused(error, f"{argument}['b']", cause, unchanged=arguments):
        fs.adamw_update(**arguments)


@pytest.mark.parametrize("kind", UNREADABLE)
def test_everything_else_refuses_an_array_it_cannot_read(kind):
    (make, error, cause), good = UNREADABLE[kind], pair()
    bad, opt = pair() | {"b": make()}, fs.AdamW(good)
    for label, call in [
        ("grads['b']", lambda: fs.global_norm(bad)),
        ("grads['b']", lambda: fs.accumulate(good, bad)),
        ("sums['b']", lambda: fs.accumulate(bad, good)),
        ("grads['b']", lambda: fs.clip_by_value_(bad, 0.1)),
        ("grads['b']", lambda: fs.clip_by_norm_(bad, 0.1)),
        ("grads['b']", lambda: fs.clip_by_global_norm_(bad, 0.1)),
        ("x ", lambda: fs.cast(bad["b"], F32, out=good["a"])),
        ("out ", lambda: fs.cast(good["a"], F32, out=bad["b"])),
        ("params['b']", lambda: fs.AdamW(bad)),
        ("grads['b']", lambda: opt.step(bad)),
        ("grads['b']", lambda: opt.accumulate(bad)),
        ("values['b']", lambda: opt.set_master_weights(bad)),
    ]:
        with refused(error, label, cause, unchanged=[good, bad, opt]):
            call()


@pytest.mark.parametrize("argument", ["params", "grads", "m", "v", "v_max", "cast_out"])
@pytest.mark.parametrize("kind", UNWRITABLE)
def test_a_step_refuses_an_output_it_cannot_write(argument, kind):
    (make, cause), arguments = UNWRITABLE[kind], step_arguments()
    arguments[argument]["b"] = make(arguments[argument]["b"].dtype)
    with refused(ValueError, f"{argument}['b']", cause, unchanged=arguments):
        fs.adamw_update(**arguments, zero_grads=True)


@pytest.mark.parametrize("kind", UNWRITABLE)
def test_everything_else_refuses_an_output_it_cannot_write(backend, kind):
    make, cause = UNWRITABLE[kind]
    bad = pair() | {"b": make(F32)}
    for label, call in [
        ("sums['b']", lambda: fs.accumulate(bad, pair(), backend=backend)),
        ("grads['b']", lambda: fs.clip_by_value_(bad, 0.1, backend=backend)),
        ("grads['b']", lambda: fs.clip_by_global_norm_(bad, 0.1, backend=backend)),
        ("out ", lambda: fs.cast(np.zeros(SHAPE), F32, out=bad["b"], backend=backend)),
        ("params['b']", lambda: fs.AdamW(bad, backend=backend)),
    ]:
        with refused(ValueError, label, cause, unchanged=bad):
            call()


@pytest.mark.parametrize(
    ("first", "second"), [("params", "grads"), ("m", "v"), ("v", "v_max"), ("params", "m"), ("grads", "v")]
)
def test_arguments_that_share_one_element_are_refused(backend, first, second):
    arguments, memory = step_arguments(), np.ones(11, F32)
    arguments[first]["a"], arguments[second]["b"] = memory[:6].reshape(SHAPE), memory[5:].reshape(SHAPE)
    with refused(ValueError, f"{first}['a']", f"{second}['b']", "overlap", unchanged=arguments):
        fs.adamw_update(**arguments, backend=backend)


@pytest.mark.parametrize("alias", [lambda w: w, np.transpose, np.flip, torch.from_numpy, lambda w: w[1, 1:]])
def test_a_tied_weight_listed_twice_is_refused(alias):
    w = np.ones(SHAPE, F32)
    with refused(ValueError, "params[0]", "params[2]", "overlap", unchanged=w):
        fs.AdamW([w, np.ones(2, F32), alias(w)])
    with refused(ValueError, "grads[0]", "grads[1]", "overlap", unchanged=w):
        fs.clip_by_global_norm_([w, alias(w)], 0.1)


def test_an_output_that_is_also_the_input_is_refused():
    x = np.ones(4, F32)
    opt = fs.AdamW(x)
    for call in (lambda: fs.accumulate(x, x), lambda: fs.cast(x, F32, out=x[::-1]), lambda: opt.step(x)):
        with refused(ValueError, "overlap", unchanged=[x, opt]):
            call()


@pytest.mark.parametrize("argument", ["grads", "m", "v", "v_max", "cast_out"])
@pytest.mark.parametrize("shape", [(3, 2), (6,), (1, 2, 3), (1, 3), ()], ids=str)
def test_unequal_shapes_are_refused(argument, shape):
    arguments = step_arguments()
    arguments[argument]["b"] = np.ones(shape, arguments[argument]["b"].dtype)
    with refused(ValueError, f"{argument}['b']", str(shape), str(SHAPE), unchanged=arguments):
        fs.adamw_update(**arguments)


@pytest.mark.parametrize("method", ["step", "accumulate", "set_master_weights"])
@pytest.mark.parametrize(
    ("given", "error", "fragments"),
    [
        (lambda: {"a": pair()["a"]}, ValueError, ["lacks 'b'"]),
        (lambda: pair() | {"c": None}, ValueError, ["'c'"]),
        (lambda: {"a": pair()["a"], "c": pair()["b"]}, ValueError, ["'b'", "'c'"]),
        (lambda: list(pair().values()), TypeError, ["dict"]),
        (lambda: pair() | {"b": np.ones(6, F32)}, ValueError, ["['b']", "(6,)", str(SHAPE)]),
    ],
)
def test_the_optimizer_refuses_another_structure(method, given, error, fragments):
    opt = fs.AdamW(params := pair())
    size = opt.state_nbytes
    with refused(error, *fragments, unchanged=[opt, params]):
        getattr(opt, method)(given())
    assert opt.state_nbytes == size


@pytest.mark.parametrize("argument", ["grads", "m", "v", "v_max", "cast_out", "step", "lr", "weight_decay"])
@pytest.mark.parametrize("count", [1, 3])
def test_unequal_counts_are_refused(argument, count):
    arguments = {name: list(x.values()) for name, x in step_arguments().items() if name != "step"}
    arguments |= {"step": [1, 1], "lr": [1, 1], "weight_decay": [0, 0]}
    arguments[argument] = [arguments[argument][0]] * count
    with refused(ValueError, argument, str(count), "params", "2", unchanged=arguments):
        fs.adamw_update(**arguments)


@pytest.mark.parametrize(
    ("changes", "fragments"),
    [
        ({"m": np.ones(SHAPE, BF16)}, ["m['b']", "bfloat16", "float32"]),
        ({"v": np.ones(SHAPE, F64)}, ["v['b']", "float64", "float32"]),
        ({"params": np.ones(SHAPE, F64)}, ["m['b']", "float32", "float64"]),
        ({"cast_out": np.ones(SHAPE, F32)}, ["cast_out['b']", "float32"]),
        ({"params": np.ones(SHAPE, BF16)}, ["params['b']", "residual"]),
        ({"params": np.ones(SHAPE, BF16), "residual": np.ones(SHAPE, F16)}, ["residual['b']", "int16"]),
        ({"params": np.ones(SHAPE, F16)}, ["params['b']", "float16"]),
        ({"params": np.ones(SHAPE, F16), "residual": np.ones(SHAPE, F32)}, ["params['b']", "float16"]),
        ({"residual": np.ones(SHAPE, np.int16)}, ["residual['b']", "float32"]),
        *[({name: None}, [f"{name}['b']", "None"]) for name in ("params", "m", "v", "v_max")],
    ],
)
def test_a_dtype_that_does_not_fit_its_role_is_refused(changes, fragments):
    arguments = step_arguments()
    for name, x in changes.items():
        arguments.setdefault(name, {"a": None})["b"] = x
    with refused(TypeError, *fragments, unchanged=arguments):
        fs.adamw_update(**arguments)


@pytest.mark.parametrize(
    ("call", "error", "fragments"),
    [
        (lambda x: fs.AdamW([]), ValueError, ["params", "empty"]),
        (lambda x: fs.AdamW(None), TypeError, ["params"]),
        (lambda x: fs.AdamW([x, None]), TypeError, ["params[1]"]),
        (lambda x: fs.AdamW({x}), TypeError, ["params", "set"]),
        (lambda x: fs.AdamW({0: x}), TypeError, ["params", "string"]),
        (lambda x: fs.AdamW({"layer": {1.5: x}}), TypeError, ["params", "keys", "1.5"]),
        (lambda x: fs.AdamW([("w", x)]), TypeError, ["params[0][0]", "str", "named_parameters"]),
        (lambda x: fs.AdamW([x]).step({"w": x}), TypeError, ["grads", "dict"]),
        (lambda x: fs.global_norm("abc"), TypeError, ["grads", "str"]),
        (lambda x: fs.accumulate(np.ones(3, BF16), x), TypeError, ["sums", "bfloat16"]),
        (lambda x: fs.accumulate([x, None], [None, None]), TypeError, ["sums[1]"]),
        (lambda x: fs.cast(x, F16), TypeError, ["out"]),
        (lambda x: fs.cast(np.ones(3), F16, out=x), TypeError, ["out", "float32", "float16"]),
        (lambda x: fs.cast(np.ones(4), F32, out=x), ValueError, ["out", "(3,)", "(4,)"]),
        (lambda x: fs.cast(None, F32, out=x), TypeError, ["x", "None"]),
        *[
            (lambda x, dtype=dtype: fs.cast(np.ones(3), dtype), TypeError, ["dtype"])
            for dtype in (np.int16, np.int32, None, "real", F32.newbyteorder(), torch.int8, "f4,(", (F32, -1))
        ],
    ],
)
def test_a_malformed_call_is_refused(call, error, fragments):
    x = torch.ones(3)
    with refused(error, *fragments, unchanged=x):
        call(x)
