"""The cases with replicas that were recorded from TensorFlow."""

import contextlib
import itertools

import numpy as np
import pytest
from replica_helpers import each, mirrored, refused, variable

import fusestep as fs
from fusestep.distribute import examples
from support import recorded
from support.recorded import ERRORS, EXAMPLE_VARIABLES, SUMS, WEIGHTS, assert_close, cases, decode

pytestmark = [
    pytest.mark.usefixtures("quick_compiler"),
    pytest.mark.filterwarnings("ignore:run.. has compiled", "ignore:no variable matches"),
]


_MIRRORED_IN_RUN = ("ON_WRITE", "replica"), ("AUTO", "replica")


def write(v, op, argument):
    getattr(v, op)(argument)


def expected_of(case):
    """The error and the copies afterwards, with our own behaviour in place of TensorFlow's defects."""
    error, after = ERRORS.get(case["error"]), decode(case["after"])
    if case["id"].endswith(("MEAN replica scatter_mul", "MEAN replica scatter_div")):
        return NotImplementedError, None
    is_mirrored_in_run = (case["synchronization"], case["context"]) in _MIRRORED_IN_RUN
    if is_mirrored_in_run and after is not None and (after != after[0]).any():
        return ValueError, None  # the copies would diverge
    if case["quirk"] == "the remainder of the integer division is lost":
        after[0] += decode(case["values"])[0] - after.sum(0, dtype=after.dtype)
    return error, after


@cases("distributed")
def test_variables(case):
    check_variable(case, use_var_policy=False)


@cases("distributed", lambda case: case["replicas"] == 4 or case["op"] in ("create", "scatter_min"))
def test_policies_select_the_same_rules(case):
    check_variable(case, use_var_policy=True)


def check_variable(case, use_var_policy):
    strategy, op, initial = mirrored(case["replicas"], use_var_policy), case["op"], decode(case["initial"])
    modes = {key: case[key].lower() for key in ("synchronization", "aggregation")}
    if op == "create":
        with pytest.raises(ERRORS[case["error"]]):
            variable(strategy, initial[0], **modes)
        return
    v = variable(strategy, initial[0], **modes)
    if (initial != initial[0]).any():
        v._array = strategy.per_replica(initial)._stacked  # which a run would compile a program for
    arguments = decode(case["values"])
    if case["indices"]:
        arguments = list(map(fs.IndexedSlices, arguments, case["indices"]))

    error, after = expected_of(case)
    in_replica = case["context"] == "replica"
    with refused(error, strategy=strategy, unchanged=[v]) if error else contextlib.nullcontext():
        if op == "read":
            read = each(strategy, strategy.run(v.value)) if in_replica else v.value()[None]
        elif in_replica:
            strategy.run(write, args=(v, op, strategy.per_replica(arguments)))
        else:
            write(v, op, arguments[0])
    if not error and op == "read":
        assert_close(read, decode(case["read"]), SUMS)
    elif not error:
        assert_close(each(strategy, v), after, SUMS)


@cases("adam_weight_decay", lambda case: case["replicas"] > 1)
def test_adam_weight_decay(case):
    strategy = mirrored(case["replicas"])
    with strategy.scope():
        optimizer, variables = recorded.make_optimizer(case), recorded.make_variables(case)
    apply = strategy.function(lambda grads: optimizer.apply_gradients(zip(grads, variables, strict=True)))
    for step in case["steps"]:
        grads = strategy.per_replica(decode(step["grads"]))
        for _ in range(step["repeat"]):
            apply(grads)
        for copies in strategy.local_results(variables):
            assert_close([np.asarray(copy) for copy in copies], decode(step["values"]), WEIGHTS)
    recorded.assert_final_state(optimizer, variables, case["final"])


@cases("clipping", lambda case: len(case["grads"]) > 1)
def test_all_reduce_sum_gradients(case):
    strategy = mirrored(len(case["grads"]))

    def reduce(grads):
        return fs.all_reduce_sum_gradients((grad, str(position)) for position, grad in enumerate(grads))

    for pairs in strategy.local_results(strategy.run(reduce, (strategy.per_replica(decode(case["grads"])),))):
        assert [int(position) for _, position in pairs] == [pair["position"] for pair in case["result"]]
        assert_close([grad for grad, _ in pairs], decode([pair["grad"] for pair in case["result"]]), SUMS)


@cases("accumulator", lambda case: case["replicas"] > 1)
def test_accumulator(case):
    strategy = mirrored(case["replicas"])
    with strategy.scope():
        accumulator = fs.GradientAccumulator()
    for op in case["ops"]:
        if op["op"] == "accumulate":
            strategy.run(accumulator, (strategy.per_replica(decode(op["grads"])),))
        elif op["op"] == "reset":
            strategy.run(accumulator.reset)
        else:
            accumulator.reset()
        steps, sums = strategy.run(lambda: (accumulator.step, accumulator.gradients))
        assert each(strategy, steps).tolist() == op["step"]
        assert_close(list(strategy.local_results(sums)), decode(op["gradients"]), SUMS)
        assert_close(accumulator.gradients, decode(op["cross_replica_gradients"]), SUMS)
        assert accumulator.step == op["step"][0]


def make_optimizer(case):
    kind = fs.AdamWeightDecay if case["optimizer"]["type"] == "AdamWeightDecay" else examples.SGD
    return kind(**case["optimizer"]["args"])


def build(case, strategy):
    """A function that takes a step and returns the replicas' losses, and the model's variables by name."""
    if case["model"] == "single_loss":
        step, layer = examples.single_loss_example(lambda: make_optimizer(case), strategy, **case["args"])
        return step, vars(layer)
    with strategy.scope() if strategy else contextlib.nullcontext():
        if case["model"] == "batchnorm":
            model_fn, dataset_fn, layer = examples.batchnorm_example(
                lambda: make_optimizer(case), **case["args"]
            )
        else:
            model_fn, dataset_fn, layer = examples.minimize_loss_example(make_optimizer(case), **case["args"])
    batches, train = dataset_fn(), strategy and strategy.function(model_fn)

    def step():
        if not strategy:
            return np.asarray(model_fn(next(batches)))[None]
        batch = strategy.per_replica(itertools.islice(batches, case["replicas"]))
        return each(strategy, train(batch))

    return step, vars(getattr(layer, "dense", layer)) | vars(layer)


def check_example(case, strategy):
    step, variables = build(case, strategy)
    variables["kernel"].assign(decode(case["kernel"]))
    for expected in case["steps"]:
        assert_close(step(), decode(expected["loss"]), (1e-4, 1e-3 if case["model"] == "batchnorm" else 1e-6))
        for name, value in expected["variables"].items():
            assert_close(variables[name].numpy(), decode(value), EXAMPLE_VARIABLES, name)


@cases("examples", lambda case: not case["quirk"])
def test_examples(case):
    check_example(case, mirrored(case["replicas"]))


@cases(
    "examples", lambda case: not case["quirk"] and case["replicas"] == 1 and case["model"] != "single_loss"
)
def test_examples_without_a_strategy(case):
    check_example(case, None)


@cases("examples", lambda case: case["quirk"])
def test_every_optimizer_trains_gamma_and_beta_too(case):
    """The averages are as recorded. The rest follows the gradients in closed form, on the host."""
    strategy, count = mirrored(case["replicas"]), case["replicas"]
    step, variables = build(case, strategy)
    variables["kernel"].assign(decode(case["kernel"]))
    names = ("gamma", "beta", "kernel")
    optimizer, twins = (
        make_optimizer(case),
        [fs.Variable(variables[x], name=variables[x].name) for x in names],
    )
    for at, expected in enumerate(case["steps"]):
        d = np.zeros((count, 8))
        if case["args"]["renorm"]:
            batches = (at * count + np.arange(count)) % case["args"]["batch_per_epoch"]
            means = 60 + np.arange(8) + 100 * batches[:, None]
            d = (means - each(strategy, variables["renorm_mean"])) / each(
                strategy, variables["renorm_stddev"]
            )
        gamma, beta, kernel = (twin.numpy().reshape(8) for twin in twins)
        grads = [16 * d.sum(0) * kernel, 16 * count * kernel, 16 * (d * gamma + beta).sum(0)[:, None]]
        optimizer.apply_gradients(zip([grad.astype(np.float32) for grad in grads], twins, strict=True))
        step()
        wanted = {name: decode(value) for name, value in expected["variables"].items()}
        for name, value in (wanted | {name: x.numpy() for name, x in zip(names, twins, strict=True)}).items():
            assert_close(variables[name].numpy(), value, EXAMPLE_VARIABLES, name)
    assert variables["beta"].numpy().all()
