"""`Pool` and `Allocation`, on host memory."""

import copy
import ctypes
import dataclasses
import gc
import pickle
import re
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path

import cupool
import pytest
from cupool._native import Config

MIB = 1 << 20
HEADER = Path(__file__).parents[2] / "capi/include/cupool.h"


@pytest.fixture
def pool() -> cupool.Pool:
    return cupool.Pool(memory="host", budget_bytes=64 * MIB, name="tests é")


def test_allocations_are_aligned_and_keep_their_bytes(pool: cupool.Pool) -> None:
    blocks = [pool.allocate(1 + 997 * n, stream=16 * (n % 3)) for n in range(100)]
    for n, block in enumerate(blocks):
        ctypes.memset(block.address, n, block.nbytes)
    for n, block in enumerate(blocks):
        assert block.address % 512 == 0
        assert ctypes.string_at(block.address, block.nbytes) == bytes([n]) * block.nbytes


def test_statistics_follow_allocations(pool: cupool.Pool) -> None:
    block = pool.allocate(1000)
    stats = pool.stats()
    assert (stats.budget_bytes, stats.requested_bytes) == (64 * MIB, 1000)
    assert 1000 <= stats.allocated_bytes <= stats.reserved_bytes
    del block
    pool.trim()
    stats = pool.stats()
    assert (stats.allocations, stats.frees) == (1, 1)
    assert (stats.allocated_bytes, stats.reserved_bytes) == (0, 0)
    assert stats.peak_reserved_bytes > 0
    pool.reset_peaks()
    assert pool.stats().peak_reserved_bytes == 0
    assert "tests é" in pool.dump()


def test_exhaustion_raises_and_the_pool_carries_on(pool: cupool.Pool) -> None:
    held = pool.allocate(48 * MIB)
    with pytest.raises(cupool.OutOfMemoryError, match="tests é"):
        pool.allocate(48 * MIB)
    with pytest.raises(cupool.OutOfMemoryError):
        pool.allocate(1 << 50)
    held.free()
    assert pool.allocate(64 * MIB, stream=16).address


def test_a_freed_allocation_cannot_touch_the_next_owner(pool: cupool.Pool) -> None:
    first = pool.allocate(64 * MIB)
    first.record_stream(16)
    first.free()
    second = pool.allocate(64 * MIB)
    first.free()
    with pytest.raises(ValueError, match="freed"):
        first.record_stream(16)
    del first
    assert pool.stats().requested_bytes == second.nbytes


def test_an_empty_allocation_takes_nothing(pool: cupool.Pool) -> None:
    empty = pool.allocate(0)
    assert (empty.address, pool.stats().allocated_bytes) == (0, 0)
    empty.record_stream(16)
    empty.free()


def test_a_pool_outlives_its_allocations_even_in_a_cycle() -> None:
    pool = cupool.Pool(memory="host", budget_bytes=8 * MIB)
    cycle: list[object] = [pool, block := pool.allocate(MIB)]
    cycle.append(cycle)
    watch = weakref.ref(pool)
    del pool, cycle
    gc.collect()
    ctypes.memset(block.address, 1, MIB)
    del block
    assert watch() is None


def test_memory_in_a_cycle_lasts_until_its_holder_is_finalized(pool: cupool.Pool) -> None:
    seen = []

    class Holder:
        def __init__(self) -> None:
            self.block, self.cycle = pool.allocate(MIB), self

        def __del__(self) -> None:
            seen.append(pool.stats().allocated_bytes)

    Holder()
    gc.collect()
    assert (seen, pool.stats().allocated_bytes) == ([MIB], 0)


def test_threads_free_each_others_memory(pool: cupool.Pool) -> None:
    with ThreadPoolExecutor(4) as threads:
        blocks = list(threads.map(lambda n: pool.allocate(4096, 16 * (n % 4)), range(2000)))
        assert len({block.address for block in blocks}) == 2000
        list(threads.map(cupool.Allocation.free, blocks))
    assert pool.stats().allocated_bytes == 0


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_handles_are_not_copied(pool: cupool.Pool, duplicate: Callable[[object], object]) -> None:
    for handle in (pool, pool.allocate(1)):
        with pytest.raises(TypeError, match="cannot be copied"):
            duplicate(handle)


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        ({"budget": 1}, TypeError, "unknown setting 'budget'"),
        ({"budget_bytes": 8e9}, TypeError, "budget_bytes must be an integer"),
        ({"budget_bytes": 0}, ValueError, "budget_bytes"),
        ({"budget_bytes": -1}, ValueError, "budget_bytes"),
        ({"max_streams": 1 << 32}, ValueError, "max_streams"),
        ({"budget_fraction": float("nan")}, ValueError, "budget_fraction"),
        ({"budget_fraction": 0.5, "budget_bytes": MIB}, ValueError, "not both"),
        ({"budget_bytes": MIB, "initial_bytes": 2 * MIB}, ValueError, "initial_bytes"),
        ({"memory": "gpu"}, ValueError, "memory must be one of"),
        ({"name": "a\0b"}, ValueError, "name"),
        ({"device": -1}, ValueError, "device"),
    ],
)
def test_bad_settings_are_named(settings: dict, error: type[Exception], cause: str) -> None:
    with pytest.raises(error, match=cause):
        cupool.Pool(**{"memory": "host", **settings})


@pytest.mark.parametrize("nbytes", [-1, (1 << 64) + 1])
def test_sizes_do_not_wrap(pool: cupool.Pool, nbytes: int) -> None:
    with pytest.raises(ValueError, match="nbytes"):
        pool.allocate(nbytes)


def test_a_pool_that_cannot_grow_starts_full() -> None:
    pool = cupool.Pool(memory="host", budget_bytes=8 * MIB, grow=False)
    assert pool.stats().reserved_bytes == 8 * MIB


@pytest.mark.no_gpu
def test_a_missing_gpu_is_an_error() -> None:
    with pytest.raises(cupool.Error, match=r"CUDA|driver"):
        cupool.Pool()


def test_exit_and_fork_with_live_memory(run_script: Callable[[str], str]) -> None:
    code = """
        import atexit, ctypes, os, sys
        atexit.register(lambda: ctypes.memset(block.address, 2, 100))
        import cupool
        block = cupool.Pool(memory="host").allocate(100)
        ctypes.memset(block.address, 1, 100)
        if os.fork() == 0:
            sys.exit()
        print(os.wait()[1], ctypes.string_at(block.address, 1)[0])
    """
    assert run_script(code) == "0 1"


def test_the_structures_match_the_header() -> None:
    def fields(struct: str) -> list[str]:
        body = re.search(rf"struct {struct} {{(.*?)}}", HEADER.read_text().replace("{0}", ""), re.S)
        return re.findall(r"^  \w.*?(\w+);$", body[1], re.M)

    assert [*fields("cupool_stats"), "page_moves", "sleeping_bytes"] == [
        it.name for it in dataclasses.fields(cupool.Stats)
    ]
    assert fields("cupool_config") == [name for name, _ in Config._fields_]


def test_the_package_is_typed() -> None:
    assert files("cupool").joinpath("py.typed").is_file()
