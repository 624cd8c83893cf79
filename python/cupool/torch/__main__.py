"""Runs a Python program with cupool as PyTorch's CUDA allocator, or compiles that allocator."""

import argparse
import os
import runpy
import sys
from pathlib import Path
from types import ModuleType

from .._errors import Error
from . import _install_by_default, _target
from ._build import HERE


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m cupool.torch",
        usage="%(prog)s (script | -m module) [argument ...]\n       %(prog)s --build",
        description=__doc__,
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument(
        "--build",
        action="store_true",
        help="compile into the package, so that no user of it needs a compiler",
    )
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script and its arguments")
    arguments = parser.parse_args()
    program: list[str] = arguments.program
    if arguments.build == bool(program):
        parser.error("give either a program to run, or --build")
    if arguments.build:
        try:
            print(_target().build(HERE))
        except (Error, OSError) as error:
            parser.exit(1, f"{parser.prog}: {error}\n")
    elif arguments.is_module or os.path.isfile(program[0]):
        _install_by_default()
        run(program, arguments.is_module)
    else:
        parser.error(f"there is no file {program[0]!r}")


def run(program: list[str], is_module: bool) -> None:
    """Runs it as Python would, in a `__main__` that lasts for its threads and exit handlers."""
    sys.argv = program
    module = sys.modules["__main__"] = ModuleType("__main__")
    if is_module:
        runpy._run_module_as_main(program[0])  # type: ignore[attr-defined]
        return
    # The current folder is first on the path only for this module's sake.
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(program[0]))
    module.__file__ = os.path.abspath(program[0])
    code = compile(Path(program[0]).read_bytes(), module.__file__, "exec", dont_inherit=True)
    exec(code, vars(module))


if __name__ == "__main__":
    main()
