"""Which files the compile cache loads. A one-line library takes the allocator's place."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give a file away")
OTHER_USER = 54321
LOAD = """
import pathlib, sys
from cupool.torch._build import Target
print(Target(pathlib.Path(sys.argv[1]), "2.11.0").load().edition())
"""


class Machine:
    """An imitation of PyTorch's folder, a cache, a temporary folder and a working folder."""

    def __init__(self, root: Path) -> None:
        self.root, self.cache = root, root / "cache/cupool"
        for name in ("version.py", "include/cuda_runtime_api.h", "include/crt/host_defines.h"):
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).touch()
        for name in ("tmp", "work"):
            (root / name).mkdir()
        (root / "library.cpp").write_text('extern "C" int edition() { return EDITION; }')
        (root / "compiler").write_text(
            'while [ "$1" != -o ]; do shift; done\n'
            f'exec c++ -shared -fPIC -DEDITION="$EDITION" "{root}/library.cpp" -o "$2"'
        )

    def load(self, edition: int, prelude: str = "", **variables: str) -> int:
        """Returns the edition that a new process loads. If it compiles, it makes `edition`."""
        environment = os.environ | {
            "CUDA_HOME": str(self.root),
            "CXX": f"sh {self.root}/compiler",
            "EDITION": str(edition),
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "TMPDIR": str(self.root / "tmp"),
            "XDG_CACHE_HOME": str(self.cache.parent),
        }
        command = [sys.executable, "-c", prelude + LOAD, self.root]
        # With this mask, a file is open to all unless cupool closes it.
        options = {"cwd": self.root / "work", "env": environment | variables, "umask": 0}
        return int(subprocess.check_output(command, timeout=240, **options))

    def library(self) -> Path:
        (path,) = self.cache.glob("*.so")
        return path


@pytest.fixture
def machine(tmp_path: Path) -> Machine:
    """A machine whose cache has edition 1."""
    machine = Machine(tmp_path)
    assert machine.load(1) == 1
    return machine


@pytest.mark.parametrize("part", ["file", "folder"])
@pytest.mark.parametrize("opening", [0o775, 0o757, 0o1777, pytest.param("owner", marks=as_root)])
@pytest.mark.parametrize("mode_above", [0o755, 0o777], ids=["closed_above", "open_above"])
def test_what_another_user_could_have_written_is_not_loaded(
    machine: Machine, part: str, opening: int | str, mode_above: int
) -> None:
    machine.cache.parent.chmod(mode_above)
    path = machine.library() if part == "file" else machine.cache
    if opening == "owner":
        os.chown(path, OTHER_USER, -1)
    else:
        path.chmod(opening)
    assert [machine.load(2), machine.load(3)] == [2, 2]


def test_a_link_is_not_followed(machine: Machine) -> None:
    library = machine.library()
    library.symlink_to(library.rename(machine.root / "elsewhere.so"))
    assert machine.load(2) == 2


def test_a_folder_that_is_swapped_after_the_check_is_not_used(machine: Machine) -> None:
    machine.cache.parent.chmod(0o777)
    assert machine.load(2, XDG_CACHE_HOME=str(machine.root / "other")) == 2
    swap_before_the_load = f"""
import os, sys
def swap(event, arguments):
    if event == "ctypes.dlopen" and os.path.exists(str(arguments[0])):
        if "allocator-" in arguments[0]:
            os.rename("{machine.cache}", "{machine.root}/checked")
            os.rename("{machine.root}/other/cupool", "{machine.cache}")
sys.addaudithook(swap)
"""
    assert machine.load(3, swap_before_the_load) == 1
    assert (machine.root / "checked").exists()


@pytest.mark.parametrize("kept_bytes", [0, 100, 2000])
def test_a_truncated_file_is_rebuilt(machine: Machine, kept_bytes: int) -> None:
    os.truncate(machine.library(), kept_bytes)
    assert [machine.load(2), machine.load(3)] == [2, 2]


def test_a_whole_file_that_does_not_load_here_is_rebuilt(machine: Machine) -> None:
    """A home that several machines share may have a build for a newer C++ library."""
    source = machine.root / "library.cpp"
    text = source.read_text()
    source.write_text(f"{text} int missing(); int call() {{ return missing(); }}")
    machine.library().unlink()
    with pytest.raises(subprocess.CalledProcessError):
        machine.load(2)
    assert machine.library().exists()
    source.write_text(text)
    assert [machine.load(3), machine.load(4)] == [3, 3]


@pytest.mark.parametrize("cache_home", ["", "relative"])
def test_a_user_with_no_home_keeps_one_build_in_the_temporary_folder(
    machine: Machine, cache_home: str
) -> None:
    no_home = "import os, pwd; os.environ.pop('HOME', None); pwd.getpwuid = {}.__getitem__"
    assert [machine.load(n, no_home, XDG_CACHE_HOME=cache_home) for n in (2, 3)] == [2, 2]
    assert not any((machine.root / "work").iterdir())


def test_with_no_safe_cache_each_process_compiles(machine: Machine) -> None:
    taken = machine.root / f"tmp/cupool-{os.geteuid()}"
    taken.mkdir()
    for folder in (machine.cache, taken, taken.parent):
        folder.chmod(0o777)
    assert [machine.load(2), machine.load(3)] == [2, 3]
    assert list(taken.parent.rglob("*")) == [taken]
