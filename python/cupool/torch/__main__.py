"""Runs a Python program with cupool as PyTorch's CUDA allocator, or compiles that allocator."""

import argparse
import os
import runpy
import sys
from pathlib import Path
from types import ModuleType

from .._children import pass_on
from .._errors import Error
from .._settings import Settings
from .._startup import VARIABLE, request
from . import _target, _text
from ._build import HERE


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m cupool.torch",
        usage="%(prog)s [setting ...] (script | -m module) [argument ...]\n       %(prog)s --build",
        description=__doc__,
        # Otherwise a program's own --max would be refused, as short for several settings.
        allow_abbrev=False,
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument(
        "--build",
        action="store_true",
        help="compile into the package, so that no user of it needs a compiler",
    )
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script and its arguments")
    settings = parser.add_argument_group(
        "settings", f"Those of cupool.torch.install. If none is given, those in {VARIABLE} apply."
    )
    for key in Settings.__annotations__:
        settings.add_argument("--" + key.replace("_", "-"), metavar="X", help=_text.describe(key))
    return parser


def main() -> None:
    parser = make_parser()
    arguments = parser.parse_args()
    program: list[str] = arguments.program
    texts = {key: getattr(arguments, key) for key in Settings.__annotations__}
    try:
        settings = _text.parse(pair for pair in texts.items() if pair[1] is not None)
        if program and not settings:
            settings = _text.from_variable(os.environ.get(VARIABLE, ""))
    except ValueError as error:
        parser.error(str(error))
    if arguments.build == bool(program):
        parser.error("give either a program to run, or --build")
    if arguments.build:
        if settings:
            parser.error("--build takes no settings: they are chosen when a program runs")
        # An image that sets the variable would otherwise compile for the cache too.
        request("0")
        try:
            print(_target().build(HERE))
        except (Error, OSError) as error:
            parser.exit(1, f"{parser.prog}: {error}\n")
    elif arguments.is_module or os.path.isfile(program[0]):
        value = _text.to_variable(settings)
        pass_on(value)
        request(value, is_required=True)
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
