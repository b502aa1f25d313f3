"""The benchmark's workloads in miniature, and who runs them."""

from fusestep._bench.workloads import StepWorkload, gpt2_shapes, make_workloads, small_shapes

TINY = make_workloads(gpt2_shapes(width=8, layers=1, vocabulary=50, context=4), small_shapes(5), 1000)
STEPS = [name for name, workload in TINY.items() if isinstance(workload, StepWorkload)]
AFTER_BACKWARD = [f"{name}-after-backward" for name in ("plain", "clipped", "mixed", "small")]
WITHOUT_AUTOGRAD = [name for name in TINY if name not in AFTER_BACKWARD]
# The runners that are always installed, and the workloads of each.
ALWAYS_INSTALLED = {
    "fusestep-numpy": WITHOUT_AUTOGRAD,
    "fusestep-torch": WITHOUT_AUTOGRAD,
    "fusestep-optim": [name for name in STEPS if name != "accumulated"],
    "torch": list(TINY),
    "torch-stock": STEPS,
}
ENTRIES = [(name, workload) for name, workloads in ALWAYS_INSTALLED.items() for workload in workloads]
