"""fusestep.distribute on four CPU devices. It asks for them itself, so it needs a process of its own."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import fusestep as fs
import fusestep.distribute
import fusestep.jax
from bench.targets import Target
from fusestep._bench.runner import Runner
from fusestep._bench.timing import time_interleaved
from fusestep._bench.workloads import BETAS, LR, MAX_NORM, WEIGHT_DECAY, gpt2_shapes

TARGETS = {
    "run_over_jax": Target("function() with apply_gradients, time over the same in JAX", "x", at_most=1.15),
    "run_vs_optax": Target("function() with apply_gradients, speed vs shard_map with optax", "x"),
    "tiny_run_over_jax": Target("the same on four tiny tensors, time over JAX's", "x"),
    "tiny_tracing": Target("run() on four tiny tensors, time over function()'s", "x"),
    "lazy_vs_eager": Target("1,000 variables on the devices, lazy speed vs eager", "x", at_least=3.0),
    "lazy_scope_vs_eager": Target("1,000 variables before their first use, lazy speed vs eager", "x"),
}

Shapes = tuple[tuple[int, ...], ...]

_REPLICAS = 4
_EPS = 1e-8
# Keras adds epsilon before the bias correction, and optax after. With this one their first steps are alike.
_OPTAX_EPS = _EPS / math.sqrt(1 - BETAS[1])
_AXIS = "replica"


def _draw(shapes: Shapes, seed: int) -> list[Any]:
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def _wait(tree: Any) -> Any:
    return jax.block_until_ready(tree)  # type: ignore[no-untyped-call]


class _Run(Runner):
    def __init__(self, strategy: fusestep.distribute.MirroredStrategy, shapes: Shapes) -> None:
        self._train = strategy.function(self._step)
        with strategy.scope():
            self._variables = [fs.Variable(weight) for weight in _draw(shapes, 0)]
            self._optimizer = fs.AdamWeightDecay(
                LR, *BETAS, _EPS, weight_decay_rate=WEIGHT_DECAY, global_clipnorm=MAX_NORM
            )
        self._grads = strategy.per_replica(_draw(shapes, 1 + replica) for replica in range(_REPLICAS))

    def _step(self, grads: list[jax.Array]) -> None:
        self._optimizer.apply_gradients(zip(grads, self._variables, strict=True))

    def run(self) -> None:
        self._train(self._grads)
        _wait(self._variables[-1]._array)  # a program's results are ready together

    def weights(self) -> list[Any]:
        return [variable.numpy() for variable in self._variables]


class _TracedEachTime(_Run):
    def __init__(self, shapes: Shapes) -> None:
        strategy = fusestep.distribute.MirroredStrategy(jax.devices("cpu")[:_REPLICAS])
        super().__init__(strategy, shapes)
        self._train = lambda grads: strategy.run(self._step, (grads,))


class _Direct(Runner):
    """One psum and `fusestep.jax.adamw`, under shard_map and jit with donation."""

    def __init__(self, shapes: Shapes) -> None:
        mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:_REPLICAS]), (_AXIS,))
        each, same = jax.P(_AXIS), jax.P()  # type: ignore[no-untyped-call]

        def step(params: Any, grads: Any, state: Any) -> Any:
            return self.update(params, jax.lax.psum([g[0] for g in grads], _AXIS), state)  # type: ignore[no-untyped-call]

        self.tx, params = self.optimizer(), _draw(shapes, 0)
        self._params, self._state = jax.device_put(
            (params, self.tx.init(params)), jax.NamedSharding(mesh, same), may_alias=False
        )
        own = [_draw(shapes, 1 + replica) for replica in range(_REPLICAS)]
        self._grads = jax.device_put(
            list(map(np.stack, zip(*own, strict=True))), jax.NamedSharding(mesh, each)
        )
        mapped = jax.shard_map(step, mesh=mesh, in_specs=(same, each, same), out_specs=same)
        self._step = jax.jit(mapped, donate_argnums=(0, 2))

    def optimizer(self) -> Any:
        return fusestep.jax.adamw(
            LR, *BETAS, _OPTAX_EPS, weight_decay=WEIGHT_DECAY, clip_global_norm=MAX_NORM
        )

    def update(self, params: Any, grads: Any, state: Any) -> Any:
        return self.tx.step(params, grads, state)

    def run(self) -> None:
        self._params, self._state = self._step(self._params, self._grads, self._state)
        _wait(self._params[-1])

    def weights(self) -> list[Any]:
        return [np.array(param) for param in self._params]


class _Optax(_Direct):
    def optimizer(self) -> Any:
        adamw = optax.adamw(LR, *BETAS, _OPTAX_EPS, weight_decay=WEIGHT_DECAY)
        return optax.chain(optax.clip_by_global_norm(MAX_NORM), adamw)

    def update(self, params: Any, grads: Any, state: Any) -> Any:
        updates, state = self.tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state


class _Creation(Runner):
    """With `used`, the time includes the first access, and lasts until every copy is on its device."""

    def __init__(self, *, lazy: bool, used: bool = True) -> None:
        self._lazy, self._used = lazy, used
        self._values = _draw(tuple((64 + 4 * at,) for at in range(1000)), 0)

    def prepare(self) -> None:
        self._strategy = fusestep.distribute.MirroredStrategy(jax.devices("cpu")[:_REPLICAS])

    def run(self) -> None:
        with self._strategy.scope(lazy=self._lazy):
            self._variables = [fs.Variable(value) for value in self._values]
        if self._used:
            self._variables[0].value()
            _wait([variable._array for variable in self._variables])

    def release(self) -> None:
        del self._strategy, self._variables


def _step_times(
    shapes: Shapes, peers: dict[str, Callable[[Shapes], _Direct | _Run]], rounds: int
) -> dict[str, float]:
    """Each peer's, as a multiple of ours."""
    ours = _Run(fusestep.distribute.MirroredStrategy(jax.devices("cpu")[:_REPLICAS]), shapes)
    others = {name: peer(shapes) for name, peer in peers.items()}
    for runner in (ours, *others.values()):
        runner.run()
    for name, other in others.items():
        for weight, expected in zip(ours.weights(), other.weights(), strict=True):
            # A step moves each weight by LR. Below 8, a few roundings come to a five-hundredth of that.
            np.testing.assert_allclose(weight, expected, rtol=0, atol=LR / 500, err_msg=name)
    timings = time_interleaved({"ours": ours, **others}, rounds)
    return {name: timings[name].median / timings["ours"].median for name in peers}


def measure(rounds: int) -> dict[str, float]:
    jax.config.update("jax_num_cpu_devices", _REPLICAS)  # type: ignore[no-untyped-call]
    # GPT-2's 148 tensors at a third of their lengths, so that four copies for three runners fit. Below 32 MiB
    # of gradients, it is chance whether malloc reuses XLA's temporaries, which halves or doubles a step.
    shapes = tuple(tuple(math.ceil(length / 3) for length in shape) for shape in gpt2_shapes())
    times = _step_times(shapes, {"jax": _Direct, "optax": _Optax}, rounds)
    tiny = _step_times(((64,),) * 4, {"jax": _Direct, "run": _TracedEachTime}, rounds)
    creations = {
        "eager": _Creation(lazy=False),
        "lazy": _Creation(lazy=True),
        "unused": _Creation(lazy=True, used=False),
    }
    creation = {name: timing.median for name, timing in time_interleaved(creations, rounds).items()}
    return {
        "run_over_jax": 1 / times["jax"],
        "run_vs_optax": times["optax"],
        "tiny_run_over_jax": 1 / tiny["jax"],
        "tiny_tracing": tiny["run"],
        "lazy_vs_eager": creation["eager"] / creation["lazy"],
        "lazy_scope_vs_eager": creation["eager"] / creation["unused"],
    }
