"""Whole programs, unedited, on cupool and on PyTorch's own allocator as the control.

Each script in `programs` prints a JSON object last. What it puts under "same" must be equal under
both allocators: hashes of its results, and the bytes that it requested.
"""

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest


def needs(*packages: str) -> pytest.MarkDecorator:
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


pytestmark = [pytest.mark.gpu, needs("torch", "numpy")]

MIB = 1 << 20
PROGRAMS = Path(__file__).parent / "programs"
LAUNCHERS = {"native": [], "cupool": ["-m", "cupool.torch"]}

Report = dict[str, Any]
Compare = Callable[..., tuple[Report, Report]]


def launch(arguments: list[str], folder: Path) -> subprocess.Popen[bytes]:
    folder.mkdir()
    environment = {name: value for name, value in os.environ.items() if "ALLOC_CONF" not in name}
    environment |= {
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
        return subprocess.Popen(command, env=environment, stdout=stdout, stderr=stderr)


@pytest.fixture
def compare(tmp_path: Path) -> Compare:
    """Runs a program under both allocators at once. The control's report is returned first."""

    def run(program: str, *arguments: str) -> tuple[Report, Report]:
        with ExitStack() as stack:
            processes = []
            for backend, launcher in LAUNCHERS.items():
                command = [*launcher, str(PROGRAMS / program), *arguments]
                processes.append(stack.enter_context(launch(command, tmp_path / backend)))
                stack.callback(processes[-1].kill)
            try:
                for process in processes:
                    process.wait(timeout=240)
            except subprocess.TimeoutExpired:
                print("The program ran out of time.")

        errors = "\n".join(
            f"The end of stderr under {backend}:\n"
            + (tmp_path / backend / "stderr").read_text(errors="replace")[-4000:]
            for backend in LAUNCHERS
        )
        assert [process.returncode for process in processes] == [0, 0], errors
        lines = [(tmp_path / name / "stdout").read_text().splitlines()[-1] for name in LAUNCHERS]
        # This is shown with any later failure.
        print(errors, *(line[:2000] for line in lines), sep="\n")
        control, pooled = map(json.loads, lines)
        assert [control["backend"], pooled["backend"]] == list(LAUNCHERS), errors
        assert pooled["same"] == control["same"], errors
        return control, pooled

    return run


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_distributed_training_on_one_rank(compare: Compare, wrapper: str) -> None:
    _, pooled = compare("one_rank.py", wrapper)
    assert pooled["same"]["peak"] > pooled["same"]["current"] > 0


@needs("transformers", "accelerate", "triton")
def test_transformers_generates_with_both_caches(compare: Compare) -> None:
    for report in compare("llama_generate.py"):
        assert report["devices"] == ["cuda"]
        assert report["graphs"] > 0


@needs("transformers", "accelerate", "peft", "psutil")
def test_the_trainer_measures_memory_while_it_trains_lora(compare: Compare) -> None:
    control, pooled = compare("lora_trainer.py")
    metrics = pooled["metrics"]
    assert metrics == pytest.approx(control["metrics"], abs=2 * MIB)
    assert metrics["init_mem_gpu_alloc_delta"] == pytest.approx(pooled["weight_bytes"], rel=0.05)
    assert metrics["train_mem_gpu_alloc_delta"] > 0
    assert metrics["train_mem_gpu_peaked_delta"] > MIB


@needs("lightning")
def test_lightning_logs_the_statistics(compare: Compare) -> None:
    control, pooled = (report["logged"] for report in compare("lightning_monitor.py"))
    assert pooled.keys() >= control.keys()
    for moment in ("current", "peak"):
        for name in ("requested_bytes", "allocation"):
            assert pooled[f"{name}.all.{moment}"] == control[f"{name}.all.{moment}"]
        names = ("requested_bytes", "allocated_bytes", "active_bytes", "reserved_bytes")
        steps = list(zip(*(pooled[f"{name}.all.{moment}"] for name in names), strict=True))
        assert len(steps) == 4
        for requested, allocated, active, reserved in steps:
            assert 0 < requested <= allocated <= active <= reserved
            assert allocated < requested + MIB


@needs("timm")
def test_timm_trains_infers_and_benchmarks_convolutions(compare: Compare) -> None:
    control, pooled = compare("timm_resnet.py")
    assert pooled["logits"] == pytest.approx(control["logits"], rel=1e-3, abs=1e-3)
    assert pooled["gradient_norm"] == pytest.approx(control["gradient_norm"], rel=1e-2)


@needs("triton")
@pytest.mark.parametrize("mode", ["inference", "training"])
def test_graph_trees_branch_and_restore_checkpoints(compare: Compare, mode: str) -> None:
    _, pooled = compare("graph_trees.py", mode)
    assert pooled["same"]["skips"] == 0
    assert pooled["same"]["checkpoints"] > 0
    assert max(pooled["same"]["branches"]) >= 2


def test_vllms_start(compare: Compare) -> None:
    control, pooled = compare("vllm_start.py")
    assert pooled["same"]["fits_capped"] == [True, True, False]
    assert pooled["same"]["fits_lifted"]
    for report in (control, pooled):
        loaded, profiled = report["loaded"], report["profiled"]
        assert report["initial"]["current"] == 0
        assert 0 < loaded["current"] <= profiled["current"] <= profiled["reserved"]
        assert profiled["peak"] > profiled["current"] + 64 * MIB
        assert report["left_by_trial"] < report["trial_bytes"] / 2
    assert pooled["cache_bytes"] == pytest.approx(control["cache_bytes"], abs=16 * MIB)
    print(f"Captures reserve {pooled['capture_bytes']} bytes, against {control['capture_bytes']}.")
    assert 64 * MIB < pooled["capture_bytes"] <= 1.25 * control["capture_bytes"]


def test_sglangs_start(compare: Compare) -> None:
    for report in compare("sglang_start.py"):
        assert report["released_bytes"] >= 0.75 * report["staged_bytes"]
        assert report["free_in_graph_pool"] > 0
        assert report["same"]["places"] == {
            "inputs": [],
            "buffer": ["buffers: active_allocated"],
            "output": ["graph: active_allocated"],
        }
