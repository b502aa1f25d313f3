"""Nested dicts, lists, tuples and named tuples, as arguments and as results."""

import collections
import itertools

import numpy as np
import pytest

import fusestep as fs
from fusestep.testing._floats import F32
from support.snapshots import refused, snapshot

Layer = collections.namedtuple("Layer", "w b")
NAMES = ["head.0", "head.1", "layers.0.w", "layers.0.b", "layers.1.w", "layers.1.b"]


def nested(leaves):
    a, b, c, d, e, f = leaves
    return {"layers": [Layer(c, d), Layer(e, f)], "head": (a, b), "unused": {}}


def arrays(seed):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=size).astype(F32) for size in range(1, 7)]


def test_an_optimizer_steps_a_tree_as_it_does_the_leaves():
    leaves, flat, decays = arrays(0), arrays(0), [0.0, 0.1, 0.2, 0.3, 0.4, 0.5]
    tree_opt = fs.AdamW(nested(leaves), weight_decay=nested(decays), clip_global_norm=1)
    flat_opt = fs.AdamW(flat, weight_decay=decays, clip_global_norm=1)
    tree_opt.accumulate(nested(arrays(1))), flat_opt.accumulate(arrays(1))
    assert tree_opt.step().tensor_norms == nested(flat_opt.step().tensor_norms)
    tree_opt.step(nested(arrays(2))), flat_opt.step(arrays(2))
    assert snapshot(leaves) == snapshot(flat)
    assert snapshot(tree_opt.moments()[1]) == snapshot(nested(flat_opt.moments()[1]))
    masters = tree_opt.master_weights()
    assert (type(masters["head"]), type(masters["layers"]), type(masters["layers"][0])) == (
        tuple,
        list,
        Layer,
    )
    assert [key for key in tree_opt.state_dict() if key.startswith("m/")] == [f"m/{name}" for name in NAMES]


def test_a_tree_resumes_from_a_file(tmp_path):
    first, second = (fs.AdamW(nested(arrays(0))) for _ in range(2))
    first.step(nested(arrays(1)))
    first.save(tmp_path / "state")
    second.load(tmp_path / "state")
    assert snapshot(second) == snapshot(first)


def test_the_functions_take_trees():
    def run(wrap):
        p, g, m, v, sums = arrays(0), arrays(1), arrays(2), [abs(x) for x in arrays(3)], arrays(4)
        norms = [fs.global_norm(wrap(g)), fs.accumulate(wrap(sums), wrap(g))]
        for step in (1, 2):
            fs.adamw_update(*map(wrap, (p, g, m, v)), step=step)
        fs.adamw_update(*map(wrap, (p, g, m, v)), step=wrap(range(3, 9)))
        return snapshot([p, m, v, sums]), norms, fs.clip_by_global_norm_(wrap(g), 1), snapshot(g)

    assert run(nested) == run(list)


def test_one_value_stands_for_a_whole_branch():
    leaves = arrays(0)
    opt = fs.AdamW(nested(leaves), lr_scale={"layers": [0.0, 1.0], "head": 1.0, "unused": 1.0})
    opt.step(nested(arrays(1)) | {"head": None})
    assert [(x != old).any() for x, old in zip(leaves, arrays(0), strict=True)] == [False] * 4 + [True] * 2


def test_flat_arguments_still_give_lists_and_sorted_dicts():
    assert type(fs.AdamW(Layer(np.ones(1), np.ones(1))).master_weights()) is list
    assert list(fs.AdamW({"b": np.ones(1), "a": np.ones(1)}).master_weights()) == ["a", "b"]


@pytest.mark.parametrize(
    ("change", "error", "fragment"),
    [
        ({"head": (np.ones(1),)}, ValueError, "grads['head'] has 1 entries, but params['head'] has 2"),
        ({"head": np.ones(2)}, TypeError, "grads['head'] must be a list or a tuple"),
        ({"unused": {"x": None}}, ValueError, "has the unknown 'x'"),
        (
            {"layers": [None, Layer(np.ones(5), np.ones(9))]},
            ValueError,
            "grads['layers'][1].b has shape (9,)",
        ),
        ({"layers": [None, collections.namedtuple("Other", "b w")(None, None)]}, ValueError, "fields"),
        ({"head": ([np.ones(1)], None)}, TypeError, "grads['head'][0] must be a NumPy"),
    ],
)
def test_gradients_of_another_form_are_refused(change, error, fragment):
    opt = fs.AdamW(params := nested(arrays(0)))
    with refused(error, fragment, unchanged=[opt, params]):
        opt.step(nested(arrays(1)) | change)


def test_the_leaves_alone_do_not_pass_for_the_tree():
    opt = fs.AdamW([[np.ones(1)], [np.ones(1)]])
    with refused(TypeError, "grads[0] must be a list", unchanged=opt):
        opt.step([np.ones(1), np.ones(1)])


def test_a_leaf_that_is_replaced_is_noticed():
    opt = fs.AdamW(params := {"a": {"w": np.ones(2)}})
    params["a"]["w"] = np.ones(2)
    with refused(ValueError, "params['a']['w'] was replaced"):
        opt.step({"a": {"w": np.ones(2)}})


@pytest.mark.parametrize("tree", [{"a": {"b": 1}, "a.b": 2}, {"a": {0: 1, "0": 2}}])
def test_leaves_that_would_share_a_name_are_refused(tree):
    with refused(ValueError, "params['a']", "both be saved"):
        fs.AdamW(tree)


def test_a_list_that_contains_itself_is_refused():
    (endless := [np.ones(1)]).append(endless)
    with refused(ValueError, "grads is nested more than 64 deep"):
        fs.global_norm(endless)


@pytest.mark.parametrize("params", [[np.ones(1)], [[np.ones(1)]]], ids=["flat", "nested"])
@pytest.mark.parametrize("name", ["weight_decay", "lr_scale"])
def test_an_endless_iterator_of_settings_is_refused(params, name):
    with refused(ValueError, name, "entries"):
        fs.AdamW(params, **{name: itertools.repeat(0.1)})
