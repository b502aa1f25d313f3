"""Measures the peak memory of this process."""

import ctypes
import gc
import re
from pathlib import Path


def peak_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def reset_peak() -> None:
    """Lower the peak to what is now in use."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or an allocation could hide in freed, still resident memory
    Path("/proc/self/clear_refs").write_text("5")
