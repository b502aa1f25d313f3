"""Saving and resuming AdamWeightDecay, and what an interrupt leaves."""

import itertools
import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import fusestep as fs
from fusestep.testing._floats import BF16, F32, FLOATS, values
from support.interrupts import interrupt_at
from support.snapshots import refused, snapshot


def model(seed):
    rng = np.random.default_rng(seed)
    trained = [fs.Variable(values(rng, (3, 2), dtype), name="bias") for dtype in FLOATS]
    others = [seed, seed > 0, [seed * 1j], np.full((2, 0), seed, np.uint8), np.array(seed, BF16)]
    return [*trained, *map(fs.Variable, others)]


def train(optimizer, variables, steps):
    for _ in range(steps):
        rng = np.random.default_rng(int(optimizer.iterations))
        optimizer.apply_gradients([(values(rng, (3, 2), F32), v) for v in variables[: len(FLOATS)]])
    return optimizer


def make_optimizer(**options):
    return fs.create_optimizer(1e-2, 20, 2, **{"amsgrad": True, **options})


def state(optimizer, variables):
    slots = [slots for v in variables if (slots := optimizer._slots.get(v._unwrapped))]
    return [variables, optimizer.iterations, slots]


@pytest.fixture
def path(tmp_path):
    variables = model(0)
    train(make_optimizer(), variables, 3).save(path := tmp_path / "checkpoint", variables)
    return path


@pytest.mark.parametrize("steps_before_loading", [0, 5])
def test_training_resumes_bit_for_bit(path, steps_before_loading):
    straight, variables = model(0), model(1)
    expected = state(train(make_optimizer(), straight, 8), straight)
    optimizer = fs.AdamWeightDecay.from_config(json.loads(json.dumps(make_optimizer().get_config())))
    iterations = train(optimizer, variables, steps_before_loading).iterations
    with fs.enable_auto_cast_variables(BF16):
        optimizer.load(path, [fs.AutoCastVariable(variables[0]), *variables[1:]])
    assert snapshot(state(train(optimizer, variables, 5), variables)) == snapshot(expected)
    assert iterations == 8


def test_loading_an_untrained_checkpoint_clears_the_slots(tmp_path):
    straight, variables, optimizer = model(0), model(0), make_optimizer()
    optimizer.save(tmp_path / "start", variables)
    train(optimizer, variables, 4).load(tmp_path / "start", variables)
    expected = state(train(make_optimizer(), straight, 3), straight)
    assert snapshot(state(train(optimizer, variables, 3), variables)) == snapshot(expected)


def test_the_file_has_the_documented_format_in_the_storage_dtype(tmp_path):
    variables = [fs.AutoCastVariable(fs.Variable([1.0001])), fs.Variable([1], dtype=BF16), fs.Variable(2j)]
    optimizer = fs.AdamWeightDecay(0)
    optimizer.apply_gradients([([0], variables[1])])
    with fs.enable_auto_cast_variables(BF16):
        optimizer.save(path := tmp_path / "checkpoint", variables)
    assert snapshot(safetensors.numpy.load_file(path)) == snapshot(
        {
            "iterations": np.array(1, np.int64),
            "value/0/float32": np.float32([1.0001]),
            "value/1/bfloat16": np.uint16([0x3F80]),
            "value/2/complex128": np.float64([0, 2]),
            "m/1": np.float32([0]),
            "v/1": np.float32([0]),
            "residual/1": np.int16([0]),
        }
    )
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    assert (metadata["format"], metadata["format_version"]) == ("fusestep.AdamWeightDecay", "2")
    assert json.loads(metadata["names"]) == ["Variable"] * 3


def _replace(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "corrupt": lambda path: path.write_bytes(path.read_bytes()[:-2] + b"\x55\x01"),
    "format version 3": lambda path: _replace(path, b'"format_version":"2"', b'"format_version":"3"'),
    "its checksum": lambda path: _replace(path, b"bias", b"beta"),
    "its names": lambda path: _replace(path, b'"names":"[', b'"names":"{'),
    "not the checkpoint of a fusestep.AdamWeightDecay": lambda path: fs.AdamW(np.ones(1)).save(path),
}


@pytest.mark.parametrize("fragment", DAMAGE)
def test_a_damaged_file_changes_nothing(path, fragment):
    DAMAGE[fragment](path)
    optimizer = train(make_optimizer(), variables := model(1), 1)
    with refused(ValueError, str(path), fragment, unchanged=state(optimizer, variables)):
        optimizer.load(path, variables)


@pytest.mark.parametrize(
    ("change", "amsgrad", "fragment"),
    [
        (lambda variables: variables[:-1], True, "unknown 'value/8/bfloat16'"),
        (lambda variables: [*variables[:-1], fs.Variable(1.0)], True, "lacks 'value/8/float32'"),
        (lambda variables: [*variables[:-1], fs.Variable([1], dtype=BF16)], True, "shape (1,)"),
        (lambda variables: [*variables[:-1], variables[0]], True, "twice"),
        (lambda variables: variables, False, "amsgrad"),
    ],
)
def test_a_file_for_other_variables_changes_nothing(path, change, amsgrad, fragment):
    optimizer = train(make_optimizer(amsgrad=amsgrad), variables := model(1), 1)
    with refused(ValueError, fragment, unchanged=state(optimizer, variables)):
        optimizer.load(path, change(variables))


def loaded(path, saved_names, names):
    """For each of `names`, the position that its value had when it was saved. Its moment must follow."""
    saved = [fs.Variable(float(at), name=name) for at, name in enumerate(saved_names.split())]
    optimizer = fs.AdamWeightDecay(0, beta_1=0)
    optimizer.apply_gradients([(v.numpy(), v) for v in saved])
    optimizer.save(path, saved)
    optimizer, variables = fs.AdamWeightDecay(), [fs.Variable(-1.0, name=name) for name in names.split()]
    optimizer.load(path, variables)
    assert all(optimizer.get_slot(v, "m") == v for v in variables)
    return list(map(int, variables))


@pytest.mark.parametrize(
    ("saved", "given", "expected"),
    [
        ("gamma beta", "beta gamma", [1, 0]),
        ("w a w b c", "w b w c a", [0, 3, 2, 4, 1]),
        ("w w b", "w w b", [0, 1, 2]),
        ("a b", "new/a new/b", [0, 1]),
        ("w w", "a w", [0, 1]),
    ],
)
def test_a_load_follows_names_that_have_moved_and_otherwise_positions(tmp_path, saved, given, expected):
    assert loaded(tmp_path / "state", saved, given) == expected


@pytest.mark.parametrize(
    ("saved", "given"), [("w b w b", "b w b w"), ("a b", "b c"), ("a b c", "b a d"), ("a b c", "b a a")]
)
def test_a_load_refuses_an_order_that_the_names_do_not_settle(tmp_path, saved, given):
    with refused(ValueError, "another order", "list them in the order"):
        loaded(tmp_path / "state", saved, given)


@pytest.mark.parametrize("verb", ["save", "load"])
def test_leaving_out_a_trained_variable_is_refused_until_the_program_drops_it(tmp_path, verb):
    optimizer, body, head = fs.AdamWeightDecay(), fs.Variable([1.0]), [fs.Variable([1.0], name="head")]
    optimizer.save(path := tmp_path / "state", [body])
    optimizer.apply_gradients([([1.0], body), ([1.0], head[0])])
    before = path.read_bytes()
    for listed, fragment in ([body], "['head']"), ([], "'head'"), (iter([]), "used up"):
        with refused(ValueError, fragment, unchanged=state(optimizer, [body, *head])):
            getattr(optimizer, verb)(path, listed)
    assert path.read_bytes() == before
    head.append(head)  # a cycle, as a layer and its callbacks may form
    del head
    getattr(optimizer, verb)(path, [body])
    optimizer.load(path, [body])
    assert optimizer.iterations == (verb == "save")


@pytest.mark.parametrize("key", ["v/0", "vhat/0", "iterations"])
def test_a_state_that_would_give_nan_is_neither_saved_nor_loaded(path, key, monkeypatch):
    optimizer, before = train(make_optimizer(), variables := model(1), 1), path.read_bytes()
    wrong = optimizer.iterations if key == "iterations" else optimizer.get_slot(variables[0], key[:-2])
    wrong.assign(np.full(wrong.shape, -1))
    with refused(ValueError, str(path), key):
        optimizer.save(path, variables)
    assert path.read_bytes() == before
    with monkeypatch.context() as unchecked:
        for check in "check_loaded", "read_count":
            unchecked.setattr(f"fusestep._variables.saving.{check}", lambda *_: None)
        optimizer.save(path, variables)
    optimizer = train(make_optimizer(), variables := model(2), 1)
    with refused(ValueError, str(path), key, unchanged=state(optimizer, variables)):
        optimizer.load(path, variables)


def _trained():
    optimizer, w = fs.AdamWeightDecay(0.1), fs.Variable(np.ones(2, F32))
    optimizer.apply_gradients([(np.ones(2), w)])
    return optimizer, w


def _step(path):
    (optimizer, w), new = _trained(), fs.Variable(np.ones(2, F32))
    pairs = [(np.ones(2), w), (fs.IndexedSlices([1.0], [0]), new)]
    return lambda: optimizer.apply_gradients(pairs), lambda: [
        w,
        new,
        optimizer.iterations,
        optimizer.get_slot(w, "v"),
    ]


def _load(path):
    optimizer, w = _trained()
    if not path.exists():
        fs.AdamWeightDecay().save(path, [fs.Variable([5.0, 5.0])])
    return lambda: optimizer.load(path, [w]), lambda: state(optimizer, [w])


def _accumulate(path):
    accumulator = fs.GradientAccumulator()
    accumulator([np.ones(2), None])
    grads = [fs.IndexedSlices([1.0], [0]), np.ones(3)]
    return lambda: accumulator(grads), lambda: [accumulator.gradients, np.array(accumulator.step)]


@pytest.mark.parametrize("prepare", [_step, _load, _accumulate])
def test_an_interrupt_at_any_line_leaves_all_or_nothing(prepare, tmp_path):
    call, visible = prepare(tmp_path / "checkpoint")
    outcomes = [snapshot(visible())]
    call()
    outcomes.append(snapshot(visible()))
    seen = set()
    for position in itertools.count():
        call, visible = prepare(tmp_path / "checkpoint")
        with interrupt_at(position) as place:
            call()
        found = snapshot(visible())
        assert found in outcomes, place
        seen.add(outcomes.index(found))
        if not place:
            break
    assert seen == {0, 1}
