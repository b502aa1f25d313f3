"""The programs that a step compiles to, and JAX's transformations of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusestep.jax import adamw
from fusestep.kernels.xla.native import handlers
from fusestep.testing._floats import BF16, F16, F32
from support import children
from xla.jax_support import assert_same_trees, assert_works_in_place, draw, handlers_in, in_place, on_device

pytestmark = pytest.mark.usefixtures("quick_compiler")

LEAF = 64 * 128
KINDS = {"a": ((64, 128), F32), "b": ((64, 128), F32), "c": ((128, 64), BF16), "d": ((LEAF,), F16)}
TX = adamw(0.1, clip_global_norm=1.0, skip_nonfinite=True)


def start(tx=TX, seed=0):
    params = on_device(draw(KINDS, seed))
    return params, on_device(draw(KINDS, seed + 100)), tx.init(params)


def in_cond(params, grads, state):
    return jax.lax.cond(state.count >= 0, TX.step, lambda p, _, s: (p, s), params, grads, state)


def in_scan(params, grads, state):
    return jax.lax.scan(lambda c, _: (TX.step(c[0], grads, c[1]), None), (params, state), length=3)[0]


def addresses(*trees):
    return [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(trees) if leaf.size == LEAF]


@pytest.mark.parametrize(
    ("step", "steps"), [(TX.step, 1), (in_cond, 1), (in_scan, 3)], ids=["jit", "cond", "scan"]
)
@pytest.mark.usefixtures("stock_compiler")
def test_one_call_steps_the_whole_tree_in_place(step, steps):
    params, grads, state = start()
    expected = start()[::2]
    for _ in range(steps):
        expected = TX.step(expected[0], grads, expected[1])
    compiled = in_place(step).lower(params, grads, state).compile()
    assert handlers_in(compiled.as_text()) == ["update"]
    assert_works_in_place(compiled, (params, state), LEAF)
    before = addresses(params, state)
    stepped = compiled(params, grads, state)
    assert addresses(stepped) == before
    assert_same_trees(stepped, expected)


@pytest.mark.usefixtures("stock_compiler")
def test_accumulation_is_in_place_and_measures_for_the_step():
    tx = adamw(0.1, clip_global_norm=1.0, accumulate_steps=4)
    params, grads, state = start(tx)
    compiled = in_place(tx.step).lower(params, grads, state).compile()
    assert handlers_in(compiled.as_text()) == ["accumulate", "update"]
    assert_works_in_place(compiled, (params, state), LEAF)


@pytest.mark.usefixtures("stock_compiler")
def test_without_donation_the_inputs_are_kept_and_the_check_for_copies_fails():
    params, grads, state = start()
    compiled = jax.jit(TX.step).lower(params, grads, state).compile()
    compiled(params, grads, state)
    assert_same_trees((params, grads, state), start())
    with pytest.raises(AssertionError):
        assert_works_in_place(compiled, (params, state), LEAF)


def test_operands_may_be_one_and_the_same():
    """The gradient of half the squared norm is the weight itself, and new moments are one constant."""
    params, _, state = start()
    expected = TX.step(params, on_device(params), state)
    assert_same_trees(jax.jit(lambda p: TX.step(p, p, TX.init(p)), donate_argnums=0)(params), expected)


def test_a_changing_rate_compiles_once():
    @jax.jit
    def step(params, state, lr):
        return adamw(lr, weight_decay=0.0).step(params, jnp.ones(2), state)

    params, state = jnp.ones(2), adamw(0.0).init(jnp.ones(2))
    params, state = step(params, state, 1e-3)
    with jax.no_tracing():
        for lr in 0.0, 5e-4:
            params, state = step(params, state, lr)
    assert state.count == 3 and step._cache_size() == 1
    np.testing.assert_allclose(params, 0.9985, rtol=2.0**-22)


@pytest.mark.parametrize("method", ["step", "update"])
def test_without_jit_a_new_setting_compiles_nothing_and_keeps_its_bits(method):
    def stepped(decay, eps, clip, compiled=lambda function: function):
        tx, (params, grads, state) = adamw(0.1, eps=eps, weight_decay=decay, clip_global_norm=clip), first
        arguments = (params, grads, state) if method == "step" else (grads, state, params)
        return compiled(getattr(tx, method))(*arguments)

    with jax.enable_x64(method == "step"):  # where float64 shows every bit of the settings
        params = jnp.linspace(1, 2, 50)
        first = params, params / 3, TX.init(params)
        stepped(0.1, 1e-8, 1.0)
        with jax.no_tracing():
            eager = stepped(1 / 3, 1e-3 / 7, 0.7)
        if method == "step":
            assert_same_trees(eager, stepped(1 / 3, 1e-3 / 7, 0.7, jax.jit))
        else:
            np.testing.assert_allclose(eager[0], stepped(1 / 3, 1e-3 / 7, 0.7, jax.jit)[0], rtol=2.0**-21)


@pytest.mark.parametrize("backend", [None, "jnp"])
@pytest.mark.parametrize("options", [{"master_bits": 24, "moment_bits": 8}, {"accumulate_steps": 2}], ids=str)
def test_it_runs_under_strict_promotion(backend, options):
    tx = adamw(lambda _: jnp.float32(0.1), clip_global_norm=1.0, backend=backend, **options)
    params = on_device(draw({"a": ((40,), BF16), "b": ((2, 32), F32)}, 0))

    def everything():
        new, state = tx.step(params, params, tx.init(params), grad_multiplier=jnp.float32(2))
        wide = adamw(0.1, accumulate_steps=options.get("accumulate_steps", 1))
        state = tx.convert(wide.convert(state, new), new)
        return tx.update(params, state, new), tx.moments(state), tx.master_weights(new, state)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        strict = jax.jit(everything)()
    assert_same_trees(strict, jax.jit(everything)())


@pytest.mark.parametrize("accumulate_steps", [1, 2])
def test_each_member_of_a_vmap_has_its_own_rate_norm_and_skip(accumulate_steps):
    def step(lr, grads, params):
        tx = adamw(lr, clip_global_norm=1.0, accumulate_steps=accumulate_steps)
        state = tx.init(params)
        for _ in range(accumulate_steps):
            params, state = tx.step(params, grads, state)
        return params, state

    params, rates = jnp.arange(6.0).reshape(2, 3), jnp.array([0.1, 0.2])
    grads = jnp.stack([params, -3 * params, params + jnp.inf], axis=1)
    stepped = jax.jit(jax.vmap(jax.vmap(step, (None, 1, None)), (0, None, None)))(rates, grads, params)
    assert stepped[1].skipped.tolist() == [[False, False, True]] * 2
    alone = jax.jit(step)
    for i, j in np.ndindex(2, 3):
        assert_same_trees(
            jax.tree.map(lambda x, at=(i, j): x[at], stepped), alone(rates[i], grads[:, j], params)
        )


def test_it_runs_with_jit_disabled_and_makes_no_nan_of_its_own():
    tx = adamw(0.1)
    expected = tx.step(*start(tx))
    with jax.debug_nans(True):
        assert_same_trees(tx.step(*start(tx)), expected)
        with jax.disable_jit():
            assert_same_trees(tx.step(*start(tx)), expected)


def test_only_the_jnp_back_end_can_be_differentiated():
    def weight(lr, backend):
        tx = adamw(lr, weight_decay=0.0, backend=backend)
        return tx.step(jnp.ones(()), jnp.ones(()), tx.init(jnp.ones(())))[0]

    with pytest.raises(NotImplementedError, match='backend="jnp"'):
        jax.grad(weight)(0.1, None)
    assert jax.jit(jax.grad(weight), static_argnums=1)(0.1, "jnp") == pytest.approx(-1, rel=2.0**-20)


@pytest.mark.parametrize(("dtype", "moment_bits"), [(BF16, None), (F16, None), (F32, 16), (F32, 8)])
def test_packed_state_refuses_a_derivative_that_would_lose_terms(dtype, moment_bits):
    def weight(lr):
        tx, one = adamw(lr, backend="jnp", moment_bits=moment_bits), jnp.ones((), dtype)
        return tx.step(one, one, tx.init(one))[0].astype(F32)

    with pytest.raises(NotImplementedError, match="16-bit parameters or with moment_bits"):
        jax.eval_shape(jax.grad(weight), 0.1)
    # A step that does not depend on the variable is only a constant.
    assert jax.eval_shape(jax.grad(jax.jit(lambda x: x * weight(0.1))), 1.0).shape == ()


def test_a_step_is_exported_once_its_custom_calls_are_allowed():
    allowed = [jax.export.DisabledSafetyCheck.custom_call("fusestep_update")]
    exported = jax.export.export(jax.jit(TX.step), disabled_checks=allowed)(*start())
    assert_same_trees(exported.call(*start()), TX.step(*start()))


def lowered_for(platform, step, *arguments):
    return jax.jit(step).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def test_each_platform_has_its_own_lowering(monkeypatch):
    registered = []
    monkeypatch.setattr(handlers, "register", registered.append)
    assert "@fusestep_update" in lowered_for("cuda", TX.step, *start())
    assert registered == ["cuda"]
    assert "@fusestep_" not in lowered_for("rocm", TX.step, *start())
    with pytest.raises(ValueError, match="cannot run on this platform"):
        lowered_for("rocm", adamw(0.1, backend="custom_call").step, *start())


def test_cuda_never_reads_traced_settings_back_from_the_device():
    def step_with(backend):
        return lambda b1, *arguments: adamw(0.1, b1, backend=backend).step(*arguments)

    assert "@fusestep_" not in lowered_for("cuda", step_with(None), 0.9, *start())
    with pytest.raises(ValueError, match="on CUDA with traced betas"):
        lowered_for("cuda", step_with("custom_call"), 0.9, *start())


def test_a_handler_that_is_missing_or_refused_gives_a_clear_error(monkeypatch, tmp_path):
    def refuse(*_, **__):
        raise jax.errors.JaxRuntimeError("incompatible API version")

    register = handlers.register.__wrapped__
    monkeypatch.setattr(jax.ffi, "register_ffi_target", refuse)
    with pytest.raises(RuntimeError, match=r"could not be registered with JAX .*incompatible API version"):
        register("cpu")
    monkeypatch.setattr(handlers, "shared_library_path", lambda name: str(tmp_path / name))
    with pytest.raises(RuntimeError, match="built without its XLA handlers for cpu: reinstall"):
        register("cpu")


def test_a_pool_of_one_thread_does_not_stall_and_importing_starts_no_back_end():
    code = """
        import os
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        import jax, fusestep.jax
        tx = fusestep.jax.adamw(0.5, weight_decay=0.0, clip_global_norm=1.0)
        jax.config.update("jax_num_cpu_devices", 1)  # raises once a back end has started
        ones = jax.numpy.ones(2**20)
        params, state = jax.jit(tx.step)(ones, ones, tx.init(ones))
        print(state.grad_norm, round(float(params.max()), 3))
    """
    assert children.output_of(code) == "1024.0 0.5"
