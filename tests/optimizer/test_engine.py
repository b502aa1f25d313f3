"""What the private engine offers to adapters: groups, shared counts, a host's skip and an all-reduce."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from fusestep import _arrays
from fusestep._engine.engine import Engine
from fusestep._engine.table import BoundTable
from fusestep.kernels.protocol import Clipping, StepOptions
from fusestep.kernels.tables import Group, Groups, Rows, Tally
from fusestep.testing._floats import F32
from support.problems import Problem, Row, assert_same_problem, make_row
from support.snapshots import refused
from support.specification import check_step

DEFAULT = Group(0.9, 0.999, 1e-8, 0.01)


def engine_step(
    backend,
    problem,
    groups=(DEFAULT,),
    group_of_row=None,
    counts=None,
    count_of_row=None,
    tally=None,
    **options,
):
    table = Groups(groups, group_of_row or [0] * len(problem.rows))
    table.rates[table.group_of_row] = problem.column("lr")
    counts = np.array(problem.column("step"), np.int64) - 1 if counts is None else counts
    state = {name: _arrays.read(name, problem.column(name)) for name in ("param", "grad", "m", "v", "v_max")}
    params, grads = state.pop("param"), state.pop("grad")
    clipping = Clipping(problem.clip_value, problem.clip_tensor_norm, problem.clip_global_norm)
    rows, settings = Rows(table, counts, count_of_row), StepOptions(clipping, problem.skip_nonfinite)
    return BoundTable(Engine(backend), params, state, rows, settings, grads=grads, tally=tally).step(
        **options
    )


def random_problem(count, **row_options):
    rng = np.random.default_rng(0)
    return Problem([make_row(rng, (33,), **row_options) for _ in range(count)])


def of_gradients(*grads, **options):
    rows = [Row(*(np.array(x, F32) for x in ([1] * len(g), g, [0] * len(g), [0] * len(g)))) for g in grads]
    return Problem(rows, **options)


def test_each_row_follows_its_own_group(backend):
    groups = [DEFAULT, Group(0.5, 0.9, 1e-2, 0.3, keras_eps=True, amsgrad=True), DEFAULT._replace(eps=0.1)]
    group_of_row, rng = [1, 0, 2, 2, 1], np.random.default_rng(0)
    rows = [
        make_row(
            rng, (33,), amsgrad=groups[i].amsgrad, weight_decay=groups[i].weight_decay, lr=0.1**i, step=4
        )
        for i in group_of_row
    ]
    after = Problem(rows).placed()
    result = engine_step(backend, after, groups, group_of_row)
    for i, old, new in zip(group_of_row, rows, after.rows, strict=True):
        alone = Problem([old], groups[i][:2], groups[i].eps, "keras" if groups[i].keras_eps else "torch")
        check_step(alone, Problem([new]), result)


@pytest.mark.parametrize("clip", ["clip_value", "clip_global_norm"])
def test_maximize_is_a_step_with_the_gradient_negated(backend, clip):
    problem = Problem(random_problem(2).rows, **{clip: 0.5})
    maximized, negated = problem.placed(), problem.placed()
    engine_step(backend, maximized, [DEFAULT._replace(maximize=True)])
    engine_step(backend, negated, grad_multiplier=-1.0)
    assert_same_problem(maximized, negated)


def test_a_shared_count_advances_once_and_only_with_a_gradient(backend):
    problem = random_problem(5, step=8)
    problem.rows[0].grad = problem.rows[4].grad = None
    after, counts = problem.placed(), np.array([7, 7], np.int64)
    check_step(
        problem, after, engine_step(backend, after, counts=counts, count_of_row=np.array([0, 0, 0, 0, 1]))
    )
    assert counts.tolist() == [8, 7]


def test_a_host_may_skip_a_finite_step(backend):
    problem = random_problem(2)
    after, counts = problem.placed(), np.zeros(2, np.int64)
    assert engine_step(backend, after, counts=counts, skip=True).skipped
    assert_same_problem(after, problem)
    assert not counts.any()


def on_ranks(backend, problems):
    """Steps each problem on a thread. Row 0 is a shard, and is all-reduced; any other is a replica."""
    meeting, posted = threading.Barrier(len(problems), timeout=60), []

    def reduce(measures):
        posted.append((float(measures.sum_squares[0]), float(measures.largest[0])))
        meeting.wait()
        squares, largest = zip(*posted, strict=True)
        measures.sum_squares[0], measures.largest[0] = sum(squares), max(largest)

    with ThreadPoolExecutor(len(problems)) as pool:
        return list(pool.map(lambda problem: engine_step(backend, problem, reduce=reduce), problems))


def test_ranks_agree_on_a_norm_that_counts_a_replica_once(backend):
    ranks = [of_gradients(shard, [12], clip_global_norm=6.5) for shard in ([3], [4], [])]
    assert [result.grad_norm for result in on_ranks(backend, ranks)] == [13, 13, 13]
    whole = SimpleNamespace(grad_norm=13.0, skipped=False)
    for shard, after in zip(([3], [4], []), ranks, strict=True):
        check_step(of_gradients(shard, [12], clip_global_norm=6.5, known_norm=13), after, whole)


@pytest.mark.parametrize("options", [{"clip_global_norm": 1}, {"skip_nonfinite": True}], ids=str)
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_bad_gradient_on_one_rank_makes_all_skip(backend, options, bad):
    ranks = [of_gradients(shard, [12], **options) for shard in ([3], [bad], [])]
    assert [result.skipped for result in on_ranks(backend, ranks)] == [True] * 3


def test_a_rank_whose_shard_has_no_gradient_still_gets_the_reduced_norm(backend):
    ranks = [of_gradients([5], [12], clip_global_norm=1) for _ in range(2)]
    ranks[1].rows[0].grad = None
    assert [result.grad_norm for result in on_ranks(backend, ranks)] == [13, 13]


def test_an_accumulated_sum_is_reduced_too(backend):
    problem, tally = of_gradients([0, 0], clip_global_norm=1), Tally(1)
    sums, term = (
        _arrays.read("sums", problem.column("grad")),
        _arrays.read("grads", [np.array([1.5, 2], F32)]),
    )
    for _ in range(2):
        Engine(backend).accumulate(sums, term, tally=tally)

    def add_another_rank(measures):
        measures.sum_squares += 144

    assert engine_step(backend, problem, tally=tally, reduce=add_another_rank).grad_norm == 13
    assert not tally.terms.any() and not tally.batches.any()


def test_a_failed_reduction_writes_nothing(backend):
    problem, counts = of_gradients([3, 4], clip_global_norm=1), np.zeros(1, np.int64)

    def fail(_):
        raise ConnectionError("a rank has gone")

    with refused(ConnectionError, unchanged=[problem.labelled_arrays(), counts]):
        engine_step(backend, problem, counts=counts, reduce=fail)
