"""Compiling the allocator, installing it, and `python -m cupool.torch`."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path

import cupool
import pytest
from control import needs, on_any_device
from cupool.torch._build import Target
from cupool.torch._text import from_variable, to_variable

with_torch = needs("torch")
Run = Callable[[str], str]
INSTALL = (
    "import cupool.torch, torch; cupool.torch.install(); print(torch.cuda.get_allocator_backend())"
)


def python(*arguments: object, **variables: object) -> subprocess.Popen[str]:
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = [sys.executable, "-W", "ignore", *map(str, arguments)]
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def output(process: subprocess.Popen[str]) -> str:
    return process.communicate(timeout=240)[0].strip()


@pytest.fixture
def unbuilt(tmp_path: Path) -> dict[str, Path]:
    """The variables for a copy of the package that has compiled nothing, and has no toolkit."""
    unwanted = shutil.ignore_patterns("allocator-*.so")
    shutil.copytree(Path(cupool.__file__).parent, tmp_path / "site/cupool", ignore=unwanted)
    path = os.pathsep.join([str(tmp_path / "site"), *filter(None, sys.path)])
    folders = {"XDG_CACHE_HOME": tmp_path / "cache", "TMPDIR": tmp_path, "CUDA_HOME": tmp_path}
    return {"PYTHONPATH": path, **folders}


@with_torch
def test_processes_that_start_at_once_compile_once(
    unbuilt: dict[str, Path], tmp_path: Path
) -> None:
    compiler = tmp_path / "compiler"
    compiler.write_text(f'echo ran >> "{tmp_path}/runs"; exec c++ "$@"')
    processes = [python("-c", INSTALL, **unbuilt, CXX=f"sh {compiler}") for _ in range(4)]
    assert [output(process) for process in processes] == ["cupool"] * 4
    assert output(python("-c", INSTALL, **unbuilt, CXX="none")) == "cupool"
    assert (tmp_path / "runs").read_text() == "ran\n"


@with_torch
def test_an_image_with_no_compiler_needs_a_build_beforehand(unbuilt: dict[str, Path]) -> None:
    assert "python -m cupool.torch --build" in output(python("-c", INSTALL, **unbuilt, CXX="none"))
    assert "does not compile" in output(python("-c", INSTALL, **unbuilt, CXX="false"))
    assert Path(output(python("-m", "cupool.torch", "--build", **unbuilt))).exists()
    unbuilt["XDG_CACHE_HOME"] = Path(os.devnull)
    assert output(python("-c", INSTALL, **unbuilt, CXX="none")) == "cupool"


@with_torch
def test_a_user_with_no_cache_to_write_in(unbuilt: dict[str, Path]) -> None:
    unbuilt["XDG_CACHE_HOME"] = Path(os.devnull)
    assert output(python("-c", INSTALL, **unbuilt)) == "cupool"


def test_an_old_pytorch_is_refused(tmp_path: Path) -> None:
    with pytest.raises(cupool.Error, match=r"2\.11 or later, and this is 2\.9\.1"):
        Target(tmp_path, "2.9.1+cu128")


@with_torch
@on_any_device
def test_a_late_or_second_install_is_refused(run_script: Run) -> None:
    code = """
        import cupool.torch, torch
        {}
        try:
            cupool.torch.install()
        except cupool.Error as error:
            print(error, torch.ones(4).cuda().cpu().sum().item())
    """
    assert run_script(code.format("torch.cuda.init()")).endswith("before that 4.0")
    assert run_script(code.format("cupool.torch.install()")).endswith("in PyTorch 4.0")


@with_torch
@on_any_device
def test_spawned_processes_have_it_and_may_choose_settings(
    tmp_path: Path, device: dict[str, str]
) -> None:
    code = """
        import multiprocessing, sys

        if __name__ != "__main__" and len(sys.argv) > 1:
            import torch
            torch.cuda.init()

        def child(settings, tensor=None):
            import cupool.torch, torch
            if settings:
                cupool.torch.install(**settings)
            budget = cupool.torch.pool().stats().budget_bytes
            print(torch.cuda.get_allocator_backend(), budget >> 20, flush=True)
            if tensor is not None:
                print(tensor.cpu().tolist(), flush=True)

        def spawn(*arguments):
            process = multiprocessing.get_context("spawn").Process(target=child, args=arguments)
            process.start()
            process.join()

        if __name__ == "__main__":
            import cupool.torch, torch, torch.multiprocessing
            cupool.torch.install(memory="device_plain", budget_bytes=64 << 20)
            tensors = [torch.tensor([n]).cuda() for n in range(3)]
            spawn({"budget_bytes": 32 << 20})
            sys.argv.append("The next child uses CUDA as soon as it imports this.")
            spawn({}, tensors[2])
    """
    (tmp_path / "spawning.py").write_text(textwrap.dedent(code))
    lines = output(python(tmp_path / "spawning.py", **device)).splitlines()
    assert lines[:3] == ["cupool 32", "cupool 64", "[2]"]


@with_torch
@pytest.mark.parametrize("as_module", [False, True])
def test_a_program_runs_as_python_would_run_it(tmp_path: Path, as_module: bool) -> None:
    code = """
        import atexit, os, sys
        import neighbour
        os.environ["OMP_NUM_THREADS"] = "1"
        import torch
        atexit.register(lambda: print(sys.modules["__main__"].neighbour.NAME))
        print(__name__, __file__, sys.argv, torch.get_num_threads())
        print(torch.cuda.get_allocator_backend())
        sys.exit(3)
    """
    (tmp_path / "neighbour.py").write_text("NAME = 'é'", encoding="utf-8")
    (tmp_path / "program.py").write_text(
        textwrap.dedent(code), encoding="utf-8-sig", newline="\r\n"
    )
    program = ["-m", "program"] if as_module else [tmp_path / "program.py"]
    path = os.pathsep.join([*[str(tmp_path)] * as_module, *filter(None, sys.path)])
    processes = [
        python(*launcher, *program, "--build", "-m", "a b", "--max", "--name=x", PYTHONPATH=path)
        for launcher in ([], ["-m", "cupool.torch"])
    ]
    control, pooled = map(output, processes)
    assert [process.returncode for process in processes] == [3, 3]
    assert "\ncupool\n" in pooled
    assert pooled == control.replace("\nnative\n", "\ncupool\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "either a program"),
        (["no.py"], "no file"),
        (["--steal=false", "--build"], "--build takes no settings"),
        (["--budget=1", __file__], "unrecognized arguments: --budget=1"),
        (["--budget-bytes", "8 gigs", __file__], "budget_bytes must be bytes, or a size"),
        (["--steal", "train.py"], "steal must be true or false, not 'train.py'"),
        (["--memory", "pinned", __file__], "memory, not 'pinned'"),
    ],
)
def test_the_launcher_names_a_mistake(arguments: list[str], cause: str) -> None:
    process = python("-m", "cupool.torch", *arguments)
    assert cause in output(process)
    assert process.returncode == 2


@pytest.mark.parametrize(
    ("value", "settings"),
    [
        ("1", {}),
        ("budget_bytes=8GiB, steal = False", {"budget_bytes": 8 << 30, "steal": False}),
        ("budget_bytes=1.5GB,initial_bytes=0", {"budget_bytes": 1_500_000_000, "initial_bytes": 0}),
        ("budget_bytes=18446744073709551615,grow=1", {"budget_bytes": 2**64 - 1, "grow": True}),
        ("budget_fraction=1e-05,max_streams=4", {"budget_fraction": 0.00001, "max_streams": 4}),
        ("name=%20é%2Ca=%252C,memory=managed", {"name": " é,a=%2C", "memory": "managed"}),
    ],
)
def test_settings_are_read_from_the_variable_and_written_to_it(
    value: str, settings: cupool.Settings
) -> None:
    assert from_variable(value) == settings
    assert from_variable(to_variable(settings)) == settings


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("yes", "'yes' is not setting=value"),
        ("steal=false,", "'' is not setting=value"),
        ("budget=8GiB", "unknown setting 'budget'"),
        (
            "budget_bytes=-1",
            "budget_bytes must be bytes, or a size such as 8GiB or 1.5GB, not '-1'",
        ),
        ("budget_bytes=0", "budget_bytes must be from 1"),
        ("budget_fraction=nan", "budget_fraction must be above 0"),
        ("budget_fraction=half", "budget_fraction must be a number, not 'half'"),
        ("budget_fraction=0.5,budget_bytes=1GiB", "set budget_bytes or budget_fraction"),
        ("max_streams=1KiB", "max_streams must be an integer"),
        ("steal=never", "steal must be true or false, not 'never'"),
        ("steal=0,steal=1", "steal is given twice"),
        ("memory=host", "CUDA tensors need"),
    ],
)
def test_a_mistake_in_the_variable_is_named(value: str, cause: str) -> None:
    with pytest.raises(ValueError, match=re.escape(f"CUPOOL_TORCH={value}: {cause}")):
        from_variable(value)


@pytest.mark.parametrize("key", ["steal", "budget_fraction"])
def test_text_is_no_value_for_a_keyword(key: str) -> None:
    with pytest.raises(TypeError, match=f"{key} must be .*, not '0'"):
        cupool.Pool(memory="host", **{key: "0"})
