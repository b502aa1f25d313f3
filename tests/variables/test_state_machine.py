"""Any sequence of reads, writes and scopes, beside a plain NumPy array that is written entry by entry."""

import contextlib
import operator
import pickle

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import fusestep as fs
from fusestep.testing import assert_same_bits
from fusestep.testing._floats import BF16, F32, F64, FLOATS, values

I32 = np.dtype(np.int32)
SEEDS = st.integers(0, 2**32 - 1)


def _truncated_quotient(a, b):
    return a / b if a.dtype != I32 else np.trunc(a / b).astype(I32)


COMBINE = {
    "update": lambda old, new: new,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _truncated_quotient,
    "min": lambda old, new: np.where(new < old, new, old),
    "max": lambda old, new: np.where(new > old, new, old),
}
OPERATORS = [
    getattr(operator, name)
    for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne"]
]


def rounded(array, dtype):
    """ml_dtypes narrows float64 through float32; rounding to odd on the way makes that one rounding."""
    array = np.asarray(array)
    if array.dtype == F64 and dtype == BF16:
        near = array.astype(F32)
        toward = np.where(array > near, np.inf, -np.inf).astype(F32)
        array = np.where((near != array) & (near.view(np.uint32) % 2 == 0), np.nextafter(near, toward), near)
    return array.astype(dtype)


class Variables(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        self.cleanup.enter_context(np.errstate(all="ignore"))
        self.scopes, self.snapshots = [], []

    def teardown(self):
        while self.scopes:
            self.leave_scope()
        self.cleanup.close()

    @initialize(
        dtype=st.sampled_from([*FLOATS, I32]),
        shape=arrays.array_shapes(min_dims=1, max_dims=3, max_side=4),
        wrapped=st.sampled_from([True, True, False]),
        seed=SEEDS,
    )
    def create(self, dtype, shape, wrapped, seed):
        self.dtype, self.wrapped = dtype, wrapped and dtype != I32
        self.model = self.numbers(seed, shape, dtype)
        self.inner = fs.Variable(self.model)
        self.variable = fs.create_autocast_variable(self.inner) if self.wrapped else self.inner

    def numbers(self, seed, shape, dtype):
        rng = np.random.default_rng(seed)
        if self.dtype == I32:
            return np.array(rng.integers(-9, 10, shape), I32)
        return values(rng, shape, dtype, rng.choice(["ordinary", "ordinary", "edges", "non-finite"]))

    @property
    def read_dtype(self):
        dtype = self.scopes[-1][0] if self.scopes and self.wrapped else None
        return self.dtype if dtype is None or dtype == I32 else dtype

    def check_read(self, actual, stored):
        assert_same_bits(actual, expected := rounded(stored, self.read_dtype))
        self.snapshots.append((actual, expected))

    def would_round(self, value):
        return value.dtype == self.read_dtype != self.dtype and value.itemsize <= self.dtype.itemsize

    def coordinates(self, seed, depth, wrong):
        rng = np.random.default_rng(seed)
        leading = self.model.shape[:depth]
        coordinates = rng.integers(0, leading, (*rng.integers(0, 4, rng.integers(0, 3)), depth))
        if wrong and coordinates.size:
            coordinates.flat[-1] = rng.choice([-1, leading[-1]])
        return coordinates, bool(wrong and coordinates.size)

    @rule(dtype=st.sampled_from([*FLOATS, I32, None]))
    def enter_scope(self, dtype):
        scope = fs.enable_auto_cast_variables(dtype)
        scope.__enter__()
        self.scopes.append((dtype, scope))

    @precondition(lambda self: self.scopes)
    @rule()
    def reenter_the_outermost_scope(self):
        self.scopes[0][1].__enter__()
        self.scopes.append(self.scopes[0])

    @precondition(lambda self: self.scopes)
    @rule()
    def leave_scope(self):
        self.scopes.pop()[1].__exit__(None, None, None)

    @rule(
        read=st.sampled_from(
            [fs.Variable.value, fs.Variable.read_value, np.asarray, lambda v: np.stack(list(v))]
        )
    )
    def read(self, read):
        self.check_read(read(self.variable), self.model)

    @rule(data=st.data())
    def index(self, data):
        key = data.draw(arrays.basic_indices(self.model.shape, allow_newaxis=True))
        self.check_read(self.variable[key], self.model[key])

    @rule(seed=SEEDS, depth=st.integers(1, 3), wrong=st.sampled_from([False, False, True]))
    def gather(self, seed, depth, wrong):
        depth = min(depth, self.model.ndim)
        coordinates, wrong = self.coordinates(seed, depth, wrong)
        with pytest.raises(IndexError) if wrong else contextlib.nullcontext():
            actual = (
                self.variable.sparse_read(coordinates[..., 0])
                if depth == 1
                else self.variable.gather_nd(coordinates)
            )
        if not wrong:
            self.check_read(actual, self.model[tuple(np.moveaxis(coordinates, -1, 0))])

    @rule(
        function=st.sampled_from(OPERATORS),
        dtype=st.sampled_from(FLOATS),
        reflected=st.booleans(),
        seed=SEEDS,
    )
    def operate(self, function, dtype, reflected, seed):
        other, order = self.numbers(seed, self.model.shape[-1:], dtype), -1 if reflected else 1
        expected = function(*[rounded(x, self.read_dtype) for x in (self.model, other)][::order])
        assert_same_bits(function(*[self.variable, other][::order]), expected)

    @rule(op=st.sampled_from(["update", "add", "sub"]), dtype=st.sampled_from(FLOATS), seed=SEEDS)
    def assign(self, op, dtype, seed):
        method = getattr(self.variable, f"assign_{op}".removesuffix("_update"))
        value = self.numbers(seed, self.model.shape, dtype)
        with pytest.raises(ValueError, match=r"shape|would round"):
            method(value[None])
        if self.would_round(value):
            with pytest.raises(ValueError, match="would round"):
                method(value)
        else:
            self.variable = method(value)
            self.model = COMBINE[op](self.model, rounded(value, self.dtype))

    @rule(
        op=st.sampled_from(list(COMBINE)),
        dtype=st.sampled_from(FLOATS),
        depth=st.integers(1, 3),
        scalar=st.booleans(),
        wrong=st.sampled_from([False, False, False, True]),
        seed=SEEDS,
    )
    def scatter(self, op, dtype, depth, scalar, wrong, seed):
        depth = min(depth, self.model.ndim) if op in ("update", "add", "sub") else 1
        coordinates, wrong = self.coordinates(seed, depth, wrong)
        shape = coordinates.shape[:-1] + self.model.shape[depth:]
        given = self.numbers(seed + 1, () if scalar and depth == 1 else shape, dtype)
        updates = np.broadcast_to(rounded(given, self.dtype), shape)
        invalid = wrong or self.would_round(given) or (op == "div" and (updates == 0).any())
        with pytest.raises((IndexError, ValueError)) if invalid else contextlib.nullcontext():
            if depth == 1:
                getattr(self.variable, f"scatter_{op}")(fs.IndexedSlices(given, coordinates[..., 0]))
            else:
                getattr(self.variable, f"scatter_nd_{op}")(coordinates, given)
        for entry in () if invalid else np.ndindex(coordinates.shape[:-1]):
            place = tuple(coordinates[entry])
            self.model[place] = COMBINE[op](self.model[place], updates[entry])

    @rule()
    def spoil_a_snapshot(self):
        for snapshot in (self.variable.value(), self.variable.numpy(), self.variable[:1], +self.variable):
            snapshot[...] = 7

    @rule()
    def pickle_and_go_on(self):
        self.variable, self.inner = pickle.loads(pickle.dumps((self.variable, self.inner)))

    @invariant()
    def the_storage_is_the_model(self):
        assert self.variable.dtype == self.dtype
        assert_same_bits(self.variable.numpy(), self.model)
        assert_same_bits(self.inner.value(), self.model)

    @invariant()
    def snapshots_never_change(self):
        for snapshot, expected in self.snapshots:
            assert_same_bits(snapshot, expected)


TestVariables = Variables.TestCase
TestVariables.settings = settings(stateful_step_count=25)
