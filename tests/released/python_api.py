"""The public Python interface as lines of text, and the changes that would break a program that uses it."""

import abc
import argparse
import ast
import contextlib
import enum
import importlib
import inspect
import re
import runpy
import textwrap
from pathlib import Path
from unittest import mock

import fusestep as fs
from fusestep.distribute import examples

CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
MODULES = [
    "fusestep",
    "fusestep.distribute",
    "fusestep.distribute.examples",
    "fusestep.flax",
    "fusestep.jax",
    "fusestep.numba",
    "fusestep.rules",
    "fusestep.testing",
    "fusestep.torch",
    "fusestep.transformers",
]
# Special methods that give a class no operator. Stored pickles cover those that load it.
_PLUMBING = {
    "init",
    "new",
    "post_init",
    "repr",
    "str",
    "setattr",
    "delattr",
    "reduce",
    "getnewargs",
    "getstate",
    "setstate",
}


def exported():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def only_returned():
    """What has no public name, but is handed to users."""
    tx = fs.jax.adamw(1.0)
    yield from ((f"tx.{name}", getattr(tx, name)) for name in ("init", "step", "update"))
    yield "AdamWState", type(tx.init({}))
    contexts = []
    fs.distribute.MirroredStrategy().run(lambda: contexts.append(fs.distribute.get_replica_context()))
    yield "ReplicaContext", type(contexts[0])
    normalization = examples.batchnorm_example(examples.SGD)[-1]
    yield "BatchNormalization", type(normalization)
    yield "Dense", type(normalization.dense)


class _Shown(str):
    __repr__ = str.__str__


def _default(value):
    if value is inspect.Parameter.empty:
        return value
    if isinstance(value, enum.Enum):
        return str(value)
    return _Shown(value.__name__) if callable(value) else value


def signature(function, *, bound=False):
    """Without annotations, which no call depends on."""
    parameters = list(inspect.signature(function).parameters.values())[bound:]
    plain = [each.replace(annotation=each.empty, default=_default(each.default)) for each in parameters]
    return str(inspect.Signature(plain))


def _is_ours(cls):
    return cls.__module__.startswith("fusestep")


def constructor(cls):
    """The signature, or None for a class that only the library makes."""
    makers = [maker for maker in (cls.__init__, cls.__new__) if inspect.isfunction(maker)]
    if not makers or issubclass(cls, enum.Enum):
        return None
    found = signature(makers[0], bound=True)
    return None if found.startswith("(_") or cls.__name__.startswith("_") else found


def _assigned(cls):
    """The attributes that its methods give an instance. Generated methods have no source, and add none."""
    for method in filter(inspect.isfunction, vars(cls).values()):
        with contextlib.suppress(OSError):
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))):
                match node:
                    case ast.Attribute(ast.Name("self"), name, ast.Store()):
                        yield name


def members(cls):
    """Each public attribute and operator that our own classes give it, by name."""
    if issubclass(cls, enum.Enum):
        return dict(cls.__members__)
    ours = list(filter(_is_ours, cls.__mro__))
    names = {
        name for base in ours for name in [*vars(base), *inspect.get_annotations(base), *_assigned(base)]
    }
    found = {name: inspect.getattr_static(cls, name, None) for name in sorted(names)}
    return {
        name: member
        for name, member in found.items()
        if not name.startswith("_")
        or (name.endswith("__") and inspect.isfunction(member) and name[2:-2] not in _PLUMBING)
    }


def member_signature(name, member):
    function = getattr(member, "__func__", member)
    if not inspect.isfunction(function) or (name.startswith("_") and name != "__call__"):
        return ""
    return signature(function, bound=not isinstance(member, staticmethod))


def _member_lines(cls):
    for name, member in members(cls).items():
        value = f" = {member.value!r}" if isinstance(member, enum.Enum) else ""
        yield f".{name}{member_signature(name, member)}{value}"
        if getattr(member, "fset", None):
            yield f".{name} can be set"
        if isinstance(member, classmethod | staticmethod):
            yield f".{name} needs no instance"


def _class_lines(cls, paths):
    """What a public base class has is listed there."""
    bases = [base for base in cls.__mro__[1:] if base in paths]
    inherited = {line for base in bases for line in _member_lines(base)}
    foreign = next(base for base in cls.__mro__ if not _is_ours(base) and base is not abc.ABC)
    yield " is a class"
    if foreign is not object:
        yield f" extends {foreign.__module__.partition('.')[0]}.{foreign.__name__}"
    yield from (f" extends {paths[base]}" for base in bases)
    yield from filter(None, [constructor(cls)])
    yield from (line for line in _member_lines(cls) if line not in inherited)


def options():
    """Each command with each of its flags, and that flag's choices."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.side_effect = SystemExit
        try:
            runpy.run_module("fusestep", run_name="__main__")
        except SystemExit:
            parser = parse.call_args.args[0]
    for command, subparser in parser._subparsers._group_actions[0].choices.items():
        for action in subparser._actions:
            yield command, (action.option_strings or [action.dest])[-1], action.choices or ()


def _command_lines():
    for command, flag, choices in options():
        yield f"python -m fusestep {command} {flag}"
        yield from (f"python -m fusestep {command} {flag} {choice}" for choice in choices)


def describe():
    things = dict([*exported(), *only_returned()])
    paths = {thing: path for path, thing in things.items() if isinstance(thing, type)}
    lines = []
    for path, thing in things.items():
        if isinstance(thing, type):
            lines += [path + line for line in _class_lines(thing, paths)]
        else:
            lines.append(path + (signature(thing) if callable(thing) else ""))
    return [*lines, *(f"fusestep.info has {key}" for key in fs.info()), *_command_lines()]


def _parameters(line):
    """The positional ones in order, those that may be named, each one's default or None, and any stars."""
    found = ast.parse(f"def f{line[line.index('(') :]}: pass").body[0].args
    positional = [each.arg for each in found.posonlyargs + found.args]
    keywords = [each.arg for each in found.kwonlyargs]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    return (
        positional,
        {each.arg for each in found.args + found.kwonlyargs},
        {
            name: node and ast.unparse(node)
            for name, node in zip(positional + keywords, defaults, strict=True)
        },
        {star for star, present in {"*": found.vararg, "**": found.kwarg}.items() if present},
    )


def _broken_parameters(released, current):
    """The parameters that some call of the released signature can no longer pass, or leave out, as it did."""
    old_order, old_names, old_defaults, old_stars = _parameters(released)
    order, names, defaults, stars = _parameters(current)
    moved = {name for place, name in enumerate(old_order) if order[place : place + 1] != [name]}
    taken_from_star = set(order[len(old_order) :]) if "*" in old_stars else set()
    changed = {name for name, default in old_defaults.items() if default not in (None, defaults.get(name))}
    required = {name for name, default in defaults.items() if name not in old_defaults and not default}
    return moved | taken_from_star | changed | required | (old_names - names) | (old_stars - stars)


def _spellings(line):
    """The names by which a changelog may speak of a line: a flag, a key, or a path with its module or not."""
    if line.startswith(("python -m ", "fusestep.info has ")):
        return {line.split()[-1]}
    path = re.match(r"[\w.]+", line)[0]
    module = max((each for each in ["", *MODULES] if path.startswith(each)), key=len)
    return {path, path.removeprefix(f"{module}.")}


def _entries(changelog):
    """For each item or paragraph, the names in its code spans, a dotted one with all of its endings."""
    for entry in re.split(r"\n(?=\n|[-|#])", changelog):
        names = re.findall(r"[\w.-]*\w|\*+", " ".join(re.findall(r"`([^`]+)`", entry)))
        yield {name.split(".", cut)[-1] for name in names for cut in range(name.count(".") + 1)}


def breaks(released, current, changelog=""):
    """The changes that no entry of `changelog` lists, by naming the thing and each parameter that changed."""
    calls = {line.partition("(")[0]: line for line in current if "(" in line}
    entries = list(_entries(changelog))
    gone_classes = [line for line in released if line.endswith(" is a class") and line not in current]
    found = []
    for line in released:
        now = calls.get(line.partition("(")[0]) if "(" in line else None
        broken = _broken_parameters(line, now) if now else set()
        if line in current or (now and not broken):
            continue
        # An entry that removes a class need not list the class's members.
        owner = next((each for each in gone_classes if line.startswith(each.split()[0] + ".")), line)
        if not any(entry & _spellings(owner) and broken <= entry for entry in entries):
            names = " and ".join(f"`{name}`" for name in [min(_spellings(owner), key=len), *sorted(broken)])
            found.append(f"{line} is now {now or 'gone'}, and no entry of CHANGELOG.md names {names}")
    return found
