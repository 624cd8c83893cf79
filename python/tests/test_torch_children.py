"""CUPOOL_TORCH, and how cupool and its settings reach every process of a job."""

import importlib.metadata
import os
import shutil
import site
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import cupool
import pytest
from control import needs, on_any_device

with_torch = needs("torch")
PACKAGE = Path(cupool.__file__).parent
LAUNCHER = ("-m", "cupool.torch")
LAUNCHER_64 = (*LAUNCHER, "--budget-bytes", "64MiB", "--memory=device_plain")
# `report.show(name)` prints the allocator, and cupool's budget in MiB. It must not import cupool
# before it knows that the process has it.
REPORT = """
    import os, sys

    def describe():
        import torch
        if (backend := torch.cuda.get_allocator_backend()) != "cupool":
            return backend
        return f"cupool {sys.modules['cupool.torch'].pool().stats().budget_bytes >> 20}"

    def show(name):
        os.write(1, f"{name}: {describe()}\\n".encode())

    if __name__ == "__main__":
        show(sys.argv[1])
"""


class Python:
    """An interpreter that can import cupool, and a folder to run programs in."""

    def __init__(self, executable: object, folder: Path, variables: dict[str, str]) -> None:
        self.executable, self.folder, self.variables = executable, folder, variables
        self.write("report.py", REPORT)

    def write(self, name: str, code: str) -> Path:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(code))
        return path

    def put_first_on_path(self, folder: Path) -> None:
        others = filter(None, [self.variables.get("PYTHONPATH")])
        self.variables["PYTHONPATH"] = os.pathsep.join([str(folder), *others])

    def imitate_torch(self, version: str, cuda: str | None) -> None:
        """Hides PyTorch behind a package that only says which build it is."""
        code = f"""
            __version__ = {version!r}
            class version: cuda = {cuda!r}
            class cuda: is_initialized = lambda: False
        """
        self.put_first_on_path(self.write("imitation/torch/__init__.py", code).parents[1])

    def attempt(self, *arguments: object, **variables: str) -> subprocess.CompletedProcess[str]:
        command = [str(it) for it in (self.executable, *arguments)]
        options = {"cwd": self.folder, "env": self.variables | variables, "timeout": 280}
        return subprocess.run(command, capture_output=True, text=True, **options)

    def run(self, *arguments: object, **variables: str) -> list[str]:
        done = self.attempt(*arguments, **variables)
        assert done.returncode == 0, done.stderr
        assert "Error" not in done.stderr
        return done.stdout.splitlines()


@pytest.fixture
def installed(tmp_path: Path, device: dict[str, str]) -> Python:
    """This Python, if pip has installed cupool in it, from the wheel or as editable."""
    if not any(importlib.metadata.distributions(name="cupool", path=site.getsitepackages())):
        pytest.skip("needs cupool installed in site-packages")
    return Python(sys.executable, tmp_path, os.environ | device)


@pytest.fixture
def on_path(tmp_path: Path, device: dict[str, str]) -> Python:
    """A Python that has every package only on PYTHONPATH, and so reads no .pth file."""
    venv.create(tmp_path / "venv", symlinks=True)
    path = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return Python(tmp_path / "venv/bin/python", tmp_path, os.environ | device | path)


@pytest.fixture(params=["installed", "on_path"])
def python(request: pytest.FixtureRequest, device: dict[str, str]) -> Python:
    """Each of the two, set up as the guide says for the variable to work with no launcher."""
    python = request.getfixturevalue(request.param)
    if request.param == "on_path":
        python.put_first_on_path(PACKAGE / "site")
    return python


@with_torch
@on_any_device
@pytest.mark.parametrize(("layout", "launcher"), [("installed", LAUNCHER_64), ("on_path", ())])
def test_every_kind_of_child_has_the_settings(
    request: pytest.FixtureRequest, device: dict[str, str], layout: str, launcher: tuple[str, ...]
) -> None:
    code = """
        import multiprocessing, os, subprocess, sys
        import report

        if __name__ == "__main__":
            if sys.argv[1] == "install":
                import cupool.torch
                cupool.torch.install(budget_bytes=64 << 20, memory="device_plain")
            for method in ("fork", "spawn", "forkserver"):
                context = multiprocessing.get_context(method)
                child = context.Process(target=report.show, args=[method])
                child.start()
                child.join()
            command = [sys.executable, "report.py"]
            subprocess.run([*command, "subprocess"])
            # A Python that never imports PyTorch is between the parent and this shell.
            shell = f"import os; os.system('{sys.executable} report.py shell')"
            subprocess.run([sys.executable, "-c", shell])
            subprocess.run([*command, "off"], env=os.environ | {"CUPOOL_TORCH": "0"})
            os.execv(sys.executable, [*command, "exec"])
    """
    python = request.getfixturevalue(layout)
    lines = python.run(*launcher, python.write("job.py", code), "-" if launcher else "install")
    ways = ["fork", "spawn", "forkserver", "subprocess", "shell"]
    assert lines == [*(f"{way}: cupool 64" for way in ways), "off: native", "exec: cupool 64"]


@with_torch
@on_any_device
def test_the_variable_alone_turns_it_on(python: Python) -> None:
    lines = python.run("report.py", "alone", CUPOOL_TORCH="budget_bytes=48MiB,steal=false")
    assert lines == ["alone: cupool 48"]


@with_torch
@on_any_device
def test_a_fork_server_that_started_before_the_install(on_path: Python) -> None:
    code = """
        import multiprocessing, report

        def run(target, *arguments):
            child = multiprocessing.get_context("forkserver").Process(target=target, args=arguments)
            child.start()
            child.join()

        if __name__ == "__main__":
            run(int)
            import cupool.torch
            cupool.torch.install(budget_bytes=64 << 20)
            run(report.show, "child")
    """
    assert on_path.run(on_path.write("job.py", code)) == ["child: cupool 64"]


@with_torch
@on_any_device
def test_a_program_that_installs_is_relaunched_and_forked(on_path: Python) -> None:
    """An install with settings replaces the inherited ones, and an install with none keeps them."""
    code = """
        import os, subprocess, sys
        import cupool.torch, report

        name, mib = sys.argv[1], int(sys.argv[2])
        cupool.torch.install(**({"budget_bytes": mib << 20} if mib else {}))
        if name == "parent":
            for arguments in (["same", "64"], ["other", "32"], ["none", "0"]):
                subprocess.run([sys.executable, __file__, *arguments])
            if os.fork() == 0:
                cupool.torch.install(budget_bytes=16 << 20)
                report.show("fork")
                os._exit(0)
            os.wait()
        report.show(name)
    """
    job = on_path.write("job.py", code)
    budgets = {"same": 64, "other": 32, "none": 64, "fork": 16, "parent": 64}
    lines = on_path.run(*LAUNCHER, "--budget-fraction=0.5", job, "parent", 64)
    assert lines == [f"{name}: cupool {mib}" for name, mib in budgets.items()]


@pytest.mark.parametrize(
    ("options", "inherited", "passed_on"),
    [
        ([], "0", "1"),
        ([], "steal=0", "steal=False"),
        (["--name", "a,b", "--grow=false"], "steal=0", "name=a%2Cb,grow=False"),
    ],
)
def test_the_launchers_options_replace_the_variable(
    python: Python, options: list[str], inherited: str, passed_on: str
) -> None:
    job = python.write("job.py", "import os; print(os.environ['CUPOOL_TORCH'])")
    assert python.run(*LAUNCHER, *options, job, CUPOOL_TORCH=inherited) == [passed_on]


def test_an_installed_package_leaves_pythonpath_alone(installed: Python) -> None:
    job = installed.write("job.py", "import os; print(os.environ.get('PYTHONPATH'))")
    assert installed.run(*LAUNCHER, job) == installed.run(job)


def test_python_imports_nothing_when_off_and_little_when_on(installed: Python) -> None:
    code = "import sys; print(*sys.modules, sep='\\n')"
    unset = set(installed.run("-c", code))
    assert not [name for name in unset if "cupool" in name]
    for value in ("", "0"):
        assert set(installed.run("-c", code, CUPOOL_TORCH=value)) == unset
    assert set(installed.run("-c", code, CUPOOL_TORCH="1")) - unset == {"cupool", "cupool._startup"}


def test_a_bad_value_stops_every_import_of_pytorch_and_nothing_else(python: Python) -> None:
    python.imitate_torch("2.11.0", cuda="13.0")
    code = """
        print("started")
        try:
            import torch
        except ValueError:
            import torch
        print("went on")
    """
    done = python.attempt(python.write("job.py", code), CUPOOL_TORCH="steal=never")
    assert (done.returncode, done.stdout) == (1, "started\n")
    assert done.stderr.endswith(
        "CUPOOL_TORCH=steal=never: steal must be true or false, not 'never'\n"
    )


def test_a_bad_value_stops_a_python_that_imports_pytorch_as_it_starts(on_path: Python) -> None:
    on_path.imitate_torch("2.11.0", cuda="13.0")
    on_path.put_first_on_path(PACKAGE / "site")
    (packages,) = on_path.folder.glob("venv/lib/*/site-packages")
    (packages / "early.pth").write_text("import torch")
    done = on_path.attempt("-c", "print('went on')", CUPOOL_TORCH="yes")
    assert (done.returncode, done.stdout) == (1, "")
    assert "CUPOOL_TORCH=yes" in done.stderr


@pytest.mark.parametrize(
    ("version", "cuda", "cause", "is_warned_of"),
    [("2.11.0+cpu", None, "built without it", False), ("2.9.1", "12.8", "2.11 or later", True)],
)
def test_an_unsupported_pytorch_stops_only_the_launcher(
    python: Python, version: str, cuda: str | None, cause: str, is_warned_of: bool
) -> None:
    python.imitate_torch(version, cuda)
    job = python.write("job.py", "import torch; print(torch.__version__)")
    child = python.attempt(job, CUPOOL_TORCH="1")
    assert (child.returncode, child.stdout) == (0, f"{version}\n")
    assert cause in child.stderr if is_warned_of else child.stderr == ""
    launched = python.attempt(*LAUNCHER, job)
    assert (launched.returncode, launched.stdout) == (1, "")
    assert cause in launched.stderr


@pytest.mark.parametrize("own", [None, "print('customised')", "import no_such_module"])
def test_a_childs_own_sitecustomize_and_path_are_as_before(
    on_path: Python, own: str | None
) -> None:
    if own:
        on_path.put_first_on_path(on_path.write("own/sitecustomize.py", own).parent)
    on_path.write("child.py", "import sys; print(sys.path, sys.modules.get('sitecustomize'))")
    job = on_path.write("job.py", "import os, sys; os.system(sys.executable + ' child.py')")
    control, launched = on_path.attempt(job), on_path.attempt(*LAUNCHER, job)
    assert "site-packages" in control.stdout
    assert (launched.stdout, launched.stderr) == (control.stdout, control.stderr)


def test_a_package_that_only_the_parent_has_on_its_path(on_path: Python) -> None:
    """The launcher finds this copy in the working folder, which its child does not search."""
    shutil.copytree(PACKAGE, on_path.folder / "cupool")
    del on_path.variables["PYTHONPATH"]
    on_path.imitate_torch("2.9.1", cuda="12.8")
    on_path.write("elsewhere/child.py", "import torch")
    job = on_path.write(
        "job.py", "import os, sys; os.system(sys.executable + ' elsewhere/child.py')"
    )
    assert "CUPOOL_TORCH is ignored" in on_path.attempt(*LAUNCHER, job).stderr


@with_torch
@on_any_device
def test_torchrun(on_path: Python) -> None:
    """The ranks meet through a file, so that nothing listens on the network."""
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-endpoint=store"]
    arguments = [*LAUNCHER_64, *torchrun, "report.py", "rank"]
    lines = on_path.run(*arguments, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    assert lines == ["rank: cupool 64"] * 2


@needs("torch", "lightning")
@on_any_device
def test_lightning_relaunches_the_script(on_path: Python) -> None:
    """This is the part of `Fabric.launch` that starts the other rank. The rest opens a server."""
    code = """
        import lightning, report
        strategy = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp").strategy
        strategy._configure_launcher()
        strategy.launcher.launch(lambda: report.show(f"rank {strategy.local_rank}"))
        for rank in strategy.launcher.procs:
            rank.wait()
    """
    job = on_path.write("job.py", code)
    lines = on_path.run(*LAUNCHER_64, job, MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    assert sorted(lines) == ["rank 0: cupool 64", "rank 1: cupool 64"]
