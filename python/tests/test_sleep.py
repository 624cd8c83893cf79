"""Sleeping, waking and switching. Each program has a process, since a sleep stops all of PyTorch.

Other tests may be using the GPU, so no program here fills it.
"""

import textwrap
from collections.abc import Callable

import cupool
import pytest
from control import STAND_IN, needs, on_any_device

Run = Callable[[str], str]

PRELUDE = """
    import gc, re, weakref
    import cupool.torch, torch
    from pytest import raises

    cupool.torch.install()
    pool, MIB = cupool.torch.pool(), 1 << 20

    def filled(mib, value, device="cuda"):
        return torch.full((mib * MIB,), value, dtype=torch.uint8).to(device)

    def holds(tensor, value):
        return bool((tensor.cpu() == value).all())
"""
on_stand_in = pytest.mark.parametrize("device", [STAND_IN], indirect=True)


@pytest.fixture
def run(run_script: Run) -> Run:
    return lambda code: run_script("\n".join(map(textwrap.dedent, (PRELUDE, code))))


def test_host_memory_cannot_sleep() -> None:
    pool, keep = cupool.Pool(memory="host"), bytearray(1 << 20)
    block = pool.allocate(1000)
    for given in (None, True, keep, bytearray):
        with pytest.raises(ValueError, match="only device memory"):
            pool.sleep(given)
    # A buffer that was still held could not be resized.
    keep.clear()
    pool.wake()
    assert block.address and not pool.is_asleep and pool.stats().sleeping_bytes == 0


@pytest.mark.parametrize(
    ("keep", "error", "cause"),
    [
        (1 << 30, TypeError, "not int"),
        (bytes(8), ValueError, "writable"),
        (memoryview(bytearray(8))[::2], ValueError, "contiguous"),
    ],
)
def test_memory_that_cannot_keep_the_contents_is_named(
    keep: object, error: type[Exception], cause: str
) -> None:
    with pytest.raises(error, match=cause):
        cupool.Pool(memory="host").sleep(keep)


def test_a_switch_or_a_wait_names_a_wrong_argument() -> None:
    pool, other = cupool.Pool(memory="host"), cupool.Pool(memory="host")
    for error, cause, call in [
        (ValueError, "itself", lambda: pool.switch_to(pool)),
        (ValueError, "only device memory", lambda: pool.switch_to(other)),
        (ValueError, "only device memory", pool.keep_backup),
        (TypeError, "not int", lambda: pool.switch_to(0)),
        (TypeError, "not bytearray", lambda: pool.switch_to(other, keep=bytearray(8))),
        (TypeError, "not int", lambda: pool.wait_for(0)),
        (ValueError, "no live allocation", lambda: pool.wait_for(other.allocate(1), 0)),
    ]:
        with pytest.raises(error, match=cause):
            call()
    pool.wait_for(pool.allocate(1))
    pool.wait_for(pool.allocate(0))
    pool.drop_backup()


@needs("torch")
@on_any_device
def test_contents_are_kept_in_each_kind_of_memory_or_read_as_zeros(run: Run) -> None:
    code = """
        tensors, host = [filled(1, 3), filled(20, 7)], cupool.Pool(memory="host")
        size = pool.stats().reserved_bytes
        for keep in (torch.empty(size // 4), bytearray(size), host.allocate, bytearray, True, None):
            assert pool.sleep(keep) == size and pool.is_asleep
            pool.wake()
            print(*(tensor.cpu().unique().item() for tensor in tensors))
        assert host.stats().allocated_bytes == 0
    """
    assert run(code).splitlines() == ["3 7"] * 5 + ["0 0"]


@needs("torch")
@on_any_device
def test_unfit_memory_leaves_the_pool_awake(run: Run) -> None:
    code = """
        tensor = filled(20, 7)
        with raises(ValueError, match="has 1000: the pool is still awake") as caught:
            pool.sleep(bytearray(1000))
        needed = int(re.search(r"need (\\d+) bytes", str(caught.value))[1])
        hollow = torch.empty(needed)
        hollow.untyped_storage().resize_(0)
        unfit = [tensor, torch.empty(2 * needed)[::2], pool.allocate(1), hollow, lambda _: b""]
        for keep in unfit:
            with raises(ValueError, match="keep"):
                pool.sleep(keep)
        with raises(TypeError, match="not NoneType"):
            pool.sleep(lambda _: None)
        del unfit, keep
        gc.collect()
        pool.sleep(bytearray(needed))
        pool.wake()
        print(needed // MIB, holds(tensor, 7))
    """
    assert run(code) == "20 True"


@needs("torch")
@on_any_device
def test_the_callers_memory_is_held_until_the_wake(run: Run) -> None:
    code = """
        tensor, other = filled(20, 7), cupool.Pool()
        block, keep = other.allocate(MIB), cupool.Pool(memory="host").allocate(64 * MIB)
        pool.sleep(keep)
        with raises(ValueError, match="wake that pool"):
            keep.free()
        with raises(ValueError, match="another sleeping pool"):
            other.sleep(keep)
        with raises(cupool.Error, match="is asleep"):
            pool.sleep(None)
        watch = weakref.ref(keep)
        del keep
        gc.collect()
        assert watch() is not None
        pool.wake()
        assert watch() is None

        buffer = bytearray(64 * MIB)
        other.sleep(buffer)
        with raises(cupool.Error, match="asleep"):
            block.address
        with raises(BufferError):
            buffer.clear()
        del other, block
        gc.collect()
        buffer.clear()
        print(holds(tensor, 7))
    """
    assert run(code) == "True"


@needs("torch")
@on_any_device
def test_the_callers_memory_is_held_until_a_queued_wake_or_a_switch_has_finished(run: Run) -> None:
    code = """
        tensor, other = filled(20, 7), cupool.Pool()
        sleep_again = lambda: (pool.sleep(True), pool.wake())
        switch_back = lambda: (pool.switch_to(other), pool.wake())
        for begin in (pool.wake, lambda wait: other.switch_to(pool, wait=wait)):
            for finish in (None, pool.wake, pool.drop_backup, sleep_again, switch_back):
                pool.sleep(buffer := bytearray(64 * MIB))
                begin(wait=finish is None)
                if finish:
                    with raises(BufferError):
                        buffer.clear()
                    finish()
                buffer.clear()
                print(holds(tensor, 7))
    """
    assert run(code).split() == ["True"] * 10


@needs("torch")
@on_any_device
def test_a_backup_keeps_one_changed_byte(run: Run) -> None:
    code = """
        tensor = filled(70, 7)
        expected, reserved = tensor.cpu(), torch.cuda.memory_reserved()
        pool.keep_backup()
        for index in (0, 33 * MIB + 1, 70 * MIB - 1):
            expected[index] = 8
            tensor[index : index + 1].copy_(expected[index : index + 1])
            assert pool.sleep(keep=True) == reserved
            with raises(cupool.Error, match="asleep"):
                pool.drop_backup()
            pool.wake()
            print(torch.equal(tensor.cpu(), expected))
        pool.drop_backup()
        assert torch.cuda.max_memory_reserved() == reserved
    """
    assert run(code).split() == ["True"] * 3


@needs("torch")
@on_any_device
def test_two_threads_switch_in_opposite_directions(run: Run) -> None:
    code = """
        from concurrent.futures import ThreadPoolExecutor
        tensor, other = filled(4, 7), cupool.Pool()
        block = other.allocate(MIB)
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(cupool.Pool.switch_to, [pool, other] * 20, [other, pool] * 20))
        assert pool.is_asleep != other.is_asleep
        other.switch_to(pool, wait=False)
        pool.wait_for(tensor[MIB:])
        print(holds(tensor, 7))
        pool.switch_to(other, keep=False)
        with raises(cupool.Error, match="asleep"):
            pool.wait_for(tensor)
        pool.wake()
        print(holds(tensor, 0))
    """
    assert run(code).split() == ["True"] * 2


@needs("torch")
@on_any_device
def test_a_sleeping_pool_refuses_all_but_frees_and_reports_no_memory(run: Run) -> None:
    code = """
        torch.cuda.memory._record_memory_history(context=None)
        kept, dropped, private = filled(20, 7), filled(1, 1), torch.cuda.MemPool()
        filled(1, 1)
        reserved, allocated = torch.cuda.memory_reserved(), torch.cuda.memory_allocated()
        pool.sleep(bytearray)

        with raises(RuntimeError, match="cupool: the pool is asleep"):
            torch.empty(1, device="cuda")
        with raises(RuntimeError, match="asleep"), torch.cuda.use_mem_pool(private):
            torch.empty(1, device="cuda")
        with raises(RuntimeError, match="asleep"):
            kept.record_stream(torch.cuda.Stream())
        with raises(RuntimeError, match="asleep"):
            kept.untyped_storage()._share_cuda_()
        figures = torch.cuda.memory_stats()
        for kind in ("all", "small_pool", "large_pool"):
            assert figures[f"reserved_bytes.{kind}.current"] == 0
        assert torch.cuda.memory_snapshot() == [] and torch.cuda.memory_summary()
        assert (pool.stats().reserved_bytes, pool.stats().sleeping_bytes) == (0, reserved)
        del dropped
        gc.collect()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_allocated() == allocated - MIB

        pool.wake()
        assert sum(segment["total_size"] for segment in torch.cuda.memory_snapshot()) == reserved
        assert torch.cuda.memory_reserved() == torch.cuda.max_memory_reserved() == reserved
        print(holds(kept, 7), holds(filled(30, 2), 2))
    """
    assert run(code) == "True True"


@needs("torch")
@on_any_device
def test_a_tensor_that_was_sent_keeps_the_pool_awake_until_it_is_dropped(run: Run) -> None:
    code = """
        import os
        tensor = filled(1, 1)
        with torch.cuda.use_mem_pool(private := torch.cuda.MemPool()):
            plain = filled(1, 2)
        sent = [it.untyped_storage()._share_cuda_()[4:6] for it in (plain, tensor, tensor)]
        for counter in sent[1:]:
            with raises(ValueError, match="sent to another process"):
                pool.sleep(None)
            # This is what a receiver does when it drops the tensor.
            torch.UntypedStorage._release_ipc_counter_cuda(*counter)
        files = len(os.listdir("/proc/self/fd"))
        pool.sleep(bytearray)
        # An exported page's descriptor would keep its memory.
        assert len(os.listdir("/proc/self/fd")) < files and holds(plain, 2)
        pool.wake()
        killed = tensor.untyped_storage()._share_cuda_()[4:6]
        with raises(ValueError, match="forget_receivers"):
            pool.sleep(None)
        with raises(ValueError, match="forget_receivers"):
            pool.switch_to(cupool.Pool())
        cupool.torch.forget_receivers()
        pool.sleep(bytearray)
        pool.wake()
        for counter in sent[0], killed:
            torch.UntypedStorage._release_ipc_counter_cuda(*counter)
        print(holds(tensor, 1))
        del tensor, plain
    """
    assert run(code) == "True"


@needs("torch")
@on_stand_in
def test_each_device_sleeps_by_itself_and_a_full_one_can_be_woken_later(run: Run) -> None:
    code = """
        first, second = filled(64, 1), filled(8, 2, "cuda:1")
        pool.sleep(bytearray)
        assert holds(second, 2) and torch.cuda.memory_reserved(1) > 0
        free_bytes = torch.cuda.mem_get_info()[0]
        rival = cupool.Pool(memory="device_plain", initial_bytes=free_bytes - 32 * MIB, grow=False)
        with raises(cupool.OutOfMemoryError):
            pool.wake()
        assert pool.is_asleep and torch.cuda.memory_reserved(0) == 0
        del rival
        pool.wake()
        print(holds(first, 1))
    """
    assert run(code) == "True"


@needs("torch")
@pytest.mark.gpu
def test_a_models_graph_gives_the_same_output_after_a_sleep(run: Run) -> None:
    code = """
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True)
        model = torch.nn.TransformerEncoder(layer, 4).cuda().eval()
        tokens, graph = torch.randn(8, 128, 512, device="cuda"), torch.cuda.CUDAGraph()
        saved = [(it, it.cpu()) for it in (tokens, *model.parameters())]
        eager = model(tokens).cpu()
        with torch.cuda.graph(graph):
            output = model(tokens)
        graph.replay()
        expected = output.cpu()
        assert expected.std() > 0.5

        pinned = lambda size: torch.empty(size, dtype=torch.uint8, pin_memory=True)
        for keep in (pinned, cupool.Pool(memory="pinned").allocate, None):
            output.zero_()
            pool.sleep(keep)
            pool.wake()
            if keep is None:
                assert all(holds(tensor, 0) for tensor, _ in saved)
                for tensor, values in saved:
                    tensor.copy_(values)
            graph.replay()
            print(torch.equal(output.cpu(), expected), torch.equal(model(tokens).cpu(), eager))
    """
    assert run(code).split() == ["True"] * 6


@needs("torch")
@pytest.mark.gpu
def test_weights_that_are_updated_in_place_between_sleeps_are_kept(run: Run) -> None:
    code = """
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(4))).cuda()
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model[1:].parameters(), lr=0.1)
        weights = lambda: torch.cat([it.detach().cpu().flatten() for it in model.parameters()])
        for _ in range(3):
            before = weights()
            model(torch.randn(8, 2048, device="cuda")).square().mean().backward()
            optimizer.step()
            model.zero_grad()
            expected = weights()
            pool.sleep(keep=True)
            pool.wake()
            print(torch.equal(weights(), expected), not torch.equal(before, expected))
    """
    assert run(code).split() == ["True"] * 6


@needs("torch")
@pytest.mark.gpu
def test_a_queued_wake_orders_what_is_waited_for_and_what_is_new(run: Run) -> None:
    """The copies of 2 GiB are still running when the first kernels are queued."""
    code = """
        layers = [torch.full((64 * MIB,), n, dtype=torch.int32, device="cuda") for n in range(8)]
        layers[0].min(), layers[0].fill_(0)
        for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                old = torch.full_like(layers[0], -1)
                pool.sleep(keep=True)
                del old
                pool.wake(wait=False)
                new = torch.full_like(layers[0], 9)
                least = []
                for layer in reversed(layers):
                    pool.wait_for(layer)
                    least.append(layer.min())
                pool.wake()
                print(*(it.item() for it in least), holds(new, 9))
    """
    assert run(code).splitlines() == ["7 6 5 4 3 2 1 0 True"] * 2


@needs("torch")
@pytest.mark.gpu
def test_a_forward_pass_during_a_queued_wake_is_right(run: Run) -> None:
    """It follows the manual's example, with matrix products that use cuBLAS's workspace."""
    code = """
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        with torch.device("cuda"):
            layers = [torch.nn.Linear(8192, 8192, dtype=torch.bfloat16) for _ in range(16)]
            first = torch.randn(4, 8192, dtype=torch.bfloat16)
        expected = torch.nn.Sequential(*layers)(first).cpu()
        for _ in range(3):
            pool.sleep(keep=True)
            pool.wake(wait=False)
            torch._C._cuda_clearCublasWorkspaces()
            pool.wait_for(x := first)
            for layer in layers:
                for tensor in layer.parameters():
                    pool.wait_for(tensor)
                x = layer(x)
            pool.wake()
            print(torch.equal(x.cpu(), expected))
    """
    assert run(code).split() == ["True"] * 3


@needs("torch", "cupy")
@pytest.mark.gpu
def test_pytorch_and_cupy_take_turns_and_their_graphs_still_work(run: Run) -> None:
    code = """
        import cupool.cupy, cupy
        other = cupool.Pool()
        cupy.cuda.set_allocator(cupool.cupy.Allocator(other))
        with cupy.cuda.Stream(non_blocking=True) as stream:
            array = cupy.zeros(64 * MIB, dtype=cupy.int32)
            array += 1
            stream.begin_capture()
            array += 1
            cupy_graph = stream.end_capture()
            other.sleep(keep=True)

            tensor = torch.ones(64 * MIB, dtype=torch.int32, device="cuda").mul_(2)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                tensor.mul_(2)
            for wait in (True, False, False):
                pool.switch_to(other, wait=wait)
                other.wait_for(array[1:])
                cupy_graph.launch()
                print(int(array.min()), int(array.max()), pool.is_asleep)
                other.switch_to(pool, wait=wait)
                pool.wait_for(tensor)
                graph.replay()
                print(tensor.min().item(), tensor.max().item(), other.is_asleep)
            pool.wake()
            other.wake()
    """
    assert run(code).splitlines() == [f"{it} {it} True" for it in (2, 4, 3, 8, 4, 16)]


@needs("torch")
@pytest.mark.gpu
def test_the_drivers_free_memory_rises_during_a_sleep(run: Run) -> None:
    """Other processes may take memory between the two readings, so one round in ten is enough."""
    code = """
        cache = torch.ones(4096 * MIB, dtype=torch.uint8, device="cuda")

        def rise():
            before = torch.cuda.mem_get_info()[0]
            pool.sleep(None)
            after = torch.cuda.mem_get_info()[0]
            pool.wake()
            return after - before

        print(any(rise() >= cache.nbytes for _ in range(10)), cache.max().item())
    """
    assert run(code) == "True 0"


@needs("cupy")
@pytest.mark.gpu
def test_cupys_arrays_and_graphs_outlast_a_sleep(run_script: Run) -> None:
    code = """
        import cupool.cupy, cupy
        from pytest import raises

        pool = cupool.Pool()
        cupy.cuda.set_allocator(cupool.cupy.Allocator(pool))
        with cupy.cuda.Stream(non_blocking=True) as stream:
            values = cupy.arange(1 << 20)
            values * 2 + 1
            stream.begin_capture()
            output = values * 2 + 1
            graph = stream.end_capture()
            for keep in (cupy.cuda.alloc_pinned_memory, True, None):
                dropped = cupy.empty(1000)
                pool.sleep(keep)
                del dropped
                with raises(cupool.Error, match="asleep"):
                    cupy.empty(1000)
                pool.wake()
                graph.launch()
                print(int(output.sum()))
    """
    assert run_script(code).split() == [str(1 << 40)] * 2 + [str(1 << 20)]
