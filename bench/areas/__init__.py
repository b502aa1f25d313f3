"""The benchmarks beside the main race. Each has its own process and its own result files."""

import argparse
import importlib
import json
import sys
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path

from bench.targets import Verdict, format_verdicts
from fusestep._bench.report import describe_setup, format_setup

# Each module has `TARGETS`, and `measure(rounds)`, which gives a value for those that this machine allows.
# Then come the title, and the packages whose versions matter.
AREAS = {
    "calls": ("bench.areas.calls", "The cost of a call", ("torch",)),
    "numba": ("bench.areas.numba_backend", "The Numba back end", ("numba",)),
    "variables": ("bench.areas.variables", "Variables", ("torch",)),
    "sparse": ("bench.areas.sparse", "Sparse gradients", ("torch", "fbgemm-gpu-cpu")),
    "jax": ("bench.areas.jax_step", "JAX", ("jax", "optax")),
    "jax-compile": ("bench.areas.jax_compile", "JAX's compile time", ("jax", "optax")),
    "flax": ("bench.areas.flax_step", "Flax", ("jax", "optax", "flax")),
    "keras": ("bench.areas.keras_step", "Keras", ("keras", "jax", "torch")),
    "distribute": ("bench.areas.distribute", "Replicas", ("jax",)),
    "compact": ("bench.areas.compact", "Compact state", ()),
    "small-state": (
        "bench.areas.small_state",
        "Optimizers with little state",
        ("torch", "bitsandbytes", "torchao"),
    ),
    "in-backward": ("bench.areas.in_backward", "Working during backward", ("torch", "transformers")),
    "hosts": ("bench.areas.hosts", "Trainer and ZeRO-Offload", ("torch", "transformers", "deepspeed")),
    "rules": ("bench.areas.rules", "Update rules", ("numba", "torch", "deepspeed")),
    "compiled": ("bench.areas.compiled", "torch.compile", ("torch",)),
    "sweep": ("bench.areas.sweep", "Model sizes and thread counts", ("torch",)),
    "layouts": ("bench.areas.layouts", "Transposed and channels-last tensors", ()),
}


def measure_and_report(name: str, folder: Path | None, args: argparse.Namespace) -> int:
    print(f"Measuring {name}", file=sys.stderr)
    module_name, title, packages = AREAS[name]
    module = importlib.import_module(module_name)
    verdicts = []
    values = module.measure(args.rounds)
    for key, value in values.items():
        target = module.TARGETS[key]
        has_bounds = (target.at_least, target.at_most) != (None, None)
        verdicts.append(Verdict(target, "Measured", value, target.is_met_by(value) if has_bounds else None))

    setup = describe_setup({}, args.threads, args.rounds)
    versions = {package: metadata.version(package) for package in ("fusestep", *packages)}
    setup = replace(setup, versions=versions | setup.versions)
    report = f"# {title}\n\n{format_setup(setup)}\n\n{format_verdicts(verdicts)}\n"
    print(f"\n{report}")
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.md").write_text(report)
        record = {**asdict(setup), "values": values, "targets": list(map(asdict, verdicts))}
        (folder / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
    return 0
