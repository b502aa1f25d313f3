"""Private: words the errors about tensors that Python finds before any back end sees them."""


def unsupported_dtype(label: str, dtype: object) -> TypeError:
    return TypeError(f"{label} has the unsupported dtype {dtype}; use float32, float64, float16 or bfloat16")


def unsupported_device(label: str, device: object) -> ValueError:
    return ValueError(
        f"{label} is on the device {device}; off the CPU, only PyTorch and CuPy arrays on CUDA can be used"
    )


def mixed_devices(label: str, device: object, other_label: str, other_device: object) -> ValueError:
    return ValueError(
        f"{label} is on {device or 'the CPU'}, but {other_label} is on {other_device or 'the CPU'}; all "
        "must be on one device, and on a GPU from one framework"
    )


def missing(label: str) -> TypeError:
    return TypeError(f"{label} must be an array, not None")


def read_only(label: str) -> ValueError:
    return ValueError(f"{label} is read-only, but is written in place")


def needs_master(label: str) -> TypeError:
    return TypeError(
        f"{label} is float16, which needs a float32 master: use fusestep.AdamW, or update float32 "
        "parameters and pass the float16 ones as cast_out"
    )
