"""One short training run for each kind of checkpoint. It uses public names only, as a user's program would.

A run saves and loads what a user would, and `observe` gives all that a user can see of it.
"""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import torch
from ml_dtypes import bfloat16

import fusestep as fs
import fusestep.jax
import fusestep.torch

# More than one block of the 8-bit formats, and a tail.
SHAPE = (5, 8)
NARROW = {"bfloat16": bfloat16, "float32": np.float32}
ALL = {**NARROW, "float16": np.float16, "float64": np.float64}
CLIP = {"clip_global_norm": 1.0}
SKIPPED_STEP = 1


def values(seed, dtype=np.float32):
    """From integers, since NumPy may change its random streams."""
    spread = (np.arange(np.prod(SHAPE)) * 7919 + seed * 104729) ** 2 % 2003
    return ((spread - 1001) / 1024).reshape(SHAPE).astype(dtype)


def first_weights(dtypes):
    return {name: values(100 + n, dtype) for n, (name, dtype) in enumerate(dtypes.items())}


def gradients(step, weights):
    grads = {name: values(10 * step + n, weights[name].dtype) for n, name in enumerate(sorted(weights))}
    if step == SKIPPED_STEP:
        grads["float32"][0, 0] = np.inf
    return grads


class Optimizer:
    """fs.AdamW, stopped between two micro-batches, with one parameter a step behind."""

    suffix = ".safetensors"

    def __init__(self, weights, **options):
        self.weights = {name: np.asfortranarray(weight) for name, weight in weights.items()}
        self.optimizer = fs.AdamW(self.weights, 0.01, amsgrad=True, **CLIP, **options)

    def train(self, step):
        if self.optimizer.accumulated:
            self.optimizer.accumulate(gradients(step + 50, self.weights))
            self.optimizer.step()
        idle = {"bfloat16": None} if step == 0 else {}
        self.optimizer.accumulate(gradients(step, self.weights) | idle)

    def save(self, path):
        self.optimizer.save(path)

    def load(self, path):
        self.optimizer.load(path)

    def observe(self):
        opt = self.optimizer
        return {
            "counts": [opt.steps, opt.skipped_steps, opt.accumulated],
            "masters": opt.master_weights(),
            "moments": opt.moments(),
        }


class ListedOptimizer(Optimizer):
    """With the defaults, nothing pending, and parameters known by position."""

    def __init__(self, weights):
        self.weights = weights
        self.optimizer = fs.AdamW(self._listed(weights), skip_nonfinite=True)

    @staticmethod
    def _listed(arrays):
        return [arrays[name] for name in sorted(arrays, reverse=True)]

    def train(self, step):
        self.optimizer.step(self._listed(gradients(step, self.weights)))


class StateDict(Optimizer):
    suffix = ".npz"

    def save(self, path):
        np.savez(path, **self.optimizer.state_dict())

    def load(self, path):
        with np.load(path) as file:
            self.optimizer.load_state_dict(dict(file))


class Variables:
    """AdamWeightDecay, with its configuration beside the checkpoint."""

    suffix = ".safetensors"

    def __init__(self, weights):
        self.variables = {name: fs.Variable(weights[name], name=name) for name in sorted(weights)}
        self.optimizer = fs.create_optimizer(
            0.01,
            20,
            2,
            offset_decay=False,
            amsgrad=True,
            global_clipnorm=1.0,
            exclude_from_weight_decay=["64"],
        )

    @property
    def weights(self):
        return {name: variable.numpy() for name, variable in self.variables.items()}

    def train(self, step):
        grads = gradients(step, self.weights)
        self.optimizer.apply_gradients([(grads[name], v) for name, v in self.variables.items()])

    def save(self, path):
        path.with_suffix(".json").write_text(json.dumps(self.optimizer.get_config(), indent=1) + "\n")
        self.optimizer.save(path, list(self.variables.values()))

    def load(self, path):
        self.optimizer = fs.AdamWeightDecay.from_config(json.loads(path.with_suffix(".json").read_text()))
        for variable in self.variables.values():
            variable.assign(np.zeros(SHAPE, variable.dtype))
        self.optimizer.load(path, list(self.variables.values()))

    def observe(self):
        slots = {
            name: [self.optimizer.get_slot(variable, slot).numpy() for slot in ("m", "v", "vhat")]
            for name, variable in self.variables.items()
        }
        return {"iterations": self.optimizer.iterations.numpy(), "slots": slots}


class EveryDtypeOfVariable(Variables):
    """With the masters of 16-bit variables, and with variables that are never trained."""

    def __init__(self, weights):
        super().__init__(weights)
        self.untrained = [fs.Variable(np.zeros(2, x)) for x in ("?", "i1", "u8", "c8", "c16", bfloat16)]

    def save(self, path):
        for variable in self.untrained:
            variable.assign(np.array([1, 3 - 2j if variable.dtype.kind == "c" else 0]).astype(variable.dtype))
        self.optimizer.save(path, [*self.variables.values(), *self.untrained])

    def load(self, path):
        self.optimizer.load(path, [*self.variables.values(), *self.untrained])

    def observe(self):
        return super().observe() | {"untrained": [v.numpy().view(np.uint8) for v in self.untrained]}


class PickledVariables:
    suffix = ".pickle"

    def __init__(self, weights):
        self.weights = weights
        self.variables = [
            fs.Variable(weights["bfloat16"], name="kept", trainable=False, aggregation="mean"),
            fs.create_autocast_variable(fs.Variable(weights["float32"], name="cast")),
        ]

    def train(self, step):
        for variable in self.variables:
            variable.assign_add(values(step))

    def save(self, path):
        path.write_bytes(pickle.dumps(self.variables))

    def load(self, path):
        self.variables = pickle.loads(path.read_bytes())

    def observe(self):
        with fs.enable_auto_cast_variables(np.float16):
            return {
                v.name: [v.numpy(), np.asarray(v), v.trainable, v.aggregation == fs.VariableAggregation.MEAN]
                for v in self.variables
            }


class TaggedVariable(fs.Variable):
    def __init__(self, value, tag):
        super().__init__(value)
        self.tag = tag


class PickledObjects:
    """Everything else that can be pickled. Training does not change it."""

    suffix = ".pickle"

    def __init__(self, weights):
        self.weights, self.objects = weights, None

    def train(self, step):
        pass

    def save(self, path):
        with fs.distribute.MirroredStrategy(jax.devices()[:1]).scope():
            distributed = fs.Variable(values(1), synchronization="on_read", aggregation="sum")
        self.objects = (
            distributed,
            TaggedVariable(values(2), tag=7),
            fs.IndexedSlices(values(3)[:2], [4, 1], SHAPE),
            fs.WarmUp(0.5, fs.PolynomialDecay(0.5, 8, 0.25, cycle=True), 4, offset_decay=True),
            (fs.VariableSynchronization.ON_READ, fs.VariableAggregation.SUM),
            fs.AdamW(values(4), **CLIP).step(np.eye(*SHAPE)[::-1] * [3, 4, 0, 0, 0, 0, 0, 0]),
        )
        path.write_bytes(pickle.dumps(self.objects))

    def load(self, path):
        self.objects = pickle.loads(path.read_bytes())

    def observe(self):
        distributed, tagged, slices, schedule, modes, result = self.objects
        return {
            "variables": [distributed.numpy(), tagged.numpy(), tagged.tag],
            "modes": (distributed.synchronization, distributed.aggregation) == modes,
            "slices": np.asarray(slices),
            "rates": schedule(np.arange(16)),
            "result": [result.grad_norm, result.skipped],
        }


def _to_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(bfloat16)
    return tensor.detach().numpy()


def _to_torch(array):
    return torch.from_numpy(array.astype(np.float64)).to(getattr(torch, array.dtype.name))


class PyTorch:
    suffix = ".pt"

    def __init__(self, weights, **options):
        self.params = {name: torch.nn.Parameter(_to_torch(weights[name])) for name in sorted(weights)}
        self.optimizer = fusestep.torch.AdamW(self.params.values(), 0.01, amsgrad=True, **CLIP, **options)

    @property
    def weights(self):
        return {name: _to_numpy(param) for name, param in self.params.items()}

    def train(self, step):
        for name, grad in gradients(step, self.weights).items():
            self.params[name].grad = _to_torch(grad)
        self.optimizer.step()

    def save(self, path):
        torch.save(self.optimizer.state_dict(), path)

    def load(self, path):
        self.optimizer.load_state_dict(torch.load(path, weights_only=True))

    def observe(self):
        state = self.optimizer.state
        return {name: jax.tree.map(_to_numpy, dict(state[param])) for name, param in self.params.items()}


class PickledPyTorch(PyTorch):
    """The whole optimizer, which brings its parameters and its options."""

    suffix = ".pickle"

    def save(self, path):
        torch.save(self.optimizer, path)

    def load(self, path):
        self.optimizer = torch.load(path, weights_only=False)
        self.params = dict(zip(self.params, self.optimizer.param_groups[0]["params"], strict=True))


class Jax:
    """Stopped between any micro-batches. A pickle holds the state's class, and its fields by position."""

    suffix = ".pickle"

    def __init__(self, weights, **options):
        self.weights = jax.tree.map(jnp.asarray, weights)
        self.tx = fusestep.jax.adamw(0.01, **{"accumulate_steps": 2} | CLIP | options)
        self.state = self.tx.init(self.weights)
        self.step = jax.jit(self.tx.step)

    def train(self, step):
        self.weights, self.state = self.step(self.weights, gradients(step, self.weights), self.state)

    def save(self, path):
        path.write_bytes(pickle.dumps(jax.device_get(self.state)))

    def load(self, path):
        self.state = pickle.loads(path.read_bytes())

    def observe(self):
        # Flax and Orbax store the fields by name.
        return self.state._asdict()


def _bits(master, moment):
    return {"master_bits": master, "moment_bits": moment, "seed": 2**40 + 7}


# By name: the class, its parameters' dtypes and its options. Stored files depend on these, so only add.
KINDS = {
    "adamw": (Optimizer, ALL, {}),
    "adamw-24-8": (Optimizer, NARROW, _bits(24, 8)),
    "adamw-16-16": (Optimizer, NARROW, _bits(16, 16)),
    "adamw-listed": (ListedOptimizer, NARROW, {}),
    "adamw-state-dict": (StateDict, ALL, {}),
    "adam-weight-decay": (Variables, {"float32": np.float32, "float64": np.float64}, {}),
    "adam-weight-decay-every-dtype": (EveryDtypeOfVariable, ALL, {}),
    "variables": (PickledVariables, NARROW, {}),
    "objects": (PickledObjects, NARROW, {}),
    "torch": (PyTorch, ALL, {}),
    "torch-24-8": (PyTorch, NARROW, _bits(24, 8)),
    "torch-16-16": (PyTorch, NARROW, _bits(16, 16)),
    "torch-pickled": (PickledPyTorch, NARROW, {}),
    "jax-unaccumulated": (Jax, NARROW, {"accumulate_steps": 1}),
    "jax": (Jax, {**NARROW, "float16": np.float16}, {}),
    "jax-24-8": (Jax, NARROW, _bits(24, 8)),
    "jax-16-16": (Jax, NARROW, _bits(16, 16)),
}
STEPS_BEFORE, STEPS_AFTER = range(5), range(5, 8)


def start(kind, weights=None):
    run, dtypes, options = KINDS[kind]
    return run(first_weights(dtypes) if weights is None else weights, **options)


def train(run, steps):
    for step in steps:
        run.train(step)


def seen(run, moment):
    """A flat dict of float64, which holds each of these dtypes exactly."""
    leaves = jax.tree.leaves_with_path({moment: {"weights": run.weights, **run.observe()}})
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.array(leaf).astype(np.float64)
        for path, leaf in leaves
    }


def store(kind, folder):
    """Writes the checkpoint, with what was seen as it was saved and after more steps."""
    run = start(kind)
    train(run, STEPS_BEFORE)
    run.save(folder / f"{kind}{run.suffix}")
    saved = seen(run, "saved")
    train(run, STEPS_AFTER)
    np.savez_compressed(folder / f"{kind}.expected.npz", **saved, **seen(run, "resumed"))
