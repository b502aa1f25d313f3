"""Sharded leaves are stepped where they lie, and as on one device."""

import functools

import jax
import jax.numpy as jnp
import jax_sharded_run as sharded
import numpy as np
import optax
import pytest
from jax import P
from jax_sharded_run import KINDS, MODES, SHARD, SPECS, gradients, mesh_for, place

from fusestep.jax import adamw
from fusestep.testing import assert_within_ulps
from xla.jax_support import (
    assert_same_trees,
    assert_works_in_place,
    draw,
    handlers_in,
    in_place,
    in_two_processes,
    sizes_of,
)

pytestmark = pytest.mark.usefixtures("quick_compiler")

CLIPPED = adamw(0.01, clip_global_norm=1.0)


@functools.cache
def on_one_device(**options):
    return sharded.run(None, **options)[:2]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("options", "reduced"),
    [
        ({}, []),
        ({"clip_global_norm": 1.0}, [4]),
        ({"clip_global_norm": 1.0, "accumulate_steps": 2}, [4]),
        ({"clip_tensor_norm": 1.0}, [4 * len(KINDS)]),
        ({"clip_value": 0.25, "clip_global_norm": 1.0, "skip_nonfinite": True}, [4]),
    ],
    ids=["plain", "global", "accumulated", "tensor", "value"],
)
@pytest.mark.usefixtures("stock_compiler")
def test_four_devices_match_one_in_place_with_one_small_all_reduce(mode, options, reduced):
    params, state, compiled = sharded.run(mode, **options)
    assert_same_trees((params, state), on_one_device(**options))
    assert "update" in handlers_in(compiled.as_text())
    assert sizes_of(compiled.as_text(), "all-reduce") == reduced
    # Clamped shards are measured in jnp.
    assert_works_in_place(compiled, (params, state), SHARD, temporaries="clip_value" in options)


@pytest.mark.parametrize("mode", MODES)
def test_the_jnp_back_end_gathers_nothing_either(mode):
    _, state, compiled = sharded.run(mode, clip_global_norm=1.0, backend="jnp")
    expected = on_one_device(clip_global_norm=1.0)[1]
    assert state.count == expected.count == 3
    assert_within_ulps(state.grad_norm, expected.grad_norm, 1)
    assert handlers_in(compiled.as_text()) == [] == sizes_of(compiled.as_text(), "all-gather|all-to-all")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.usefixtures("stock_compiler")
def test_compact_shards_round_as_on_one_device_or_with_noise_of_their_own(mode):
    options = {"master_bits": 24, "moment_bits": 8, "clip_global_norm": 1.0}
    params, state, compiled = sharded.run(mode, **options)
    assert_works_in_place(compiled, (params, state), SHARD)
    expected_params, expected = on_one_device(**options)
    for name in "rows", "whole":
        ours, theirs = (
            [tree[name] for tree in trees]
            for trees in ((params, *state[3:8]), (expected_params, *expected[3:8]))
        )
        assert_same_trees(ours, theirs)

    tx = adamw(0.01, moment_bits=16)
    ones = place({"columns": np.ones(KINDS["columns"][0], np.float32)}, mesh_for(mode))
    m = np.asarray(tx.step(ones, ones, tx.init(ones))[1].m["columns"])
    assert not np.array_equal(*np.split(m, 2, axis=1))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_shards_that_would_cut_blocks_are_refused(mode):
    tx, whole = adamw(0.01, moment_bits=8), {"w": np.ones((2, 32), np.float32)}
    params = place(whole, mesh_for(mode), {"w": P(None, "x")})
    with pytest.raises(ValueError, match=r"params\['w'\] has shards of shape \(2, 16\)"):
        tx.init(params)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="has shards of shape"):
        jax.jit(tx.step)(params, params, tx.init(whole))


def test_two_processes_match_one_device(tmp_path):
    for path in in_two_processes(sharded.__file__, tmp_path):
        with np.load(path) as results:
            for index, leaf in enumerate(jax.tree.leaves(on_one_device(clip_global_norm=1.0))):
                for mode in MODES:
                    assert results[f"{mode}{index}"].tobytes() == np.asarray(leaf).tobytes(), (mode, index)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("size", [1.0, 2.0**70, 2.0**-100])
def test_a_replicated_leaf_counts_once_at_any_magnitude_without_jit(mode, size):
    grads = {"split": size * np.array([3, 4], np.float32), "copied": size * np.array([12], np.float32)}
    grads = place(grads, mesh_for(mode), {"split": P("y"), "copied": P()})
    _, state = CLIPPED.step(grads, grads, CLIPPED.init(grads))
    assert state.grad_norm == 13 * size


def test_replicated_leaves_need_no_collective_and_the_second_step_no_compilation():
    mesh, copies = mesh_for("auto"), dict.fromkeys(KINDS, P())
    params, grads = place(draw(KINDS, 0), mesh, copies), place(gradients(0), mesh, copies)
    state, step = CLIPPED.init(params), in_place(CLIPPED.step)
    hlo = step.lower(params, grads, state).compile().as_text()
    assert handlers_in(hlo) == ["update"] and sizes_of(hlo, r"all-\w+") == []
    for _ in range(2):
        params, state = step(params, grads, state)
    assert step._cache_size() == 1


def test_auto_axes_cut_replicated_parameters_to_their_sharded_state():
    mesh, copies = mesh_for("auto"), dict.fromkeys(KINDS, P())
    state = CLIPPED.init(place(draw(KINDS, 0), mesh))
    arguments = place(draw(KINDS, 0), mesh, copies), place(gradients(0), mesh, copies), state
    compiled = jax.jit(CLIPPED.step).lower(*arguments).compile()
    assert sizes_of(compiled.as_text(), "all-gather") == []
    expected = CLIPPED.step(draw(KINDS, 0), gradients(0), CLIPPED.init(draw(KINDS, 0)))
    assert_same_trees(compiled(*arguments), expected)


def test_a_whole_training_step_over_auto_axes_keeps_its_weights_sharded():
    def train(params, batch, state):
        return CLIPPED.step(params, jax.grad(lambda p: jnp.sum(batch @ p["w"]))(params), state)

    params, batch = {"w": np.ones((8, 6), np.float32)}, np.ones((4, 8), np.float32)
    placed = place(params | {"batch": batch}, mesh_for("auto"), {"w": P(None, "y"), "batch": P("x")})
    arguments = {"w": placed["w"]}, placed["batch"], CLIPPED.init({"w": placed["w"]})
    compiled = jax.jit(train).lower(*arguments).compile()
    assert sizes_of(compiled.as_text(), "all-gather") == []
    assert_same_trees(compiled(*arguments), train(params, batch, CLIPPED.init(params)))


@pytest.mark.parametrize(
    ("mode", "backend"), [("auto", None), ("explicit", "custom_call"), ("explicit", "jnp")]
)
def test_a_vmap_over_a_sharded_axis_gathers_nothing(mode, backend):
    def first_norm(grads, backend=backend):
        tx = adamw(0.01, clip_global_norm=1.0, backend=backend)
        return tx.step(grads, grads, tx.init(grads))[1].grad_norm

    grads = place(
        {"w": np.outer([1, 2, 4, 8], [3, 4]).astype(np.float32)}, mesh_for(mode), {"w": P("x", "y")}
    )
    compiled = jax.jit(jax.vmap(first_norm)).lower(grads).compile()
    assert sizes_of(compiled.as_text(), "all-gather") == []
    assert compiled(grads).tolist() == [5, 10, 20, 40]
    if mode == "auto":
        with pytest.raises(ValueError, match="cannot run over Auto mesh axes under vmap"):
            jax.jit(jax.vmap(functools.partial(first_norm, backend="custom_call"))).lower(grads)


def test_a_shard_map_over_some_axes_leaves_the_rest_to_the_compiler():
    mesh = mesh_for("auto")

    @jax.jit
    @jax.shard_map(mesh=mesh, axis_names={"x"}, in_specs=P("x"), out_specs=P())
    def norm(grads):
        return CLIPPED.step(grads, grads, CLIPPED.init(grads))[1].grad_norm

    grads = place({"w": np.array([[1, 2], [2, 4]], np.float32)}, mesh, {"w": P("x", "y")})
    compiled = norm.lower(grads).compile()
    assert sizes_of(compiled.as_text(), "all-gather") == [] and compiled(grads) == 5


def test_a_replica_that_was_cast_to_varying_still_counts_once():
    @jax.jit
    @jax.shard_map(mesh=mesh_for("auto"), in_specs=(P(), P("x")), out_specs=P())
    def norm(params, grads):
        params = jax.lax.pcast(params, "x", to="varying")
        return CLIPPED.step(params, jax.lax.pmean(grads, "x"), CLIPPED.init(params))[1].grad_norm

    assert norm(jnp.ones(2), jnp.array([2.0, 3.0, 4.0, 5.0])) == 5


@pytest.mark.parametrize("backend", [None, "jnp"])
def test_a_replica_that_was_cast_to_varying_is_no_shard_once_accumulated(backend):
    options = {"clip_value": 100.0, "clip_global_norm": 100.0, "moment_bits": 16}
    tx = adamw(0.01, accumulate_steps=2, backend=backend, **options)

    @jax.jit
    @jax.shard_map(mesh=mesh_for("auto"), in_specs=P(), out_specs=(P(), P("x")))
    def step(grads):
        params = jax.lax.pcast(grads, "x", to="varying")
        carried = jax.lax.fori_loop(0, 2, lambda _, c: tx.step(c[0], grads, c[1]), (params, tx.init(params)))
        return carried[1].grad_norm, carried[1].m[None]

    norm, m = step(jnp.ones(64))
    assert norm == 8
    assert_same_trees(*np.asarray(m))


def test_auto_axes_beside_explicit_ones_take_jnp_or_raise():
    kinds = jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((2, 2), ("x", "y"), kinds)
    grads = place({"w": np.array([[1, 2], [2, 4]], np.float32)}, mesh, {"w": P("x", "y")})
    state = CLIPPED.init(grads)
    compiled = jax.jit(CLIPPED.step).lower(grads, grads, state).compile()
    assert handlers_in(compiled.as_text()) == [] == sizes_of(compiled.as_text(), "all-gather")
    assert compiled(grads, grads, state)[1].grad_norm == 5
    with pytest.raises(ValueError, match="beside Explicit"):
        jax.jit(adamw(0.01, clip_global_norm=1.0, backend="custom_call").step).lower(grads, grads, state)


@pytest.mark.parametrize("moment_bits", [None, 8])
def test_auto_axes_take_leaves_of_any_shape(moment_bits):
    shapes = {"empty": (0, 4), "scalar": (), "odd": (3, 5), "short": (7,), "block": (32,), "split": (2, 32)}
    tree = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    tx = adamw(0.01, clip_global_norm=1.0, moment_bits=moment_bits)
    placed = place(tree, mesh_for("auto"), dict.fromkeys(tree, P()) | {"split": P("y")})
    compiled = jax.jit(tx.step).lower(placed, placed, tx.init(placed)).compile()
    assert sizes_of(compiled.as_text(), "all-gather") == []
    assert_same_trees(compiled(placed, placed, tx.init(placed)), tx.step(tree, tree, tx.init(tree)))


def test_a_gradient_that_would_have_to_be_gathered_is_named():
    mesh = mesh_for("explicit")
    params, grads = place(draw(KINDS, 0), mesh), place(gradients(0), mesh, SPECS | {"rows": P(None, "x")})
    with pytest.raises(ValueError, match=r"grads\['rows'\] is sharded as .*, but params\['rows'\]"):
        CLIPPED.step(params, grads, CLIPPED.init(params))


def test_a_gradient_that_was_not_averaged_over_replicas_is_named():
    def step(params, grads):
        return CLIPPED.step(params, grads, CLIPPED.init(params))[0]

    mapped = jax.shard_map(step, mesh=mesh_for("auto"), in_specs=(P(), P("x")), out_specs=P("x"))
    with pytest.raises(ValueError, match=r"grads\['w'\] varies along the mesh axes \['x'\]"):
        jax.eval_shape(mapped, {"w": jnp.ones(2)}, {"w": jnp.ones(4)})


def over_devices(how, function):
    """`function` of each row, on two devices, with no record of what varies between them."""
    if how == "pmap":
        return jax.pmap(function)
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    each = lambda rows: jax.tree.map(lambda x: x[None], function(rows[0]))  # noqa: E731
    return jax.jit(jax.shard_map(each, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False))


def first_state(method="step", **options):
    tx = adamw(0.01, **options)

    def state(grads):
        state = tx.init(grads)
        for _ in range(options.get("accumulate_steps", 1)):
            _, state = tx.step(grads, grads, state) if method == "step" else tx.update(grads, state, grads)
        return state

    return state


@pytest.mark.parametrize(
    ("how", "options"),
    [
        ("pmap", {"clip_global_norm": 1.0}),
        ("shard_map", {"clip_global_norm": 1.0, "accumulate_steps": 2}),
        ("shard_map", {"clip_tensor_norm": 1.0, "backend": "jnp"}),
        ("shard_map", {"clip_global_norm": 1.0, "clip_value": 5.0, "method": "update"}),
    ],
)
def test_devices_that_may_hold_shards_raise_unless_their_norms_agree(how, options):
    # Whichever result is used, the check is not dropped.
    norms = over_devices(how, lambda grads: first_state(**options)(grads).grad_norm)
    assert norms(np.float32([[3, 4], [3, 4]])).tolist() == [5, 5]
    for rows in [[3, 0], [0, 4]], [[3, 4], [3, np.nan]]:
        with pytest.raises(
            (ValueError, jax.errors.JaxRuntimeError), match=r'check_vma=True.*norm_group="self"'
        ):
            jax.block_until_ready(norms(np.float32(rows)))


def test_devices_that_only_skip_raise_when_their_verdicts_differ():
    skips = over_devices("pmap", lambda grads: first_state(skip_nonfinite=True)(grads).skipped)
    assert skips(np.float32([[1], [2]])).tolist() == [False, False]
    assert skips(np.float32([[np.inf], [np.nan]])).tolist() == [True, True]
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="check_vma=True"):
        jax.block_until_ready(skips(np.float32([[1], [np.inf]])))


@pytest.mark.parametrize("how", ["pmap", "check_vma=True"])
def test_an_ensemble_asks_for_a_norm_on_each_device(how):
    def norm(grads):
        return first_state(clip_global_norm=1.0, norm_group="self", accumulate_steps=2)(grads).grad_norm

    if how == "pmap":
        norms = jax.pmap(norm)
    else:
        norms = jax.shard_map(
            lambda x: norm(x)[None], mesh=mesh_for("auto"), in_specs=P("x"), out_specs=P("x")
        )
    assert jax.jit(norms)(np.float32([[3, 0], [0, 4]])).tolist() == [3, 4]


def test_a_partial_shard_map_that_cannot_be_checked_is_refused():
    options = {"axis_names": {"x"}, "in_specs": P("x"), "out_specs": P(), "check_vma": False}
    norm = jax.shard_map(
        lambda x: first_state(clip_global_norm=1.0)(x).grad_norm, mesh=mesh_for("auto"), **options
    )
    with pytest.raises(ValueError, match="over some axes with check_vma=False"):
        jax.eval_shape(norm, jnp.ones(2))


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_state_is_made_from_shapes_and_their_shardings(mode, bits):
    tx = adamw(0.01, moment_bits=bits, clip_global_norm=1.0, accumulate_steps=2)
    params = place(draw(KINDS, 0), mesh_for(mode))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), params)
    state, expected = tx.init(shapes), tx.init(params)
    assert_same_trees(state, expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (state, expected)), strict=True):
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)
    assert_same_trees(tx.init(jax.eval_shape(lambda: draw(KINDS, 0))), expected)


@pytest.mark.parametrize("method", ["step", "update"])
@pytest.mark.parametrize("sharded_grads", [False, True])
def test_explicit_axes_cut_the_weights_to_state_that_is_split_more_finely(method, sharded_grads):
    mesh, coarse = mesh_for("explicit"), dict.fromkeys(KINDS, P()) | {"both": P("x")}

    def train(params, grads, state):
        if method == "step":
            return CLIPPED.step(params, grads, state)
        updates, state = CLIPPED.update(grads, state, params)
        if not jax.sharding.get_abstract_mesh().empty:
            updates = jax.reshard(updates, coarse)
        return optax.apply_updates(params, updates), state

    expected = jax.jit(train)(draw(KINDS, 0), gradients(0), CLIPPED.init(draw(KINDS, 0)))
    with jax.set_mesh(mesh):
        state = CLIPPED.init(jax.eval_shape(lambda x: x, place(draw(KINDS, 0), mesh)))
        params = place(draw(KINDS, 0), mesh, coarse)
        grads = place(gradients(0), mesh, SPECS if sharded_grads else coarse)
        stepped = jax.jit(train)(params, grads, state)
    assert_same_trees(stepped, expected)
    assert jax.tree.map(jax.typeof, stepped) == jax.tree.map(jax.typeof, (params, state))
    assert not stepped[1].m["rows"].is_fully_replicated


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_conversions_and_readers_keep_the_shards(mode):
    small = adamw(0.01, clip_global_norm=1.0, master_bits=24, moment_bits=8)
    params, state, _ = sharded.run(mode, clip_global_norm=1.0)
    converted = small.convert(state, params)
    alone = small.convert(*on_one_device(clip_global_norm=1.0)[::-1])
    assert_same_trees(converted, alone)
    assert_same_trees(small.moments(converted), small.moments(alone))
    for ours, first in zip(*map(jax.tree.leaves, (converted, small.init(params))), strict=True):
        assert ours.sharding.is_equivalent_to(first.sharding, ours.ndim)
    for tree in *small.moments(converted), small.master_weights(params, converted):
        assert all(tree[x].sharding.is_equivalent_to(params[x].sharding, params[x].ndim) for x in KINDS)
