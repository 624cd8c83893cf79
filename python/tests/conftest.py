"""Skips the tests marked `gpu` where there is none, and runs programs in new processes."""

import ctypes
import os
import subprocess
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path

import pytest

pytest.register_assert_rewrite("control")

from control import Compare, run_both  # noqa: E402


def has_gpu() -> bool:
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("no_gpu") and has_gpu():
        pytest.skip("needs a machine with no GPU")


@pytest.fixture(autouse=True)
def _no_inherited_install(monkeypatch: pytest.MonkeyPatch) -> None:
    """The shell, or an install in this process, would otherwise turn cupool on in the controls."""
    monkeypatch.delenv("CUPOOL_TORCH", raising=False)


@pytest.fixture
def run_script(device: dict[str, str]) -> Callable[[str], str]:
    """Runs code in a new interpreter, which must exit cleanly, and returns what it printed."""

    def run(code: str) -> str:
        command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(code)]
        done = subprocess.run(
            command, env=os.environ | device, capture_output=True, text=True, timeout=300
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return run


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory: pytest.TempPathFactory) -> dict[str, str]:
    """The variables with which a process gets stand_in.cpp in place of CUDA."""
    from cupool.torch import _target

    library = tmp_path_factory.mktemp("stand-in") / "libcuda.so.1"
    headers = [f"-I{folder}" for folder in _target().cuda_headers()]
    flags = ["-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", *headers]
    subprocess.run(
        ["c++", *flags, Path(__file__).with_name("stand_in.cpp"), "-o", library], check=True
    )
    return {"LD_PRELOAD": str(library)}


@pytest.fixture
def device(request: pytest.FixtureRequest) -> dict[str, str]:
    """The variables that give a process its device: none, unless the test asks for the stand-in."""
    is_real = getattr(request, "param", "gpu") == "gpu"
    return {} if is_real else request.getfixturevalue("stand_in")


@pytest.fixture
def compare(tmp_path: Path, device: dict[str, str]) -> Compare:
    """Runs a program under both allocators. Keyword arguments become environment variables."""
    return lambda *command, **variables: run_both(tmp_path, device | variables, *command)
