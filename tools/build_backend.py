"""meson-python, with an editable install that still imports once its build tools are gone.

meson-python's editable package runs ninja at every import. By default pip builds with tools in a temporary
environment, which it then deletes. So the package is given a script to run in ninja's place.
"""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

import mesonpy
from mesonpy import (
    build_sdist,
    build_wheel,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]

# Without the tools nothing can be rebuilt, so the script refuses libraries that are older than their sources.
_NINJA_WHILE_IT_LASTS = """#!/bin/sh
[ -e {build_tool} ] && exec {ninja} "$@"
changed=$(find {sources} -type f -newer "$0" -print -quit)
[ -z "$changed" ] && exit
echo "$changed has changed since fusestep was built; run pip install -e . again"
exit 1
"""


def build_editable(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    script = Path("build", f"ninja-{sys.implementation.cache_tag}").resolve()
    script.parent.mkdir(exist_ok=True)
    ninja = os.environ.get("NINJA", "ninja")
    script.write_text(
        _NINJA_WHILE_IT_LASTS.format(
            build_tool=shlex.quote(mesonpy.__file__),
            ninja=shlex.quote(shutil.which(ninja) or ninja),
            sources=shlex.quote(os.path.abspath("csrc")),
        )
    )
    script.chmod(0o755)
    os.environ["NINJA"] = str(script)
    return str(mesonpy.build_editable(wheel_directory, config_settings, metadata_directory))
