"""Whatever a signal handler raises, and wherever, a step, a save and a load happen wholly or not at all."""

import contextlib
import functools
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from checkpoints.front_ends import Arrays, Jax, PyTorch, Replicas, Variables
from support.signals import signalled
from support.snapshots import snapshot


class Preempted(Exception):
    pass


# TimeoutError is an OSError. The package catches that and the last three for its own reasons.
ERRORS = [KeyboardInterrupt, SystemExit, Preempted, TimeoutError, ValueError, TypeError, RuntimeError]
SEED = 0
# How many points of each call are tried. Half are among the last ones, where the call takes effect.
POINTS = {Arrays: 80, Variables: 80, PyTorch: 50, Replicas: 12, Jax: 8}
STATEFUL = [Arrays, Variables, Replicas, PyTorch]

# A handler's exception is dropped if it lands in a weak reference's callback, and leaves a file to be closed
# by its last reference if it lands right after `open`.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def trained(front_end, steps):
    trainer = front_end()
    for _ in range(steps):
        trainer.step()
    return trainer


def everything(trainer):
    return trainer.state(), snapshot([np.asarray(weight) for weight in trainer.weights])


def choose_points(rng, total, wanted):
    late = rng.sample(range(total)[-wanted:], min(wanted // 2, total))
    return sorted({*late, *rng.sample(range(total), min(wanted // 2, total))})


@pytest.fixture
def elsewhere():
    """Makes a call on another thread, which would wait for ever for a lock that an interrupt left held."""
    pool = ThreadPoolExecutor(1)
    yield lambda call: pool.submit(call).result(timeout=300)
    pool.shutdown(wait=False)


@pytest.mark.parametrize(
    ("front_end", "verb", "steps_before"),
    [
        *((each, "step", steps) for each in POINTS for steps in (0, 1)),
        *((each, "load", steps) for each in STATEFUL for steps in (0, 1)),
        *((each, "save", 1) for each in STATEFUL),
    ],
)
def test_a_signal_leaves_the_old_state_or_the_new(front_end, verb, steps_before, tmp_path, elsewhere):
    (folder := tmp_path / "folder").mkdir()
    old_file, path, rng = tmp_path / "old", folder / "state", random.Random(SEED)
    trained(front_end, 3).save(old_file)

    def attempt(position=None, error=KeyboardInterrupt, *, call=True):
        shutil.copy(old_file, path)
        trainer = trained(front_end, steps_before)
        action = trainer.step if verb == "step" else functools.partial(getattr(trainer, verb), path)
        points, place, raised = signalled(action if call else lambda: None, position, error)
        assert os.listdir(folder) == ["state"], place
        seen = [elsewhere(lambda: everything(trainer))]
        if verb == "save":
            trainer.load(path)
        # One more step shows damage to anything that is cached.
        elsewhere(trainer.step)
        return [*seen, everything(trainer)], points, place, raised

    old, (new, points, _, _) = attempt(call=False)[0], attempt()
    assert old != new and points
    for position in choose_points(rng, points, POINTS[front_end]):
        outcome, _, place, raised = attempt(position, rng.choice(ERRORS))
        assert outcome == new or (raised and outcome == old), place


def test_whoever_catches_a_signal_that_ended_a_trace_can_save(tmp_path, monkeypatch):
    trainer, leave = Replicas(), contextlib._GeneratorContextManager.__exit__

    def interrupted(manager, *details):
        """A signal at the start of `__exit__` leaves the generator suspended, inside its scope."""
        if manager.gen.__qualname__ == "VariableTrace.current":
            raise KeyboardInterrupt
        return leave(manager, *details)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
        patch.setattr(contextlib._GeneratorContextManager, "__exit__", interrupted)
        trainer.step()
    trainer.save(tmp_path / "state")
    assert caught.traceback and trainer.state() == Replicas().state()


@pytest.mark.parametrize("front_end", STATEFUL)
def test_signals_beside_a_stepping_thread_leave_only_states_that_whole_steps_reach(front_end, tmp_path):
    rng, path, rounds, burst = random.Random(SEED), tmp_path / "state", POINTS[front_end] // 2, 3
    twin, trainer, reader = trained(front_end, 1), trained(front_end, 1), front_end()
    reached = [None, twin.state()]

    def check(state, place):
        while len(reached) <= state[0]:
            twin.step()
            reached.append(twin.state())
        assert state == reached[state[0]], place

    calls = [functools.partial(trainer.save, path), functools.partial(trainer.load, path), trainer.step]
    points = {call: signalled(call)[0] for call in calls}
    if front_end is PyTorch:
        # As in PyTorch, a state dict holds the live tensors, so the caller must keep a step out of a save.
        del calls[0]
    with ThreadPoolExecutor(1) as pool:
        for _ in range(rounds):
            call = rng.choice(calls)
            writer = pool.submit(lambda: [trainer.step() for _ in range(burst)])
            _, place, _ = signalled(call, rng.randrange(points[call]), rng.choice(ERRORS))
            writer.result(timeout=300)
            check(trainer.state(), place)
            reader.load(path)
            check(reader.state(), place)
    assert os.listdir(tmp_path) == ["state"]
