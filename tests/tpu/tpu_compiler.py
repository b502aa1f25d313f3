"""Compiles programs with the real TPU compiler, for TPUs that are not there, and reads the result."""

import functools
import math
import re
from typing import NamedTuple

import libtpu_offline  # noqa: F401  (before JAX can load libtpu)

# isort: split
import jax
import numpy as np
from jax.experimental import topologies

# Four chips each.
TOPOLOGIES = {"v4": "v4:2x2x1", "v5e": "v5e:2x2", "v5p": "v5p:2x2x1", "v6e": "v6e:2x2"}

_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "collective-permute", "reduce-scatter")
# A transpose or a reshape that moves nothing has become a bitcast by now.
_MOVES = ("copy", "copy-start", "transpose", "reshape", "pad", "slice", "concatenate", "bitcast-convert")


@functools.cache
def devices(generation):
    return topologies.get_topology_desc(TOPOLOGIES[generation], "tpu").devices


def mesh(generation, shape=(1,), axis_type=jax.sharding.AxisType.Auto):
    """Of one chip, unless `shape` says more. The axes are "x" and "y"."""
    chips = np.array(devices(generation)[: math.prod(shape)]).reshape(shape)
    return jax.sharding.Mesh(chips, ("x", "y")[: len(shape)], axis_types=(axis_type,) * len(shape))


def placed(tree, mesh, spec_of=lambda leaf: jax.P()):
    """Stand-ins for the tree's arrays, on the mesh."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec_of(x))), tree
    )


class Instruction(NamedTuple):
    name: str
    type: str
    opcode: str
    rest: str

    @property
    def elements(self):
        """Of its largest result."""
        shapes = re.findall(r"\[([\d,]*)\]", self.type)
        return max((math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes), default=0)

    @property
    def is_prefetch(self):
        """XLA stages some arrays in the chip's fast memory, marked S(n), and then reads them from there."""
        ends = re.findall(r"{[^}]*}", self.type)[:2]
        return self.opcode == "copy-start" and sum("S(" in layout for layout in ends) == 1


class Program:
    """`function`, compiled for the mesh. `arguments` come from `placed`."""

    def __init__(self, mesh, function, *arguments, **jit_options):
        # Pallas learns from the mesh which TPU it is lowering for.
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            compiled = jax.jit(function, **jit_options).lower(*arguments).compile()
        self.text = compiled.as_text()
        self.memory = compiled.memory_analysis()
        self.bytes_accessed = compiled.cost_analysis()["bytes accessed"]

    @functools.cached_property
    def instructions(self):
        """Those that run on their own. What is inside a fusion never reaches memory."""
        fused = set(re.findall(r" fusion\(.*?calls=%([\w.\-]+)", self.text))
        computations = re.findall(
            r"^(?:ENTRY )?%([\w.\-]+) [^\n]*{\n(.*?)^}", self.text, re.MULTILINE | re.DOTALL
        )
        line = re.compile(r"^ +(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z][a-z\-]*)\((.*)", re.MULTILINE)
        return [
            Instruction(*found)
            for name, body in computations
            if name not in fused
            for found in line.findall(body)
        ]

    def kernels(self, name=""):
        """The Pallas kernels. Ours are named "fusestep_update" and "fusestep_norm"."""
        return [x for x in self.instructions if '"tpu_custom_call"' in x.rest and name in x.name]

    def collectives(self):
        """Inside fusions too."""
        pattern = rf"^ +(?:ROOT )?%([\w.\-]+) = (.*?) ({'|'.join(_COLLECTIVES)})(?:-start)?\((.*)"
        return [Instruction(*found) for found in re.findall(pattern, self.text, re.MULTILINE)]

    def copies(self, at_least):
        """Instructions that only move or rearrange an array of `at_least` this many elements."""
        return [
            x
            for x in self.instructions
            if x.opcode in _MOVES and x.elements >= at_least and not x.is_prefetch
        ]
