"""Runs the scripts in `programs` on cupool, and on PyTorch's own allocator as the control.

Each prints a JSON object last. What it puts under "same" must be equal under both allocators.
"""

import importlib.util
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import pytest

PROGRAMS = Path(__file__).resolve().parent / "programs"
LAUNCHERS = {"native": [], "cupool": ["-m", "cupool.torch"]}

# A test that needs no kernel's result runs on the GPU, or with none on the stand-in for CUDA.
GPU = pytest.param("gpu", marks=pytest.mark.gpu)
STAND_IN = pytest.param("stand_in", marks=pytest.mark.no_gpu)
on_any_device = pytest.mark.parametrize("device", [GPU, STAND_IN], indirect=True)

Report = dict[str, Any]
Compare = Callable[..., tuple[Report, Report]]


def needs(*packages: str) -> pytest.MarkDecorator:
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def launch(
    arguments: list[str], folder: Path, variables: dict[str, str]
) -> subprocess.Popen[bytes]:
    folder.mkdir()
    environment = {name: value for name, value in os.environ.items() if "ALLOC_CONF" not in name}
    environment.pop("CUPOOL_TORCH", None)
    environment |= variables | {
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "HF_HUB_OFFLINE": "1",
        # This service of NCCL's listens on a fixed port.
        "NCCL_RAS_ENABLE": "0",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTHONHASHSEED": "0",
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }
    with open(folder / "stdout", "wb") as stdout, open(folder / "stderr", "wb") as stderr:
        command = [sys.executable, *arguments]
        outputs = {"stdout": stdout, "stderr": stderr}
        return subprocess.Popen(
            command, cwd=folder, env=environment, start_new_session=True, **outputs
        )


def kill_with_children(process: subprocess.Popen[bytes]) -> None:
    """An engine's process outlives a parent that is killed, and keeps its memory on the GPU."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def run_both(
    folder: Path, variables: dict[str, str], program: str, *arguments: str
) -> tuple[Report, Report]:
    """Runs a program under both allocators at once. The control's report is returned first."""
    with ExitStack() as stack:
        processes = []
        for backend, launcher in LAUNCHERS.items():
            command = [*launcher, str(PROGRAMS / program), *arguments]
            processes.append(stack.enter_context(launch(command, folder / backend, variables)))
            stack.callback(kill_with_children, processes[-1])
        try:
            for process in processes:
                process.wait(timeout=240)
        except subprocess.TimeoutExpired:
            print("The program ran out of time.")

    errors = "\n".join(
        f"The end of stderr under {backend}:\n"
        + (folder / backend / "stderr").read_text(errors="replace")[-4000:]
        for backend in LAUNCHERS
    )
    assert [process.returncode for process in processes] == [0, 0], errors
    lines = [(folder / name / "stdout").read_text().splitlines()[-1] for name in LAUNCHERS]
    # This is shown with any later failure.
    print(errors, *(line[:2000] for line in lines), sep="\n")
    control, pooled = map(json.loads, lines)
    assert [control["backend"], pooled["backend"]] == list(LAUNCHERS), errors
    assert pooled["same"] == control["same"], errors
    return control, pooled
