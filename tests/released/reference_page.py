"""Writes docs/reference.md from the public names' signatures and docstrings."""

import inspect
import itertools
from pathlib import Path

import c_abi
import python_api

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"
_HEAD = """# Reference

Every public name, with its arguments and the start of its docstring; `help()` has the rest. What neither this
manual nor the C headers name is private. A program that keeps to these works in every later release,
except where the [changelog](../CHANGELOG.md) gives an upgrade step.
"""
# Keras is not among the packages that this page is made with.
_KERAS = """## `fusestep.keras`

See [Keras](keras.md).

- `AdamW(*args, skip_nonfinite=False, master_bits=None, moment_bits=None, seed=0, **kwargs)`<br>\
`keras.optimizers.AdamW` in one fused pass. The other arguments, and all the methods, are Keras's.
"""
# By the start of a name: the section, and the pages that explain it.
_SECTIONS = {
    "fusestep.distribute.examples.": ("`fusestep.distribute.examples`", "[Replicas](distribute.md)"),
    "BatchNormalization": ("`fusestep.distribute.examples`", "[Replicas](distribute.md)"),
    "Dense": ("`fusestep.distribute.examples`", "[Replicas](distribute.md)"),
    "fusestep.distribute.": ("`fusestep.distribute`", "[Replicas](distribute.md)"),
    "ReplicaContext": ("`fusestep.distribute`", "[Replicas](distribute.md)"),
    "fusestep.flax.": ("`fusestep.flax`", "[Flax and Equinox](flax.md)"),
    "fusestep.jax.": ("`fusestep.jax`", "[JAX](jax.md)"),
    "fusestep.numba.": ("`fusestep.numba`", "[Numba](numba.md)"),
    "fusestep.rules.": ("`fusestep.rules`", "[Update rules](rules.md)"),
    "fusestep.testing.": ("`fusestep.testing`", "[Testing](testing.md)"),
    "fusestep.torch.": ("`fusestep.torch`", "[PyTorch](pytorch.md)"),
    "fusestep.transformers.": ("`fusestep.transformers`", "[Training frameworks](hosts.md)"),
    "fusestep.": ("`fusestep`", "[Usage](usage.md) and [Variables](variables.md)"),
}


def _summary(thing):
    # These would inherit a docstring that says nothing about them.
    inherits = not isinstance(thing, type) and getattr(thing, "__name__", None) != "__call__"
    own = inspect.getdoc(thing) if inherits else thing.__doc__
    return " ".join((own or "").strip().split("\n\n")[0].split())


def _entry(name, thing):
    summary = _summary(thing)
    return f"- `{name}`" + (f"<br>{summary}" if summary else "")


def _class(name, cls, public):
    bases = [base for base in cls.__mro__[1:] if base in public]
    yield _entry(name + (python_api.constructor(cls) or ""), cls)
    if bases:
        yield f"  - All that `{bases[0].__name__}` has."
    inherited = {key for base in bases for key in python_api.members(base)}
    own = {key: member for key, member in python_api.members(cls).items() if key not in inherited}
    bare = []
    for key, member in own.items():
        arguments = python_api.member_signature(key, member)
        if arguments or isinstance(member, property):
            yield "  " + _entry(f".{key}{arguments}", getattr(member, "__func__", member))
        elif not key.startswith("_"):
            bare.append(f"`.{key}`")
    if bare:
        yield "  - " + ", ".join(bare)


def _python_sections():
    things = dict([*python_api.exported(), *python_api.only_returned()])
    public = {thing for thing in things.values() if isinstance(thing, type)}
    sections = {}
    for path, thing in things.items():
        prefix = next(filter(path.startswith, _SECTIONS), "fusestep.jax.")
        name = path.removeprefix(prefix) or path
        if isinstance(thing, type):
            lines = _class(name, thing, public)
        else:
            lines = [_entry(name + python_api.signature(thing), thing)]
        sections.setdefault(_SECTIONS[prefix], []).extend(lines)
    for (title, pages), lines in sections.items():
        yield f"## {title}\n\nSee {pages}.\n\n" + "\n".join(lines) + "\n"


def _c_section():
    return (
        "## C\n\n[fusestep.h](../csrc/include/fusestep.h) and "
        "[fusestep_cuda.h](../csrc/include/fusestep_cuda.h) describe\n"
        "each function, struct and constant. See [The C library](c-api.md).\n\n"
        + "".join(f"- `{name}`\n" for name in c_abi.function_names(c_abi.headers()))
    )


def _command_section():
    lines = []
    for command, group in itertools.groupby(python_api.options(), lambda option: option[0]):
        flags = ", ".join(f"`{flag}`" for _, flag, _ in group if flag != "--help")
        lines.append(f"- `python -m fusestep {command}`" + (f": {flags}" if flags else ""))
    return (
        "## Commands and environment\n\nEach command explains itself with `--help`.\n\n"
        + "\n".join(lines)
        + "\n- `FUSESTEP_NUM_THREADS`, `FUSESTEP_ISA`: see [Usage](usage.md).\n"
    )


def text():
    return "\n".join([_HEAD, *_python_sections(), _KERAS, _c_section(), _command_section()])
