"""Orbax, Flax and Equinox never read one format as another, and open what release 0.1.0 stored."""

import functools
import tarfile
from pathlib import Path

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import jax_checkpoints
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax_checkpoints import CODED, FORMATS, PLAIN, nnx_optimizer, optimizer, save_with_orbax, tree

from fusestep.jax import adamw
from support.docs import snippets
from xla.jax_support import assert_same_trees

trained = functools.cache(jax_checkpoints.trained)


@pytest.fixture
def released(tmp_path):
    with tarfile.open(Path(__file__).parent / "jax-0.1.0.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def templates(names):
    return {name: optimizer(name).init(tree(0)) for name in names}


def restore_with_orbax(path, template=None):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path.absolute(), template)


def test_released_files_open_with_today_s_templates(released):
    expected = {name: trained(name)[1] for name in FORMATS}
    packed = (released / "flax.msgpack").read_bytes()
    assert_same_trees(flax.serialization.from_bytes(templates(FORMATS), packed), expected)
    assert_same_trees(eqx.tree_deserialise_leaves(released / "equinox.eqx", templates(FORMATS)), expected)
    restored = restore_with_orbax(released / "orbax-plain", templates(PLAIN))
    assert_same_trees(restored, {name: expected[name] for name in PLAIN})
    _, opt = nnx_optimizer("32-32", 2)
    template = nnx.state(nnx_optimizer("32-32", 0)[1])
    assert_same_trees(restore_with_orbax(released / "orbax-nnx-plain", template), nnx.state(opt))


def test_released_orbax_files_of_codes_open_through_convert(released):
    with pytest.raises(ValueError, match="m_8bit"):
        restore_with_orbax(released / "orbax-coded", templates(CODED))
    stored = restore_with_orbax(released / "orbax-coded")
    for name in CODED:
        assert_same_trees(optimizer(name).convert(stored[name], tree(0)), trained(name)[1])

    model, opt = nnx_optimizer("24-8", 0)
    stored = restore_with_orbax(released / "orbax-nnx-coded")
    state = opt.tx.convert(stored["opt_state"], nnx.state(model, nnx.Param))
    nnx.update(opt.opt_state, nnx.state(state))
    assert_same_trees(nnx.state(opt.opt_state), nnx.state(nnx_optimizer("24-8", 2)[1].opt_state))


def through_orbax(path, state):
    save_with_orbax(path, state)
    return functools.partial(restore_with_orbax, path)


def through_flax(_, state):
    return lambda template: flax.serialization.from_bytes(template, flax.serialization.to_bytes(state))


def through_equinox(path, state):
    eqx.tree_serialise_leaves(path, state)
    return functools.partial(eqx.tree_deserialise_leaves, path)


@pytest.mark.parametrize("source", FORMATS)
@pytest.mark.parametrize("through", [through_orbax, through_flax, through_equinox])
def test_a_template_of_another_format_converts_or_raises(through, source, tmp_path):
    params, state = trained(source)
    restore = through(tmp_path / "state", state)
    for target in FORMATS:
        tx = optimizer(target)
        try:
            restored = restore(tx.init(params))
            jax.eval_shape(tx.step, params, params, restored)
        except (TypeError, ValueError, RuntimeError):
            assert target != source
        else:
            assert_same_trees(restored, tx.convert(state, params))


def test_orbax_restores_new_files_without_a_template_and_tells_formats_apart_in_nnx(tmp_path):
    params, state = trained("24-8")
    assert_same_trees(optimizer("24-8").convert(through_orbax(tmp_path / "state", state)(), params), state)
    restore = through_orbax(tmp_path / "nnx", nnx.state(nnx_optimizer("24-32", 2)[1]))
    with pytest.raises(ValueError, match="master_24bit"):
        restore(nnx.state(nnx_optimizer("32-32", 0)[1]))


def test_equinox_keeps_bfloat16_and_may_pass_the_whole_model():
    model = eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(0), dtype=jnp.bfloat16)
    tx, x = adamw(1e-2, clip_global_norm=1.0), jnp.ones(2, jnp.bfloat16)
    loss = eqx.filter_value_and_grad(lambda model: (model(x)[0].astype(float) - 1) ** 2)

    @eqx.filter_jit
    def train(model, state):
        value, grads = loss(model)
        updates, state = tx.update(grads, state, model)
        return eqx.apply_updates(model, updates), state, value

    state, losses = tx.init(eqx.filter(model, eqx.is_array)), []
    for _ in range(60):
        model, state, value = train(model, state)
        losses.append(value)
    assert model.layers[0].weight.dtype == jnp.bfloat16 and np.mean(losses[-10:]) < losses[0] / 10
    stepped, _ = eqx.filter_jit(tx.step)(model, loss(model)[1], state)
    assert stepped.activation is model.activation and stepped.layers[1].bias.dtype == jnp.bfloat16


def test_the_manual_s_equinox_example_runs():
    exec("\n".join(snippets("docs/flax.md", "py")), {})
