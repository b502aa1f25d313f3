"""What `define` accepts and refuses, and when a function is traced again."""

import copy
import math
import pickle

import numpy as np
import pytest

import fusestep as fs
from fusestep.rules import define


def branches_on_an_element(p, g, *, lr):
    if g > 0:  # here
        return p
    return p - lr


def branches_on_the_step(p, g, *, step):
    return p if step == 1 else p - g  # here


def calls_pythons_max(p, g):
    return max(p, g)  # here


def chains_comparisons(p, g):
    return np.where(0 < g < 1, p, g)  # here


def takes_a_tanh(p, g):
    return p - np.tanh(g)  # here


def takes_an_exp(p, g):
    return p - np.exp(g)  # here


def takes_a_norm(p, g):
    return p - g / np.linalg.norm(g)  # here


def takes_a_mean(p, g):
    return p - g.mean()  # here


def reduces(p, g):
    return p - np.add.reduce(g)  # here


def takes_a_root_by_power(p, g):
    return p - g**0.5  # here


def raises_an_element_to_the_step(p, g, *, step):
    return p - g**step  # here


def uses_math(p, g, *, beta=0.9):
    return p - math.sqrt(beta) * g  # here


def indexes(p, g):
    return p - g[0]  # here


def uses_an_array(p, g):
    return p - np.ones(3) * g  # here


def floors(p, g):
    return p - g // 2  # here


def adds_comparisons(p, g):
    return (p > 0) + (g > 0)  # here


def forgets_parentheses(p, g):
    return np.where(p > 0 & g, p, g)  # here


def inverts_a_bool(p, g, *, step):
    return np.where(~(step == 1), p, g)  # here


def returns_too_much(p, g):
    return p, g  # here


def returns_nothing(p, g):
    p -= g  # here


def returns_words(p, g):
    return "p"  # here


def never_ends(p, g):
    while True:
        p = p + g  # here


@pytest.mark.parametrize(
    ("function", "cure"),
    [
        (branches_on_an_element, "np.where"),
        (branches_on_the_step, "step or lr.*np.where"),
        (calls_pythons_max, "np.maximum"),
        (chains_comparisons, "join conditions with &"),
        (takes_a_tanh, "np.tanh is not supported: a rule may use"),
        (takes_an_exp, "np.exp cannot be applied to an element"),
        (takes_a_norm, "np.norm is not supported"),
        (takes_a_mean, r"\.mean is not supported"),
        (reduces, "np.add.reduce is not supported"),
        (takes_a_root_by_power, "np.sqrt"),
        (raises_an_element_to_the_step, "whole exponent"),
        (uses_math, "function of math"),
        (indexes, "indexing"),
        (uses_an_array, "state of the rule"),
        (floors, "floor_divide cannot be applied to an element"),
        (adds_comparisons, r"np.where\(condition, 1.0, 0.0\)"),
        (forgets_parentheses, "parentheses"),
        (inverts_a_bool, "np.logical_not"),
        (returns_too_much, "returns 2 results, but must return 1; end it with `return p`"),
        (returns_nothing, "returns 0 results"),
        (returns_words, "a str cannot be part of the formula"),
        (never_ends, "at most 2000 operations"),
    ],
)
def test_a_refusal_has_the_line_and_the_cure(function, cure):
    with pytest.raises(TypeError, match=cure) as refusal:
        define()(function)
    assert f'File "{__file__}", line' in str(refusal.value)
    assert str(refusal.value).endswith("# here")


@pytest.mark.parametrize(
    ("states", "function", "error", "words"),
    [
        ({"m": "small"}, None, ValueError, "must be one of"),
        (dict.fromkeys("abcde", "exact"), None, ValueError, "at most 4 states"),
        *(({name: "exact"}, None, ValueError, "rename") for name in ("step", "master", "residual", "sum")),
        ({"m": "signed"}, lambda p, g, *, lr: p, TypeError, r"must take \(p, g, m, \*"),
        ({"m": "signed", "v": "positive"}, lambda p, g, v, m: p, TypeError, r"\(p, g, m, v, \*"),
        ({}, lambda p, g, lr: p, TypeError, "must take"),
        ({}, lambda p, g, **hyper: p, TypeError, "name each hyper-parameter"),
        ({}, lambda p, g, *, clip_value=1: p, ValueError, "'clip_value'"),
        ({}, lambda p, g, *, lazy_rows=False: p, ValueError, "'lazy_rows'"),
        ({}, lambda p, g, *, initial_lr=1: p, ValueError, "'initial_lr'"),
        ({}, lambda p, g, *, steps=1: p, ValueError, "'steps'"),
        ({}, lambda p, g: p + np.random.default_rng().normal(), ValueError, "a random number"),
        ({}, np.add, TypeError, "Python function"),
        ({"m": "signed"}, lambda p, g, m: (None, m), TypeError, "new weight"),
        ({"v": "positive"}, lambda p, g, v: (p, v + g), ValueError, 'declare it "signed"'),
        ({}, lambda p, g, *, lr: sum(g * (lr + n) for n in range(33)), ValueError, "33 different scalars"),
    ],
)
def test_a_definition_that_cannot_work_is_refused(states, function, error, words):
    with pytest.raises(error, match=words):
        define(**states)(function)


def test_define_without_its_parentheses_names_the_cure():
    with pytest.raises(TypeError, match=r"@define\(\)"):
        define(lambda p, g: p)


@define(m="signed")
def in_place(p, g, m, *, lr, beta=0.5):
    alias, rate = m, lr
    m *= beta
    m += g
    rate *= 2
    p -= rate * alias + lr
    return p, m


def test_a_rule_is_callable_on_arrays_and_leaves_them_alone():
    p, g, m = np.full((3, 2), [[1.0], [2.0], [4.0]])
    new_p, new_m = in_place(p, g, m, step=1, lr=0.25)
    assert (new_p.tolist(), new_m.tolist()) == ([-1.25] * 2, [4.0] * 2)
    assert (p.tolist(), m.tolist()) == ([1.0] * 2, [4.0] * 2)
    assert fs.rules.sgd(p, g, lr=0.5, step=1)[0].tolist() == [0.0] * 2
    assert isinstance(in_place, fs.rules.Rule)


@pytest.mark.parametrize(
    "make_scratch", [np.zeros_like, np.ones_like, lambda g: g**0, lambda g: np.add(1.0, 2.0, out=+g)]
)
def test_a_scratch_array_is_changed_in_place_whatever_it_held(make_scratch):
    @define()
    def rule(p, g, *, lr):
        scratch = make_scratch(g)
        np.multiply(g, lr, out=scratch)
        return p - scratch

    p = np.zeros(1)
    fs.update(rule, p, np.ones(1), lr=0.25, backend="reference")
    assert p[0] == -0.25


def test_a_trace_takes_the_branch_that_the_types_of_real_arguments_select():
    @define()
    def rule(p, g, *, step, gain=0.5):
        usual = isinstance(g, np.ndarray) and isinstance(step, int) and isinstance(gain, float)
        return p - gain * g if usual and np.isscalar(gain) else p

    p = np.zeros(1)
    fs.update(rule, p, np.ones(1), backend="reference")
    assert p[0] == -0.5


@pytest.mark.parametrize("rule", [in_place, fs.rules.lion, fs.rules.adamw])
def test_a_rule_is_pickled_by_its_name(rule):
    assert pickle.loads(pickle.dumps(rule)) is rule
    assert copy.deepcopy(rule) is rule
    assert b"._" not in pickle.dumps(rule)


def descend(p, g, *, lr):
    return p - lr * g


def test_a_rule_that_was_made_by_a_call_is_pickled_with_its_function():
    assert pickle.loads(pickle.dumps(define()(descend)))(3.0, 1.0, lr=2.0) == 1.0


GAIN = 1.0


@pytest.mark.parametrize("changed", ["global", "closure", "item"])
def test_a_rule_whose_constants_have_changed_is_refused(changed, monkeypatch):
    factor, settings = 1.0, {"gain": 1.0}

    @define()
    def rule(p, g, *, ascends=False):
        return p + (g if ascends else -g) * (GAIN * factor * settings["gain"])

    p, g = np.zeros(1), np.ones(1)
    opt = fs.Optimizer(p, rule, backend="reference")
    fs.update(rule, p, g, backend="reference")
    uses = [lambda: fs.Optimizer(p, rule), lambda: setattr(opt, "ascends", True)]
    if changed == "item":
        settings["gain"] = 2.0
    else:
        uses.append(lambda: fs.update(rule, p, g, backend="reference"))
        if changed == "global":
            monkeypatch.setitem(globals(), "GAIN", 2.0)
        else:
            factor = 2.0
    for use in uses:
        with pytest.raises(
            ValueError, match=r"has changed since it was defined.*make that a hyper-parameter"
        ):
            use()
    assert p[0] == -1
