"""Every single-replica case recorded from TensorFlow. A quirk asserts what docs/variables.md promises."""

import contextlib
import operator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusestep as fs
from support import recorded
from support.recorded import CLIPPED, ERRORS, EXACT, RATES, SUMS, WEIGHTS, assert_close, cases, decode
from support.snapshots import refused


def _first_step(case, optimizer, variables):
    return optimizer.apply_gradients(zip(decode(case["steps"][0]["grads"][0]), variables, strict=True))


def _skips_the_step(case, optimizer, variables):
    assert _first_step(case, optimizer, variables).skipped
    assert_close([v.numpy() for v in variables], decode(case["initial"]), EXACT)
    assert optimizer.iterations == 0
    assert not any(optimizer.get_slot(v, slot).numpy().any() for v in variables for slot in "mv")


def _decays_float64(case, optimizer, variables):
    _first_step(case, optimizer, variables)
    lr, rate = case["args"]["learning_rate"], case["args"]["weight_decay_rate"]
    grads = decode(case["steps"][0]["grads"][0])
    for variable, w, g in zip(variables, decode(case["initial"]), grads, strict=True):
        # The first step's bias corrections cancel, except around epsilon.
        expected = w * (1 - lr * rate) - lr * g / (abs(g) + 1e-7 / np.sqrt(1 - 0.999))
        assert_close(variable.numpy(), expected, (0, 16 * np.spacing(abs(w).max())))


def _as_recorded(case, optimizer, variables):
    for step in case["steps"]:
        pairs = list(zip(decode(step["grads"][0]), variables, strict=True))
        if case["error"] and step is case["steps"][-1]:
            with refused(ERRORS[case["error"]], unchanged=[variables, optimizer.iterations]):
                optimizer.apply_gradients(pairs)
            return
        assert_close(np.float32(optimizer._rate_at(int(optimizer.iterations))), np.float32(step["lr"]), RATES)
        for _ in range(step["repeat"]):
            optimizer.apply_gradients(pairs)
        assert_close([v.numpy() for v in variables], decode(step["values"]), WEIGHTS)
    recorded.assert_final_state(optimizer, variables, case["final"])


_OPTIMIZER_QUIRKS = {
    "epsilon zero means 1e-7": _as_recorded,
    "gradient holds nan, global clip": _skips_the_step,
    "float64 with decay": _decays_float64,
}


@cases("adam_weight_decay", lambda case: case["replicas"] == 1)
def test_adam_weight_decay(case, backend):
    if not case["steps"]:
        with pytest.raises(ERRORS[case["error"]]):
            recorded.make_optimizer(case)
        return
    if case["args"].get("epsilon") == 0:
        with refused(ValueError, "epsilon", "1e-07"):
            recorded.make_optimizer(case)
        case = case | {"args": case["args"] | {"epsilon": 1e-7}}
    check = _OPTIMIZER_QUIRKS[case["id"]] if case["quirk"] else _as_recorded
    check(case, recorded.make_optimizer(case, backend=backend), recorded.make_variables(case))


@cases("schedules")
def test_schedules(case):
    if case["quirk"] and case["schedule"]["type"] != "create_optimizer":
        with pytest.raises(ValueError, match="steps must be"):
            recorded.make_schedule(case["schedule"])
        return
    schedule, expected = recorded.make_schedule(case["schedule"]), decode(case["lr"])
    if case["quirk"]:  # after a warm-up as long as the run, the end rate takes the place of NaN
        expected = np.nan_to_num(expected, nan=0)
    assert_close(np.array([schedule(step) for step in case["steps"]]), expected, RATES)
    assert_close(schedule(np.array(case["steps"])), expected, RATES)


_CLIP_FACTORIES = {
    "clipvalue": fs.make_gradient_clipvalue_fn,
    "clipnorm": fs.make_gradient_clipnorm_fn,
    "global_clipnorm": fs.make_global_gradient_clipnorm_fn,
}


def _clipped_in_float64(op, grads, limit):
    wide = [None if grad is None else grad.astype(np.float64) for grad in grads]
    joint = np.sqrt(sum(np.sum(grad**2) for grad in wide if grad is not None))

    def clip(grad):
        if op == "clipvalue":
            return np.clip(grad, -limit, limit)
        norm = np.linalg.norm(grad) if op == "clipnorm" else joint
        return grad if norm <= limit else grad * (limit / norm)

    return [None if grad is None else clip(grad).astype(np.float32) for grad in wide]


@cases("clipping", lambda case: len(case["grads"]) == 1)
def test_gradient_functions(case):
    op, grads = case["op"], decode(case["grads"][0])
    function = _CLIP_FACTORIES[op](case["threshold"]) if op in _CLIP_FACTORIES else getattr(fs, op)
    pairs = [(grad, fs.Variable(0.0, name=str(position))) for position, grad in enumerate(grads)]
    if case["quirk"]:
        expected = list(enumerate(_clipped_in_float64(op, grads, case["threshold"])))
    elif case["error"]:
        with refused(ERRORS[case["error"]], "['0', '1']"):
            function(pairs)
        return
    else:
        expected = [(entry["position"], decode(entry["grad"])) for entry in case["result"]]
    result = function(pairs)
    assert [id(variable) for _, variable in result] == [id(pairs[position][1]) for position, _ in expected]
    assert_close([grad for grad, _ in result], [grad for _, grad in expected], CLIPPED)
    assert_close(grads, decode(case["grads"][0]), EXACT, "the input")


def _accumulator_quirk(case, accumulator):
    """Whatever fits is summed in float32, and nothing else counts."""
    sums, steps = {}, 0
    for op in case["ops"]:
        if op["op"] == "reset":
            accumulator.reset()
            sums, steps = {position: total * 0 for position, total in sums.items()}, 0
        elif op["error"] == "InvalidArgumentError":
            with pytest.raises(ValueError, match="shape"):
                accumulator(decode(op["grads"][0]))
        else:
            accumulator(grads := decode(op["grads"][0]))
            steps += bool(grads)
            sums |= {
                at: sums.get(at, 0) + g.astype(np.float32) for at, g in enumerate(grads) if g is not None
            }
        assert accumulator.step == steps
        if sums:
            assert_close(accumulator.gradients, [sums.get(at) for at in range(len(grads))], EXACT)


@cases("accumulator", lambda case: case["replicas"] == 1)
def test_accumulator(case):
    accumulator = fs.GradientAccumulator()
    if case["quirk"]:
        return _accumulator_quirk(case, accumulator)
    for op in case["ops"]:
        with pytest.raises(ERRORS[op["error"]]) if op["error"] else contextlib.nullcontext():
            if op["op"] == "accumulate":
                accumulator(decode(op["grads"][0]))
            elif op["op"] == "reset":
                accumulator.reset()
            else:
                _ = accumulator.gradients
        assert_close(accumulator.step, np.int64(op["step"][0]), EXACT)
        if op["gradients"] is None:
            with pytest.raises(ValueError, match="no gradients"):
                _ = accumulator.gradients
        else:
            assert_close(accumulator.gradients, decode(op["gradients"][0]), SUMS)


@cases("scatter")
def test_scatters(case, backend):
    variable, op = fs.Variable(decode(case["initial"]), backend=backend), case["op"]
    indices, updates = decode(case["indices"]), decode(case["updates"])
    arguments = (indices, updates) if "_nd_" in op else (fs.IndexedSlices(updates, indices),)
    if case["error"] or case["quirk"] == "should be a shape error":
        with refused(ERRORS[case["error"] or "ValueError"], unchanged=variable):
            getattr(variable, op)(*arguments)
    else:
        assert getattr(variable, op)(*arguments) is variable
        assert_close(variable.numpy(), decode(case["result"]), SUMS)


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")


def _perform(variable, op, arg):
    if op == "read_in_new_thread":
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(variable.read_value).result()
    if op == "read_after_inner_scope":
        with fs.enable_auto_cast_variables(arg):
            pass
        return variable.read_value()
    if op == "convert":
        return np.asarray(variable, arg)
    if op.startswith("r") and op[1:] in _ARITHMETIC:
        return getattr(operator, op[1:])(arg, variable)
    arguments = () if arg is None else (arg,)
    if hasattr(operator, op):
        return getattr(operator, op)(variable, *arguments)
    result = getattr(variable, op)(*arguments)
    return result.read_value() if op.startswith(("assign", "scatter")) else result


@cases("autocast")
def test_autocast(case):
    initial, op, arg = decode(case["initial"]), case["op"], decode(case["arg"])
    expected, inner = decode(case["result"]), fs.Variable(initial)
    if case["quirk"]:
        read = initial.astype(case["scopes"][-1]) if case["scopes"] else initial
        expected = read.astype(arg) if op == "convert" else read + arg.astype(read.dtype)
    with contextlib.ExitStack() as stack:
        for dtype in case["scopes"]:
            stack.enter_context(fs.enable_auto_cast_variables(dtype))
        if expected is None:
            stack.enter_context(pytest.raises(ERRORS[case["error"]]))
        result = _perform(fs.create_autocast_variable(inner), op, arg)
    if expected is not None:
        tolerance = EXACT
        if op.removeprefix("r") in _ARITHMETIC:
            relative = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 0}[expected.dtype.name]
            tolerance = relative, 1e-2 if op.endswith("matmul") else 0
        assert_close(result, expected, tolerance)
    assert_close(inner.numpy(), decode(case["stored"] or case["initial"]), EXACT, "the storage")
