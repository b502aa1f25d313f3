"""The whole input of one AdamW step, and the front ends that can run it."""

import dataclasses
import itertools
from typing import Any

import numpy as np

import fusestep as fs
from fusestep.kernels.reference import arithmetic_dtype
from fusestep.testing import assert_guards_intact, assert_same_bits, place
from fusestep.testing._floats import BF16, F16, F32, values, wide
from fusestep.testing._layouts import DENSE

ARRAYS = ("param", "grad", "m", "v", "v_max", "master", "cast_out")


@dataclasses.dataclass
class Row:
    param: Any
    grad: Any
    m: Any
    v: Any
    v_max: Any = None
    master: Any = None  # int16 for a bfloat16 parameter, float32 for a float16 one
    cast_out: Any = None
    step: int = 1
    lr: float = 1e-3
    weight_decay: float = 0.01

    def arrays(self):
        return {name: getattr(self, name) for name in ARRAYS if getattr(self, name) is not None}


@dataclasses.dataclass
class Problem:
    rows: list[Row]
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    eps_style: str = "torch"
    clip_value: float | None = None
    clip_tensor_norm: float | None = None
    clip_global_norm: float | None = None
    skip_nonfinite: bool = False
    grad_multiplier: float = 1.0
    known_norm: float | None = None
    zero_grads: bool = False

    def column(self, name):
        return [getattr(row, name) for row in self.rows]

    def optional_column(self, name):
        return self.column(name) if any(x is not None for x in self.column(name)) else None

    def options(self, *, without=()):
        return {name: x for name, x in vars(self).items() if name not in ("rows", *without)}

    def map(self, convert):
        """The same problem over `convert(array)` of each array."""
        rows = [
            dataclasses.replace(row, **{name: convert(x) for name, x in row.arrays().items()})
            for row in self.rows
        ]
        return dataclasses.replace(self, rows=rows)

    def placed(self, choices=(DENSE,)):
        """A guarded copy, whose arrays take the layouts in turn."""
        turns = itertools.cycle(choices)
        return self.map(lambda x: place(x, next(turns)))

    def labelled_arrays(self):
        return {f"{name}[{i}]": x for i, row in enumerate(self.rows) for name, x in row.arrays().items()}


def make_row(rng, shape, dtype=F32, grad_dtype=None, *, flavours=None, amsgrad=False, cast_to=None, **rest):
    """Random arrays. `flavours` says what kind of values "param", "grad" and "state" get."""
    flavour, real = (flavours or {}).get, arithmetic_dtype(dtype)

    def moment():
        return values(rng, shape, real, flavour("state", "ordinary"))

    grad_dtype = dtype if grad_dtype is None else grad_dtype
    row = Row(
        values(rng, shape, dtype, flavour("param", "ordinary")),
        values(rng, shape, grad_dtype, flavour("grad", "ordinary"), within=real),
        moment(),
        np.array(abs(moment())),
        v_max=np.array(abs(moment())) if amsgrad else None,
        cast_out=None if cast_to is None else values(rng, shape, cast_to),
        **rest,
    )
    if dtype == BF16:
        row.master = np.array(rng.integers(-(2**15), 2**15, shape), np.int16)
    elif dtype == F16:
        # Some of these round to their weight, and the rest are stale, as after an edit.
        row.master = np.array(wide(row.param) * (1 + rng.uniform(-1, 1, shape) * 2**-11), F32)
    return row


def run_function(problem, backend=None):
    """Steps the problem in place through `adamw_update`."""
    return fs.adamw_update(
        *map(problem.column, ("param", "grad", "m", "v")),
        **{name: problem.column(name) for name in ("step", "lr", "weight_decay")},
        v_max=problem.optional_column("v_max"),
        residual=problem.optional_column("master"),
        cast_out=problem.optional_column("cast_out"),
        backend=backend,
        **problem.options(),
    )


def _state_entries(problem):
    for i, row in enumerate(problem.rows):
        master = "residual" if row.param.dtype == BF16 else "master"
        for key, x in {"m": row.m, "v": row.v, "v_max": row.v_max, master: row.master}.items():
            if x is not None:
                yield f"{key}/{i}", x


def run_optimizer(problem, backend=None):
    """Likewise through `AdamW`, which has no `cast_out` or `zero_grads`. `step` is advanced too."""
    opt = fs.AdamW(
        problem.column("param"),
        lr=1.0,
        lr_scale=problem.column("lr"),
        weight_decay=problem.column("weight_decay"),
        amsgrad=problem.optional_column("v_max") is not None,
        backend=backend,
        **problem.options(without=("grad_multiplier", "known_norm", "zero_grads")),
    )
    counts = {f"step/{i}": np.int64(row.step - 1) for i, row in enumerate(problem.rows)}
    opt.load_state_dict(opt.state_dict() | dict(_state_entries(problem)) | counts)
    result = opt.step(
        problem.column("grad"), grad_multiplier=problem.grad_multiplier, known_norm=problem.known_norm
    )
    state = opt.state_dict()
    for key, x in _state_entries(problem):
        x[...] = state[key]
    for i, row in enumerate(problem.rows):
        row.step = int(state[f"step/{i}"]) + 1
    return result


def assert_same_problem(actual, expected):
    for (label, x), y in zip(
        actual.labelled_arrays().items(), expected.labelled_arrays().values(), strict=True
    ):
        assert_same_bits(x, y, label)


def assert_all_guards_intact(problem):
    for label, x in problem.labelled_arrays().items():
        assert_guards_intact(x, label)
