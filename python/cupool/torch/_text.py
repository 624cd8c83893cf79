"""Settings as text: the value of CUPOOL_TORCH, and the launcher's options."""

import operator
import re
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any, cast
from urllib.parse import quote, unquote

from .._settings import Settings, to_config
from .._startup import OFF, VARIABLE

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


def _size(text: str) -> int:
    if not (match := _SIZE.fullmatch(text)):
        raise ValueError(text)
    figure, prefix, is_binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Fraction(figure) * (1024 if is_binary else 1000) ** power)


def _reader(key: str) -> tuple[Callable[[str], object], str]:
    """The function that reads a setting's text, and what that text must be."""
    kind = Settings.__annotations__.get(key)
    if kind is bool:
        return lambda text: _BOOLEANS[text.lower()], "true or false"
    if kind is int and key.endswith("_bytes"):
        return _size, "bytes, or a size such as 8GiB or 1.5GB"
    if kind is int:
        return int, "an integer"
    if kind is float:
        return float, "a number"
    return str, "text"


def describe(key: str) -> str:
    """What a setting's text must be."""
    return _reader(key)[1]


def check(settings: Settings) -> None:
    """Raises `ValueError` or `TypeError` unless the settings suit PyTorch's pools."""
    to_config(settings)
    if (memory := settings.get("memory")) in ("host", "pinned"):
        raise ValueError(
            f'CUDA tensors need "device", "device_plain" or "managed" memory, not {memory!r}'
        )


def parse(pairs: Iterable[tuple[str, str]]) -> Settings:
    """Reads and checks settings from their names and texts. Any mistake raises `ValueError`."""
    values = {}
    for key, text in pairs:
        if key in values:
            raise ValueError(f"{key} is given twice")
        read, expected = _reader(key)
        try:
            values[key] = read(text)
        except (KeyError, ValueError):
            raise ValueError(f"{key} must be {expected}, not {text!r}") from None
    settings = cast(Settings, values)
    try:
        check(settings)
    except TypeError as error:
        raise ValueError(str(error)) from None
    return settings


def from_variable(value: str) -> Settings:
    """The settings in a value such as "budget_bytes=8GiB,steal=false". "0" and "1" have none."""
    if value in (*OFF, "1"):
        return {}
    try:
        return parse(map(_pair, value.split(",")))
    except ValueError as error:
        raise ValueError(f"{VARIABLE}={value}: {error}") from None


def _pair(item: str) -> tuple[str, str]:
    key, equals, text = item.partition("=")
    if not equals:
        raise ValueError(
            f"{item!r} is not setting=value. Write 0, 1, or a list such as"
            " budget_bytes=8GiB,steal=false"
        )
    return key.strip(), unquote(text.strip())


def to_variable(settings: Settings) -> str:
    """The value that turns cupool on with these settings, which must have passed `check`."""
    # A caller may have passed another type that behaves as the setting's, such as NumPy's.
    plain: dict[object, Callable[[Any], object]] = {bool: bool, int: operator.index, float: float}
    texts = {
        key: str(plain.get(Settings.__annotations__[key], str.__str__)(value))
        for key, value in settings.items()
    }
    # A name may have a comma, which is written %2C as in a URL.
    return ",".join(f"{key}={quote(text)}" for key, text in texts.items()) or "1"
