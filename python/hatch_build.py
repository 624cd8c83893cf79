"""Builds the native library with cargo and puts it and cupool.pth in the wheel."""

import json
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

CRATE = Path(__file__).resolve().parent
LIBRARY = "libcupool_python.so"


def build_library() -> Path:
    """Runs cargo, and returns the library wherever the user's cargo settings put it."""
    if shutil.which("cargo") is None:
        raise RuntimeError("building cupool needs Rust's cargo (https://rustup.rs) and g++")
    command = ["cargo", "build", "--release", "--message-format=json-render-diagnostics"]
    output = subprocess.check_output(command, cwd=CRATE, text=True)
    files = (name for line in output.splitlines() for name in json.loads(line).get("filenames", []))
    return next(Path(name) for name in files if name.endswith(LIBRARY))


class CargoHook(BuildHookInterface):
    """The library is loaded with ctypes, so one wheel serves every Python version."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        platform = sysconfig.get_platform().replace("-", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
        # Python reads .pth files in the order of their names. An editable install puts the package
        # on the path with one whose name starts with "_", which comes before this one.
        build_data["force_include"][str(CRATE / "cupool.pth")] = "cupool.pth"
        if version == "editable":
            shutil.copy(build_library(), CRATE / "cupool")
        else:
            build_data["force_include"][str(build_library())] = f"cupool/{LIBRARY}"
