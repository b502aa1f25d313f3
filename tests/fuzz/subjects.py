"""Small trained optimizers of both kinds, behind the few methods that the fuzzer needs."""

from functools import partial

import ml_dtypes
import numpy as np
import safetensors.numpy

import fusestep as fs
from support.snapshots import snapshot

BF16 = ml_dtypes.bfloat16
COMPACT_FORMS = {"a/b": ((5, 7), BF16), "é": ((33,), np.float32), "": ((), BF16), "none": ((0, 2), BF16)}
FULL_FORMS = COMPACT_FORMS | {"half": ((3,), np.float16), "double": ((2, 2), np.float64)}


def _arrays(forms, seed, outlier=None):
    rng = np.random.default_rng(seed)
    arrays = {
        key: np.array(rng.normal(size=shape), dtype, order="F") for key, (shape, dtype) in forms.items()
    }
    if outlier is not None:
        arrays["é"][0] = arrays["a/b"][0, 0] = outlier
    return arrays


class Adam:
    format_name = "fusestep.AdamW"

    def __init__(self, forms, *, pending=False, **options):
        self.forms, self.params = forms, _arrays(forms, 0)
        self.optimizer = fs.AdamW(self.params, **options)
        self.step()
        if pending:
            self.optimizer.accumulate(_arrays(forms, 1) | {"é": None})

    def entries(self):
        return self.optimizer.state_dict()

    def snapshot(self):
        return snapshot([self.optimizer, self.params])

    def save(self, path):
        self.optimizer.save(path)

    def load(self, source):
        (self.optimizer.load_state_dict if isinstance(source, dict) else self.optimizer.load)(source)

    def step(self, outlier=None):
        self.optimizer.accumulate(_arrays(self.forms, 2, outlier))
        self.optimizer.step()

    def check_moments(self, loaded):
        """No code stands for NaN, and no second moment is negative, or infinite only by conversion."""
        for name, held in self.optimizer.moments()[1].items():
            if (saved := np.asarray(loaded[f"v/{name}"])).dtype == np.float32:
                assert np.isfinite(held[saved < 1e38]).all(), "a finite second moment became infinite"
        with np.errstate(invalid="ignore"):
            m, v = (np.concatenate([x.ravel() for x in each.values()]) for each in self.optimizer.moments())
            assert not (v < 0).any(), "a second moment is negative"
        if np.array_equal(loaded.get("moment_bits"), 8):
            assert not np.isnan([m, v]).any(), "an 8-bit moment is read as NaN"


class Variables:
    format_name = "fusestep.AdamWeightDecay"

    def __init__(self, scratch, *, trained, **options):
        self.scratch, self.optimizer = scratch, fs.AdamWeightDecay(**options)
        others = [3, [True, False], [2j], np.ones((2, 0), np.uint8)]
        self.variables = [fs.Variable(x) for x in [*_arrays(FULL_FORMS, 0).values(), *others]]
        if trained:
            self.step()

    def entries(self):
        self.save(self.scratch)
        return dict(sorted(safetensors.numpy.load_file(self.scratch).items()))

    def snapshot(self):
        slots = [slots for v in self.variables if (slots := self.optimizer._slots.get(v))]
        return snapshot([self.variables, self.optimizer.iterations, slots])

    def save(self, path):
        self.optimizer.save(path, self.variables)

    def load(self, path):
        self.optimizer.load(path, self.variables)

    def step(self, outlier=None):
        self.optimizer.apply_gradients(
            zip(_arrays(FULL_FORMS, 2, outlier).values(), self.variables, strict=False)
        )

    def check_moments(self, loaded):
        """Slots are variables, to which a user may assign anything."""


def families(scratch):
    """Lists of what makes a subject. One's checkpoint loads into any other of its list."""
    bits = [(None, None), (24, 16), (24, 8), (16, 8)]
    for amsgrad in (False, True):
        both = (False, True)
        yield [
            partial(Adam, FULL_FORMS, pending=pending, amsgrad=amsgrad, clip_global_norm=1)
            for pending in both
        ]
        yield [partial(Variables, scratch, trained=trained, amsgrad=amsgrad) for trained in both]
        compact = [
            partial(
                Adam,
                COMPACT_FORMS,
                pending=master == 16,
                amsgrad=amsgrad,
                master_bits=master,
                moment_bits=moment,
            )
            for master, moment in bits
        ]
        yield from [compact, compact]
