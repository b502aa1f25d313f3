"""A rule's compiled step computes its function, and has all that AdamW has."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import settings

import fusestep as fs
from examples import write_a_rule
from examples.write_a_rule import averaged_sgd
from fusestep.kernels.numba import compiling
from fusestep.kernels.tracing.graph import FLOAT64_OPERATIONS, array_operations
from fusestep.testing import Layout, assert_same_bits, assert_within, place, rule_bounds
from fusestep.testing._floats import BF16, F16, F32, F64, FLAVOURS, values
from support import backends, children
from support.random_rules import assert_within_bounds, inputs, random_rule


def by_numpy(rule, arrays, step, lr, **hyper):
    """The trace in NumPy, with the kernel's precision: its bits are those that IEEE 754 prescribes."""
    trace, numbers = rule._trace(rule._hyper(hyper))
    program, dtype = trace.program, arrays[0].dtype
    coefficients = [dtype.type(x) for x in program.scalars(FLOAT64_OPERATIONS, float(step), lr, numbers)]
    p, *state = program.elements(array_operations(np, dtype), coefficients, *arrays[:2], arrays[2:])
    for slot, x in zip([None, *rule._slots], [p, *state], strict=True):
        flushes = slot is not None and slot.kind != "exact"
        yield np.broadcast_to(np.where(flushes & (abs(x) < np.finfo(dtype).tiny), 0, x), arrays[0].shape)


@pytest.mark.parametrize("seed", range(settings().max_examples // 16))
@np.errstate(all="ignore")
def test_a_random_rule_is_within_the_bounds_of_its_function(seed):
    rule, dtype = random_rule(seed), (F32, F32, F32, F64)[seed % 4]
    for step, x, arrays in (
        (1, 0.7, inputs(seed, dtype)),
        (7, -2.0, inputs(seed, dtype, FLAVOURS + FLAVOURS[:1] * 4)),
    ):
        p, g, *state = (place(each, Layout(steps=(1 + step // 7,))) for each in arrays)
        fs.update(rule, p, g, *state, step=step, lr=0.03, x=x)
        assert_within_bounds([p, *state], rule, arrays, step=step, lr=0.03, x=x)
        # NumPy's float64 exp and log need not have the last bit of the C library's.
        for actual, expected in zip([p, *state], by_numpy(rule, arrays, step, 0.03, x=x), strict=True):
            assert dtype == F64 or np.array_equal(actual, expected, equal_nan=True)


@pytest.mark.parametrize(
    ("rule", "hyper"),
    [
        (fs.rules.adam, {"amsgrad": True, "weight_decay": 0.1}),
        (fs.rules.sgd, [{"weight_decay": 0.1}, {"momentum": 0.9, "dampening": 0.1}]),
        (fs.rules.lion, {"weight_decay": 0.1}),
        (fs.rules.adagrad, {"weight_decay": 0.1}),
        (fs.rules.adamw, {"amsgrad": True, "eps_style": "keras"}),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_the_built_in_rules_pass_the_kit(rule, hyper):
    def update(*arrays, **keywords):
        fs.update(rule, *arrays, **keywords)

    fs.testing.check_rule(update, rule, hyper=hyper, layouts=[Layout(1, (1, -2), 1)], examples=0)


def test_the_example_trains_and_checks_its_rules(capsys):
    write_a_rule.main()
    errors = [float(line.split("error ")[1].split(",")[0]) for line in capsys.readouterr().out.splitlines()]
    # The weights start with an error of about 1, and averaging takes out most of SGD's noise.
    assert len(errors) == 4 and max(errors) < 0.1 and errors[3] < errors[2] / 2


@fs.rules.define(m="signed", v="positive")
def like_the_kernels(p, g, m, v, *, step, lr, betas=(0.5, 0.75), eps=2.0**-20):
    """AdamW in the order of csrc/math/adamw.h."""
    root = np.sqrt(1 - betas[1] ** step)
    m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g * g
    return p * (1 - lr * 0.25) - lr * root / (1 - betas[0] ** step) * m / (np.sqrt(v) + eps * root), m, v


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (F32, {"clip_global_norm": 1.0}),
        (F16, {"clip_value": 0.5, "skip_nonfinite": True}),
        (BF16, {"clip_tensor_norm": 1.0, "master_bits": 16, "moment_bits": 16}),
        (BF16, {"skip_nonfinite": True, "master_bits": 24, "moment_bits": 8, "seed": 5}),
    ],
)
def test_adamw_as_a_users_rule_has_adamws_bits_under_every_option_and_thread_count(dtype, options):
    rng = np.random.default_rng(0)
    shapes = {"big": (300, 501), "odd": (7, 5), "empty": (0, 3), "scalar": ()}
    start, *grads = ({name: values(rng, shape, dtype) for name, shape in shapes.items()} for _ in range(4))
    grads[1]["odd"][0, 0] = 1e4 if dtype == F16 else 1e25  # an outlier, in a block of 8-bit moments

    def trained(make, threads):
        opt = make(params := copy.deepcopy(start), lr=2.0**-6, **options)
        with backends.threads(threads):
            opt.step(grads[0] | {"scalar": None})
            opt.step(grads[1], grad_multiplier=0.5)
            assert opt.step(grads[2] | {"scalar": np.array(np.nan, dtype)}).skipped
            opt.step(grads[2])
        return {key: x for key, x in opt.state_dict().items() if not key.startswith("rule/")} | params

    hyper = {"betas": (0.5, 0.75), "eps": 2.0**-20}
    expected = trained(lambda params, **given: fs.AdamW(params, weight_decay=0.25, **hyper, **given), 1)
    for threads in (1, 3):
        actual = trained(lambda params, **given: fs.Optimizer(params, like_the_kernels, **given), threads)
        assert actual.keys() == expected.keys()
        for key, x in actual.items():
            assert (x.dtype, x.tobytes()) == (expected[key].dtype, expected[key].tobytes()), key


@pytest.mark.parametrize("backend", [None, "numba", "reference"])
def test_a_step_with_accumulated_and_clipped_gradients_is_the_functions(backend):
    p, *grads = np.random.default_rng(0).integers(-8, 8, (3, 64)).astype(F32)
    total = (grads[0] + grads[1]) / 4
    expected = rule_bounds(fs.rules.lion, p, total, np.zeros_like(p), step=1, lr=0.1, weight_decay=0.5)
    limit = fs.global_norm(total)
    opt = fs.Optimizer(p, fs.rules.lion, 0.1, weight_decay=0.5, clip_global_norm=limit, backend=backend)
    for grad in grads:
        opt.accumulate(grad)
    assert opt.step(grad_multiplier=0.5).grad_norm == 2 * limit
    for actual, bounded in zip((p, *opt.moments()), expected, strict=True):
        assert_within(actual, bounded)


def test_exact_state_stays_float32_and_sees_the_master():
    def trained(backend):
        opt = fs.Optimizer(
            np.ones(64, BF16), averaged_sgd, 2.0**-12, momentum=0.5, moment_bits=8, backend=backend
        )
        opt.step(np.ones(64, BF16))
        return opt

    opt = trained(None)
    assert opt.state_nbytes == 64 * (2 + 1 + 4) + 2
    assert_same_bits(opt.moments()[1], np.full(64, 1 - 2.0**-12, F32))
    for key, expected in trained("reference").state_dict().items():
        assert opt.state_dict()[key].tobytes() == expected.tobytes(), key


@pytest.mark.parametrize("options", [{}, {"moment_bits": 8}], ids=str)
def test_lazy_rows_get_the_dense_step_and_no_other_row_moves(options):
    rng = np.random.default_rng(0)
    start, first, dense = rng.standard_normal((3, 6, 64), F32)
    dense[[0, 2, 3, 5]] = 0
    sparse = fs.IndexedSlices(dense[[4, 1, 4]] * np.float32([[0.5], [1], [0.5]]), np.array([4, 1, 4]))

    def stepped(*grads, lazy_rows=False):
        opt = fs.Optimizer(start.copy(), averaged_sgd, 0.125, lazy_rows=lazy_rows, **options)
        for grad in (first, *grads):
            opt.step(grad)
        return np.stack([opt.master_weights(), *opt.moments()], axis=1)

    before, expected = stepped(), stepped(dense)
    assert_same_bits(stepped(sparse), expected)
    before[[1, 4]] = expected[[1, 4]]
    assert_same_bits(stepped(sparse, lazy_rows=True), before)


def test_scalars_follow_pythons_remainder_and_floor_division():
    @fs.rules.define()
    def rule(p, g, *, step, period=3.0):
        return np.where(step % period == 0, p, 100 * (step // period) + step % period)

    for step, period in ((6, 3), (7, 3), (7, -3), (7, 2.5)):
        fs.update(rule, p := np.ones(1, F32), p.copy(), step=step, period=period)
        assert p[0] == rule(1.0, 1.0, step=step, period=period)
        assert_within(p, rule_bounds(rule, np.ones(1, F32), p, step=step, lr=0, period=period)[0])


def test_the_padding_of_a_last_block_stays_out_of_8_bit_state():
    @fs.rules.define(m="signed", v="positive")
    def unbounded_at_zero(p, g, m, v):
        return p - m - v, g / abs(g), 1 / (g * g + 2.0**-60)

    # Both states are one, which the codes hold exactly.
    params = [np.zeros(size, F32) for size in (1, 40, 64)]
    opt = fs.Optimizer(params, unbounded_at_zero, moment_bits=8)
    for _ in range(2):
        opt.step([np.ones_like(p) for p in params])
    assert (np.concatenate(params) == -2).all()


def test_a_needless_state_is_not_allocated():
    p, g = np.ones(8, F32), np.ones(8, F32)
    opt = fs.Optimizer(p, fs.rules.sgd, 0.25)
    opt.step(g)
    fs.update(fs.rules.sgd, p, g, lr=0.25)
    fs.update(fs.rules.sgd, p, g, None, lr=0.25)
    assert (opt.state_nbytes, opt.moments(), p[0]) == (0, (), 0.25)


def test_only_a_branch_that_turns_traces_again_and_no_number_compiles():
    calls = []

    @fs.rules.define()
    def rule(p, g, *, lr, scale=1.0, power=2):
        calls.append(None)
        return p - lr * (g**power if scale > 0 else g) * scale

    opt = fs.Optimizer(p := np.zeros(1, F32), rule, 1.0)
    opt.step(g := np.full(1, 2, F32))
    loops = len(compiling._compiled)
    calls.clear()
    opt.scale, opt.lr = 3, 0.5
    opt.step(g)
    assert (len(calls), len(compiling._compiled), p[0], opt.scale) == (0, loops, -10, 3)
    opt.scale = -1
    opt.step(g)
    opt.scale = 1
    opt.step(g)
    assert (len(calls), p[0]) == (2, -11)  # the new branch, and a check of the old one


def test_each_tensor_may_have_its_own_hyper_parameters_and_program():
    p, g, buffer = ([np.full(3, x, F32) for _ in range(2)] for x in (1, 2, 4))
    fs.update(fs.rules.sgd, p, g, [None, buffer[1]], step=2, lr=0.5, momentum=[0, 0.5], weight_decay=[1, 0])
    assert (p[0][0], p[1][0], buffer[1][0]) == (-0.5, -1, 4)


def test_a_checkpoint_names_its_rule_and_another_rule_refuses_it(tmp_path):
    def make(rule):
        return fs.Optimizer({"w": np.ones(40, F32)}, rule)

    g, (adam, adamw) = {"w": np.full(40, 0.5, F32)}, map(make, (fs.rules.adam, fs.rules.adamw))
    adam.step(g)
    adam.save(tmp_path / "adam")
    adamw.save(tmp_path / "adamw")
    fs.AdamW(reference := {"w": np.ones(40, F32)}).save(tmp_path / "plain")
    assert (tmp_path / "adamw").read_bytes() == (tmp_path / "plain").read_bytes()
    for other in (fs.AdamW(reference), make(like_the_kernels)):
        with pytest.raises(
            ValueError, match=r"checkpoint of a fusestep\.Optimizer of fusestep\.rules\.adam, and not"
        ):
            other.load(tmp_path / "adam")
        with pytest.raises(ValueError, match=r"state of a fusestep\.Optimizer of fusestep\.rules\.adam, not"):
            other.load_state_dict(adam.state_dict())
    with pytest.raises(ValueError, match=r"state of a fusestep\.AdamW, not"):
        adam.load_state_dict(adamw.state_dict())

    (loaded := make(fs.rules.adam)).load(tmp_path / "adam")
    loaded.set_master_weights(adam.master_weights())
    copies = [adam, loaded, pickle.loads(pickle.dumps(adam)), copy.deepcopy(adam)]
    for opt in copies:
        opt.step(g)
    assert len({(opt.steps, opt.master_weights()["w"].tobytes()) for opt in copies}) == 1


P, G = np.ones(4, F32), np.ones(4, F32)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: fs.Optimizer(P, lambda p, g: p), TypeError, "define"),
        (
            lambda: fs.Optimizer(P, fs.rules.lion, beta=0.9),
            TypeError,
            "no hyper-parameter 'beta'; it has betas",
        ),
        (lambda: fs.Optimizer(P, fs.rules.lion, betas=0.9), ValueError, "betas must be two numbers"),
        (
            lambda: fs.Optimizer(P, fs.rules.lion, betas=(0.9, 1)),
            ValueError,
            r"betas\[1\] must be at least 0",
        ),
        (lambda: fs.Optimizer(P, averaged_sgd, decay=np.nan), ValueError, "decay must not be NaN"),
        (lambda: fs.Optimizer(P, averaged_sgd, decay="0.9"), TypeError, "decay must be a number"),
        (lambda: fs.Optimizer(P, fs.rules.adagrad, eps=1e-30), ValueError, "eps"),
        (lambda: fs.Optimizer(P, fs.rules.sgd, nesterov=True), ValueError, "needs a momentum"),
        (lambda: fs.Optimizer(P, fs.rules.sgd, backend="c"), ValueError, "AdamW alone"),
        (lambda: fs.Optimizer([P, G], fs.rules.sgd, momentum=[0, 0.9]), ValueError, "different states"),
        (lambda: setattr(fs.Optimizer(P, fs.rules.sgd), "momentum", 0.9), ValueError, "which states"),
        (lambda: setattr(fs.Optimizer(P, fs.rules.sgd), "betas", (0.9, 0.9)), AttributeError, "betas"),
        (lambda: fs.update(fs.rules.lion, P, G), TypeError, "after grads: m"),
        (lambda: fs.update(fs.rules.lion, P, G, None), TypeError, "after grads: m"),
        (lambda: fs.update(fs.rules.lion, P, G, G, G), TypeError, "1 states, but 2"),
        (
            lambda: fs.update(fs.rules.sgd, P, G, np.ones(4, F32)),
            TypeError,
            "momentum_buffer .* must be None",
        ),
        (lambda: fs.update(fs.rules.lion, P, G, np.ones(5, F32)), ValueError, r"m has shape \(5,\)"),
        (lambda: fs.update(fs.rules.lion, P, G, P), ValueError, "overlaps"),
    ],
)
def test_bad_input_is_refused_with_nothing_written(call, error, words):
    with pytest.raises(error, match=words):
        call()
    assert (P == 1).all() and (G == 1).all()


def test_a_second_process_takes_the_loop_from_the_cache_and_an_edited_rule_does_not(tmp_path):
    code = """
import sys, numpy as np, fusestep as fs
from fusestep.kernels.numba import compiling
for factor in map(float, sys.argv[1:]):
    fs.update(fs.rules.define()(lambda p, g: p - factor * g), p := np.zeros(1, "f4"), np.ones(1, "f4"))
    print(p[0], list(compiling._compiled.values())[-1].cache_hits)
"""
    runs = [
        children.python("-c", code, *factors, NUMBA_CACHE_DIR=str(tmp_path))
        for factors in (["2"], ["2", "3"])
    ]
    assert [run.stdout.split() for run in runs] == [["-2.0", "0"], ["-2.0", "1", "-3.0", "0"]], runs
