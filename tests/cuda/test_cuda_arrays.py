"""The public API on CUDA arrays gives what it gives on the CPU."""

import warnings

import numpy as np
import pytest

import fusestep as fs
from fusestep.testing import assert_same_bits
from fusestep.testing._floats import BF16, F16, F32, F64

SHAPES = [(130, 129), (7,), (), (0, 3), (4, 33)]


def dyadic(seed, dtypes=(F32,), shapes=SHAPES):
    """Their squares add up exactly in any order, so the CPU and a GPU get the same clip factor."""
    rng = np.random.default_rng(seed)
    return [
        np.array(rng.integers(-40, 40, shape) / 16).astype(dtypes[i % len(dtypes)])
        for i, shape in enumerate(shapes)
    ]


def put(gpu, arrays):
    return [None if x is None else gpu.put(x) for x in arrays]


def assert_same(gpu, actual, expected):
    for index, (x, y) in enumerate(zip(actual, expected, strict=True)):
        assert_same_bits(gpu.get(x), y, f"tensor {index}")


def assert_same_state(actual, expected):
    actual, expected = actual.state_dict(), expected.state_dict()
    assert actual.keys() == expected.keys()
    for key in expected:
        assert_same_bits(actual[key], expected[key], key)


def twin_optimizers(gpu, dtypes=(F32,), **options):
    weights = dyadic(0, dtypes)
    params = put(gpu, weights)
    return params, fs.AdamW(params, **options), weights, fs.AdamW(weights, **options)


def test_the_functions_give_the_cpu_s_bits(gpu):
    dtypes = (F32, F16, F64, *[BF16] * gpu.has_bfloat16)
    grads = [*dyadic(1, dtypes), None]
    norm = fs.global_norm(put(gpu, grads))
    assert isinstance(norm, fs.DeviceScalar) and float(norm) == fs.global_norm(grads)
    assert f"{norm:.2f}" == f"{float(norm):.2f}" and not fs.global_norm(gpu.put(np.zeros(3, F32)))

    sums = [*dyadic(2, (F32, F64)), np.ones(3, F32)]
    theirs = put(gpu, sums)
    assert float(fs.accumulate(theirs, put(gpu, grads), scale=0.5)) == fs.accumulate(sums, grads, scale=0.5)
    assert_same(gpu, theirs, sums)
    for clip in (fs.clip_by_value_, fs.clip_by_norm_, fs.clip_by_global_norm_):
        theirs = put(gpu, ours := dyadic(3, dtypes))
        found, expected = clip(theirs, 0.7), clip(ours, 0.7)
        assert found is expected is None or float(found) == expected
        assert_same(gpu, theirs, ours)

    x = np.random.default_rng(0).standard_normal((5, 9))
    assert_same(gpu, [fs.cast(gpu.put(x).T, F16, out=gpu.put(np.zeros((9, 5), F16)))], [x.T.astype(F16)])


def test_the_stateless_step_gives_the_cpu_s_bits(gpu):
    def columns():
        squares = [[np.array(x * x) for x in dyadic(seed)] for seed in (3, 4)]
        return dyadic(0), dyadic(1), dyadic(2), *squares, dyadic(5, (F16,))

    def step(params, grads, m, v, v_max, cast_out, lr):
        return fs.adamw_update(
            params,
            grads,
            m,
            v,
            v_max=v_max,
            cast_out=cast_out,
            step=[1, 2, 3, 4, 500],
            lr=[lr, lr, 0.5, lr, 0.0],
            clip_value=2.0,
            clip_tensor_norm=3.0,
            grad_multiplier=0.5,
            zero_grads=True,
        )

    ours, theirs = columns(), [put(gpu, column) for column in columns()]
    assert repr(step(*theirs, gpu.put(np.float32(0.25)))) == repr(step(*ours, 0.25))
    for actual, expected in zip(theirs, ours, strict=True):
        assert_same(gpu, actual, expected)


@pytest.mark.parametrize(
    "options", [{}, {"amsgrad": True, "lr_scale": [1, 0.5, 1, 1, 0]}, {"moment_bits": 8, "seed": 5}], ids=str
)
def test_the_optimizer_gives_the_cpu_s_bits_and_results_stay_valid(gpu, options):
    dtypes = (BF16 if gpu.has_bfloat16 else F32, F16)
    params, actual, weights, expected = twin_optimizers(gpu, dtypes, clip_global_norm=1.0, **options)
    results = []
    for step in range(4):
        grads = dyadic(step, dtypes)
        grads[1] = [grads[1], None, np.full(7, np.inf, F16), grads[1]][step]
        results.append((actual.step(put(gpu, grads)), expected.step(grads)))
    for seed in (5, 6):
        grads = [*dyadic(seed, dtypes)[:-1], None]
        actual.accumulate(put(gpu, grads)), expected.accumulate(grads)
    assert actual.accumulated == 2
    results.append((actual.step(grad_multiplier=0.5), expected.step(grad_multiplier=0.5)))

    assert [repr(found) for found, _ in results] == [repr(wanted) for _, wanted in results]
    assert (actual.steps, actual.skipped_steps, actual.accumulated) == (4, 1, 0)
    assert actual.state_nbytes == expected.state_nbytes
    assert_same(gpu, params, weights)
    assert_same_state(actual, expected)
    for found, wanted in zip(
        [actual.master_weights(), *actual.moments()],
        [expected.master_weights(), *expected.moments()],
        strict=True,
    ):
        for x, y in zip(found, wanted, strict=True):
            assert_same_bits(x, y)


def test_master_weights_can_be_set_from_either_memory(gpu):
    _, opt, _, _ = twin_optimizers(gpu, (F16,))
    for seed, place in enumerate([list, lambda values: put(gpu, values)]):
        values = [np.array(x + np.float32(1e-4)) for x in dyadic(seed)]
        opt.set_master_weights(place(values))
        for x, y in zip(opt.master_weights(), values, strict=True):
            assert_same_bits(x, y)


def test_a_checkpoint_moves_between_the_cpu_and_a_gpu_with_its_pending_sum(gpu, tmp_path):
    params, on_gpu, weights, on_cpu = twin_optimizers(gpu, clip_global_norm=1.0, moment_bits=16)
    trained = fs.AdamW(dyadic(0), moment_bits=16, seed=9)
    trained.step(dyadic(1)), trained.accumulate(dyadic(2))
    trained.save(tmp_path / "cpu")
    on_gpu.load(tmp_path / "cpu")
    on_gpu.save(tmp_path / "gpu")
    on_cpu.load(tmp_path / "gpu")
    assert_same_state(on_cpu, trained)
    assert repr(on_gpu.step()) == repr(on_cpu.step())
    assert_same(gpu, params, weights)

    with pytest.raises(ValueError, match="cannot load"):
        on_gpu.load_state_dict(fs.AdamW(np.ones(3, F32)).state_dict())
    assert_same_state(on_gpu, on_cpu)


def test_a_pending_sum_is_guarded_and_can_be_dropped(gpu):
    params, actual, weights, expected = twin_optimizers(gpu)
    with pytest.raises(RuntimeError, match="needs gradients"):
        actual.step()
    actual.accumulate(put(gpu, dyadic(1)))
    with pytest.raises(ValueError, match="shape"):
        actual.accumulate(put(gpu, dyadic(1)[::-1]))
    with pytest.raises(RuntimeError, match="would ignore"):
        actual.step(put(gpu, dyadic(1)))
    actual.reset_accumulation()
    actual.accumulate(put(gpu, dyadic(2))), actual.step(), expected.step(dyadic(2))
    assert_same(gpu, params, weights)


def test_training_never_waits_for_the_device(gpu):
    params, actual, weights, expected = twin_optimizers(gpu, clip_global_norm=1.0, lr_scale=[1, 2, 1, 1, 3])
    actual.lr, expected.lr, half = gpu.put(np.float32(0.125)), 0.125, gpu.put(np.float32(0.5))
    batches = [put(gpu, dyadic(seed)) for seed in range(3)]

    def train(opt, batches, half):
        opt.step(batches[0], known_norm=fs.global_norm(batches[0]))
        opt.accumulate(batches[1]), opt.accumulate(batches[2])
        return opt.step(grad_multiplier=half)

    train(actual, batches, half)  # loading a kernel may wait
    with gpu.never_waiting():
        result = train(actual, batches, half)
    for _ in range(2):
        wanted = train(expected, [dyadic(seed) for seed in range(3)], 0.5)
    assert repr(result) == repr(wanted)
    assert_same(gpu, params, weights)


def test_a_schedule_sees_only_the_steps_that_were_taken(gpu):
    seen = []
    opt = fs.AdamW(gpu.put(np.ones(3, F32)), lambda step: seen.append(step) or 0.1, skip_nonfinite=True)
    for value in (1, np.nan, 1):
        opt.step(gpu.put(np.full(3, value, F32)))
    assert seen == [0, 1, 1]


def test_a_bad_scalar_on_the_device_skips_the_step_and_is_reported(gpu):
    params, opt, weights, _ = twin_optimizers(gpu)
    opt.lr = gpu.put(np.float32(-1))
    result = opt.step(put(gpu, dyadic(1)))
    with pytest.raises(ValueError, match="lr was negative"):
        _ = result.skipped
    assert (opt.steps, opt.skipped_steps) == (0, 1)
    assert_same(gpu, params, weights)
    with pytest.raises(TypeError, match="one real number"):
        opt.step(put(gpu, dyadic(1)), grad_multiplier=gpu.put(np.ones(2)))


def test_a_bad_rate_on_the_device_raises_though_no_result_is_read(gpu):
    param, grad = gpu.put(np.ones(3, F32)), gpu.put(np.ones(3, F32))
    opt = fs.AdamW(param, lr=gpu.put(np.float32(-1)))
    with pytest.raises(ValueError, match="a recent step was skipped, because on the device lr was negative"):
        for _ in range(40):
            opt.step(grad)
            assert opt.steps == 0  # waits, so that the sample arrives


def test_endless_skips_warn_once_though_no_result_is_read(gpu):
    param, grad = gpu.put(np.ones(3, F32)), gpu.put(np.full(3, np.nan, F32))
    opt = fs.AdamW(param, skip_nonfinite=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(66):
            opt.step(grad), gpu.get(param)
    assert [(w.category, w.filename) for w in caught] == [(RuntimeWarning, __file__)]


def test_mixed_devices_are_refused_by_name(gpu):
    there, here = gpu.put(np.ones(3, F32)), np.ones(3, F32)
    with pytest.raises(ValueError, match=r"grads\[0\] is on the CPU, but grads\[1\] is on cuda:0"):
        fs.global_norm([here, there])
    with pytest.raises(ValueError, match="grads is on the CPU, but params is on cuda:0"):
        fs.AdamW(there).step(here)
    with pytest.raises(ValueError, match="params is on the CPU, but grads is on cuda:0"):
        fs.AdamW(here).step(there)
    assert_same(gpu, [there], [here])


def test_what_only_the_cpu_does_is_refused(gpu):
    x = gpu.put(np.ones((3, 2), F32))
    with pytest.raises(ValueError, match="backend 'reference' runs on the CPU only"):
        fs.global_norm(x, backend="reference")
    for indices in ([0], [[0]]):
        with pytest.raises(ValueError, match="CPU only"):
            fs.gather(x, indices, out=gpu.put(np.ones((*np.shape(indices), 2), F32)))


def test_a_device_scalar_is_a_number_to_a_call_on_the_cpu(gpu):
    sums = np.zeros(2, F32)
    fs.accumulate(sums, np.ones(2, F32), scale=fs.global_norm(gpu.put(np.array([3, 4], F32))))
    assert sums.tolist() == [5, 5]


def test_a_device_scalar_equals_its_value(gpu):
    five, infinite, nan = (fs.global_norm(gpu.put(np.array([3, x], F32))) for x in (4, np.inf, np.nan))
    assert five == 5 and five != 6 and five != infinite and infinite == np.inf and nan != nan


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)], ids=str)
def test_a_rate_of_one_element_in_any_shape_never_waits(gpu, shape):
    def columns():
        return [[np.ones(3, F32), np.ones(2, F32)] for _ in range(4)]

    ours, theirs = columns(), [put(gpu, column) for column in columns()]
    lr = gpu.put(np.full(shape, 0.25, F32))
    fs.adamw_update(*theirs, step=1, lr=lr)  # loading a kernel may wait
    with gpu.never_waiting():
        fs.adamw_update(*theirs, step=2, lr=lr)
    for step in (1, 2):
        fs.adamw_update(*ours, step=step, lr=0.25)
    assert_same(gpu, theirs[0], ours[0])
