"""A pool's settings, and their translation to `cupool_config`."""

from typing import Literal, TypedDict

from ._native import Config, unsigned

_MEMORY = {"device": 0, "device_plain": 1, "managed": 2, "pinned": 3, "host": 4}
_FLAGS = {"grow": 1, "steal": 2}
# The frameworks have no limit, and an entry takes the host's memory only once it is used.
_MOST_ALLOCATIONS = 4_000_000
# Each count's width in bits and least value. The C interface reads zero as "the default".
_COUNTS = {
    "budget_bytes": (64, 1),
    "initial_bytes": (64, 0),
    "max_allocations": (32, 1),
    "max_streams": (32, 1),
    "max_graphs": (32, 1),
}


class Settings(TypedDict, total=False):
    """The keyword arguments of `Pool` and `cupool.torch.install`. All are optional."""

    name: str
    """The name in messages and dumps."""
    memory: Literal["device", "device_plain", "managed", "pinned", "host"]
    """The kind of memory. Only "device", the default, can move free pages."""
    budget_bytes: int
    """The most memory that the pool may hold."""
    budget_fraction: float
    """The budget as a share of the device's memory."""
    initial_bytes: int
    """Memory to take at creation."""
    grow: bool
    """If false, take all the memory at creation and never ask the driver again."""
    steal: bool
    """If false, wait for the device only when memory or streams run out, never to save memory."""
    max_allocations: int
    """The most allocations alive at once."""
    max_streams: int
    """The most streams that keep their free memory at once."""
    max_graphs: int
    """The most live CUDA graphs that use the pool."""


def to_config(settings: Settings) -> Config:
    """Checks the settings without touching the GPU."""
    if unknown := sorted(settings.keys() - Settings.__annotations__.keys()):
        known = ", ".join(Settings.__annotations__)
        raise TypeError(f"unknown setting {unknown[0]!r}: the settings are {known}")
    memory = settings.get("memory", "device")
    if memory not in _MEMORY:
        raise ValueError(f"memory must be one of {', '.join(_MEMORY)}, not {memory!r}")
    config = Config(memory=_MEMORY[memory], max_allocations=_MOST_ALLOCATIONS)
    for flag in _FLAGS:
        if settings.get(flag, True) not in (True, False):
            raise TypeError(f"{flag} must be True or False, not {settings.get(flag)!r}")
    config.flags = sum(bit for flag, bit in _FLAGS.items() if not settings.get(flag, True))
    for key, value in settings.items():
        if key in _COUNTS:
            setattr(config, key, unsigned(key, value, *_COUNTS[key]))  # type: ignore[arg-type]
    if "name" in settings:
        if not isinstance(settings["name"], str) or "\0" in settings["name"]:
            raise ValueError("name must be a string with no NUL character")
        config.name = settings["name"].encode()
    if "budget_fraction" in settings:
        fraction = settings["budget_fraction"]
        try:
            config.budget_fraction = fraction
        except TypeError:
            raise TypeError(f"budget_fraction must be a number, not {fraction!r}") from None
        if not 0 < fraction <= 1:
            raise ValueError(f"budget_fraction must be above 0 and at most 1, not {fraction}")
        if config.budget_bytes:
            raise ValueError("set budget_bytes or budget_fraction, not both")
    if 0 < config.budget_bytes < config.initial_bytes:
        raise ValueError("initial_bytes is larger than budget_bytes")
    return config
