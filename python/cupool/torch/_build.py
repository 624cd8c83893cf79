"""Compiles allocator.cpp against the installed PyTorch, and keeps the result."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .._errors import Error
from . import _cache

HERE = Path(__file__).resolve().parent
OLDEST_RELEASE = (2, 11)
BUILD_COMMAND = "python -m cupool.torch --build"


class Target:
    """One build of PyTorch, by the folder of its package."""

    def __init__(self, folder: Path, version: str) -> None:
        self.folder, self.version = folder, version
        major, minor = map(int, re.findall(r"\d+", version)[:2])
        if (major, minor) < OLDEST_RELEASE:
            raise Error(f"cupool needs PyTorch 2.11 or later, and this is {version}")
        self.release = 100 * major + minor

    def file_name(self) -> str:
        """Differs whenever the compiled code could. version.py names the commit, and CUDA."""
        digest = hashlib.sha256(platform.machine().encode())
        # Only allocator.cpp is compiled. It includes the other sources.
        sources = sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp")])
        for path in (self.folder / "version.py", *sources):
            digest.update(path.read_bytes())
        return f"allocator-{self.release}-{digest.hexdigest()[:16]}.so"

    def command(self, output: Path) -> list[str]:
        """The compiler's command line."""
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        if shutil.which(compiler[0]) is None:
            raise Error(
                f"cupool compiles its allocator for PyTorch {self.version}, and there is no C++"
                f" compiler {compiler[0]!r}. Install g++ or set CXX. For an image with no compiler,"
                f" run `{BUILD_COMMAND}` in a stage that has one."
            )
        return [
            *compiler,
            "-std=c++17" if self.release <= 212 else "-std=c++20",
            *("-O2", "-shared", "-fPIC", "-fvisibility=hidden", f"-DCUPOOL_TORCH={self.release}"),
            *(f"-isystem{folder}" for folder in (self.folder / "include", *self.cuda_headers())),
            *(str(HERE / "allocator.cpp"), "-o", str(output)),
            # All three are loaded first, so the result needs no path to them.
            *(f"-L{self.folder / 'lib'}", "-lc10", "-lc10_cuda", f"-L{HERE.parent}"),
            "-lcupool_python",
        ]

    def cuda_headers(self) -> list[Path]:
        """PyTorch's wheel brings CUDA's headers in two others: the runtime's, and Triton's."""
        roots = dict.fromkeys([self.folder.parent, *map(Path, filter(None, sys.path))])
        wheels = ("nvidia/cu1*", "nvidia/cuda_runtime", "triton/backends/nvidia")
        found = [it for wheel in wheels for root in roots for it in root.glob(f"{wheel}/include")]
        found += Path(sys.prefix).glob("targets/*/include")
        found.append(Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "include"))
        for header in ("cuda_runtime_api.h", "crt/host_defines.h"):
            if not any((folder / header).exists() for folder in found):
                raise Error(
                    f"cupool compiles its allocator for PyTorch, and cannot find CUDA's {header}."
                    " Install the triton package, or set CUDA_HOME to a CUDA toolkit."
                )
        return found

    def compile(self, work: Path) -> Path:
        """Compiles in the empty folder `work`, and returns the library."""
        output = work / self.file_name()
        # The compiler's intermediate files must be as safe from other users as its output.
        environment = os.environ | {"TMPDIR": str(work)}
        done = subprocess.run(
            self.command(output), env=environment, capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            raise Error(
                f"cupool's allocator does not compile for PyTorch {self.version}:\n"
                + done.stderr[:4000]
            )
        _cache.seal(output)
        return output

    def build(self, folder: Path) -> Path:
        """Compiles into `folder`. The rename keeps a half-written file from being seen."""
        with tempfile.TemporaryDirectory(dir=folder) as work:
            return self.compile(Path(work)).replace(folder / self.file_name())

    def load(self) -> ctypes.CDLL:
        """Loads the build that is in the package or the user's cache, which is made if need be."""
        # Whoever can write in the package can change its Python code too, so this needs no check.
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(HERE / self.file_name()))
        refusals = []
        for folder in _cache.folders():
            try:
                return self._load_or_build(_cache.claim(folder))
            except OSError as error:
                refusals.append(str(error))
        try:
            with tempfile.TemporaryDirectory() as temporary:
                return self._load_or_build(_cache.claim(Path(temporary)))
        except OSError as error:
            raise Error(
                "cupool has no folder in which to compile its allocator for PyTorch. Set"
                f" XDG_CACHE_HOME to a folder of your own, or run `{BUILD_COMMAND}` beforehand.\n"
                + "\n".join([*refusals, str(error)])
            ) from None

    def _load_or_build(self, folder: Path) -> ctypes.CDLL:
        """Raises `OSError` if the folder is of no use, and `Error` if no other would do better."""
        library = folder / self.file_name()
        if loaded := _cache.load(library):
            return loaded
        with open(folder / ".lock", "a") as lock:
            # The lock only spares work: the processes that wait for it find the library built.
            fcntl.flock(lock, fcntl.LOCK_EX)
            if loaded := _cache.load(library):
                return loaded
            self.build(folder)
        try:
            return ctypes.CDLL(str(library))
        except OSError as error:
            raise Error(
                f"cupool compiled its allocator for PyTorch {self.version}, and cannot load it:"
                f" {error}"
            ) from None
