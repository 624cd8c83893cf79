"""CuPy on cupool, on a GPU."""

import gc
from collections.abc import Callable, Iterator

import cupool
import pytest

cupy = pytest.importorskip("cupy", reason="needs CuPy and a GPU")
pytestmark = pytest.mark.gpu

MIB = 1 << 20
# Waits, then copies one byte.
LATE_READ = """
extern "C" __global__ void late_read(const unsigned char *from, unsigned char *to, long long wait) {
  for (long long start = clock64(); clock64() - start < wait;) {}
  *to = *(volatile const unsigned char *)from;
}
"""


@pytest.fixture
def pool() -> Iterator[cupool.Pool]:
    from cupool.cupy import Allocator

    pool = cupool.Pool(budget_bytes=256 * MIB, max_streams=32)
    with cupy.cuda.using_allocator(Allocator(pool)):
        yield pool


def read_late(array: "cupy.ndarray", seen: "cupy.ndarray") -> None:
    kernel = cupy.RawKernel(LATE_READ, "late_read")
    kernel((1,), (1,), (array[len(array) // 2 :], seen, cupy.int64(500_000_000)))


def test_arrays_live_in_the_pool(pool: cupool.Pool) -> None:
    array = cupy.arange(MIB, dtype=cupy.int64)
    assert pool.stats().requested_bytes == 8 * MIB
    assert int((array * 2).sum()) == MIB * (MIB - 1)
    assert cupy.empty(0).size == 0
    del array
    assert pool.stats().allocated_bytes == 0


def test_exhaustion_is_cupys_error_once_garbage_is_collected(pool: cupool.Pool) -> None:
    cycle = [cupy.empty(160 * MIB, cupy.uint8)]
    cycle.append(cycle)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="268,435,456"):
        cupy.empty(160 * MIB, cupy.uint8)
    del cycle
    assert int(cupy.full(160 * MIB, 2, cupy.uint8)[-1]) == 2


@pytest.mark.parametrize("abandoned", [False, True])
def test_memory_follows_the_current_stream(pool: cupool.Pool, abandoned: bool) -> None:
    with cupy.cuda.Stream(non_blocking=True) as stream:
        array, seen = cupy.full(160 * MIB, 1, cupy.uint8), cupy.zeros(1, cupy.uint8)
        read_late(array, seen)
    if abandoned:
        del stream
    del array
    with cupy.cuda.Stream(non_blocking=True):
        other = cupy.full(160 * MIB, 2, cupy.uint8)
    cupy.cuda.Device().synchronize()
    assert (int(seen[0]), int(other[80 * MIB])) == (1, 2)


def test_record_stream(pool: cupool.Pool) -> None:
    array, seen = cupy.full(160 * MIB, 1, cupy.uint8), cupy.zeros(1, cupy.uint8)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as side:
        read_late(array, seen)
    cupy.cuda.get_allocator().record_stream(array[5:], side)
    del array
    other = cupy.full(160 * MIB, 2, cupy.uint8)
    cupy.cuda.Device().synchronize()
    assert (int(seen[0]), int(other[80 * MIB])) == (1, 2)


def test_a_read_that_was_never_declared_is_safe_from_a_third_stream(pool: cupool.Pool) -> None:
    seen = cupy.zeros(1, cupy.uint8)
    with cupy.cuda.Stream(non_blocking=True) as side:
        array = cupy.full(160 * MIB, 1, cupy.uint8)
    side.synchronize()
    read_late(array, seen)
    del array
    with cupy.cuda.Stream(non_blocking=True):
        other = cupy.full(160 * MIB, 2, cupy.uint8)
    cupy.cuda.Device().synchronize()
    assert (int(seen[0]), int(other[80 * MIB])) == (1, 2)


def test_a_result_is_kept_from_each_of_many_short_lived_streams(pool: cupool.Pool) -> None:
    def on_new_stream(value: int) -> "cupy.ndarray":
        with cupy.cuda.Stream(non_blocking=True):
            return cupy.full(MIB, value, cupy.int32)[:100].copy()

    kept = [on_new_stream(value) for value in range(1000)]
    cupy.cuda.Device().synchronize()
    assert [int(array[0]) for array in kept] == list(range(1000))


def test_a_foreign_stream_may_be_destroyed_with_work_queued(pool: cupool.Pool) -> None:
    owner = cupy.cuda.Stream(non_blocking=True)
    with cupy.cuda.ExternalStream(owner.ptr):
        array, seen = cupy.full(160 * MIB, 1, cupy.uint8), cupy.zeros(1, cupy.uint8)
        read_late(array, seen)
    del owner, array
    # The driver is likely to give this stream the handle of the last.
    with cupy.cuda.Stream(non_blocking=True):
        other = cupy.full(160 * MIB, 2, cupy.uint8)
    cupy.cuda.Device().synchronize()
    assert (int(seen[0]), int(other[80 * MIB])) == (1, 2)


def test_every_array_can_back_a_texture(pool: cupool.Pool) -> None:
    texture, runtime = cupy.cuda.texture, cupy.cuda.runtime
    channel = texture.ChannelFormatDescriptor(32, 0, 0, 0, runtime.cudaChannelFormatKindFloat)
    for array in [cupy.zeros(64, cupy.float32) for _ in range(4)]:
        resource = texture.ResourceDescriptor(
            runtime.cudaResourceTypeLinear, arr=array, chDesc=channel, sizeInBytes=array.nbytes
        )
        assert texture.TextureObject(resource, texture.TextureDescriptor()).ptr


def test_a_kernel_reads_an_array_of_another_device(pool: cupool.Pool) -> None:
    runtime = cupy.cuda.runtime
    if runtime.getDeviceCount() < 2 or not runtime.deviceCanAccessPeer(1, 0):
        pytest.skip("needs two GPUs that are peers")
    array = cupy.ones(MIB, cupy.int32)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Device(1):
        assert int((array + cupy.ones(MIB, cupy.int32)).sum()) == 2 * MIB


def test_a_graph_holds_its_temporaries(pool: cupool.Pool) -> None:
    with cupy.cuda.Stream(non_blocking=True) as stream:
        source = cupy.ones(MIB, cupy.float32)
        (source + 1) * 3
        stream.begin_capture()
        output = (source + 1) * 3
        graph = stream.end_capture()
        bystanders = [cupy.full(MIB, 7, cupy.float32) for _ in range(8)]
        graph.launch()
        assert (output.get() == 6).all()
        assert all((array.get() == 7).all() for array in bystanders)


def test_warm_allocations_follow_the_current_stream(pool: cupool.Pool) -> None:
    streams = [cupy.cuda.Stream.null, cupy.cuda.Stream.ptds, cupy.cuda.Stream(non_blocking=True)]

    def address_on(stream: "cupy.cuda.Stream") -> int:
        with stream:
            return cupy.cuda.alloc(4 * MIB).ptr

    first = [address_on(stream) for stream in streams]
    assert len(set(first)) == 3
    assert [address_on(stream) for stream in streams] == first


def test_the_per_thread_stream_as_the_default(
    run_script: Callable[[str], str], monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "1")
    code = """
        import cupool.cupy, cupy
        allocator = cupool.cupy.Allocator(cupool.Pool())
        legacy = allocator.pool.allocate(1000).address
        first, second = (allocator(1000).ptr for _ in range(2))
        print(first == second != legacy)
    """
    assert run_script(code) == "True"


def test_an_array_outlives_its_allocator_and_pool() -> None:
    from cupool.cupy import Allocator

    with cupy.cuda.using_allocator(Allocator(cupool.Pool())):
        cupy.full(MIB, 1, cupy.uint8)
        array = cupy.full(MIB, 2, cupy.uint8)
    gc.collect()
    assert int(array.sum()) == 2 * MIB
    address = array.data.ptr
    del array
    assert cupy.cuda.runtime.pointerGetAttributes(address).type == 0


def test_only_its_own_arrays_can_be_recorded(pool: cupool.Pool) -> None:
    allocator, own = cupy.cuda.get_allocator(), cupy.zeros(1)
    with cupy.cuda.using_allocator(cupy.get_default_memory_pool().malloc):
        foreign = cupy.zeros(1)
    for array in (own, cupy.zeros(0)):
        allocator.record_stream(array, cupy.cuda.Stream.ptds)
    with pytest.raises(ValueError, match="allocation"):
        allocator.record_stream(foreign, cupy.cuda.Stream.ptds)


def test_exit_with_live_arrays(run_script: Callable[[str], str]) -> None:
    code = """
        import cupool.cupy, cupy
        cupy.cuda.set_allocator(cupool.cupy.Allocator(cupool.Pool()))
        with cupy.cuda.Stream():
            array = cupy.zeros(1000)
            print(array.get().sum())
    """
    assert run_script(code) == "0.0"
