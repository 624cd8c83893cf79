"""What takes a PyTorch process of its own: forking, failing and exiting."""

from collections.abc import Callable

import pytest

pytest.importorskip("torch", reason="needs PyTorch and a GPU")
pytestmark = pytest.mark.gpu

Run = Callable[[str], str]


def test_forks_before_and_after_the_first_use_and_a_busy_exit(run_script: Run) -> None:
    code = """
        import os, cupool.torch, torch
        cupool.torch.install()
        if os.fork() == 0:
            os._exit(int(torch.ones(4, device="cuda").sum().item() != 4))
        print(os.wait()[1], flush=True)

        torch.cuda.set_per_process_memory_fraction(0.125)
        tensor, graph = torch.ones(1 << 20, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = tensor + 1
        if os.fork() == 0:
            del tensor, output
            os._exit(0)
        print(os.wait()[1])

        loader = torch.utils.data.DataLoader(range(10), num_workers=2, pin_memory=True)
        print(sum(batch.cuda() for batch in loader).item(), tensor.sum().item())
        print(round(torch.cuda.mem_get_info()[1] / cupool.torch.pool().stats().budget_bytes))
        torch.cuda._sleep(500_000_000)
        graph.replay()
    """
    assert run_script(code).split() == ["0", "0", "45", "1048576.0", "8"]


def test_a_failed_capture_loses_no_memory(run_script: Run) -> None:
    code = """
        import cupool.torch, torch
        cupool.torch.install(budget_bytes=1 << 30)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            tensor = torch.ones(600 << 20, dtype=torch.uint8, device="cuda")
            for step in (torch.cuda.synchronize, graph.capture_end):
                try:
                    step()
                except RuntimeError:
                    print("refused")
        del graph, tensor
        print(torch.ones(600 << 20, dtype=torch.uint8, device="cuda").max().item())
    """
    assert run_script(code).split() == ["refused", "refused", "1"]


@pytest.mark.parametrize("memory", ["device_plain", "device"])
def test_a_fixed_pool_keeps_its_memory_through_a_capture(run_script: Run, memory: str) -> None:
    code = f"""
        import cupool.torch, torch
        cupool.torch.install(memory="{memory}", budget_bytes=256 << 20, grow=False, steal=False)
        source, graph = torch.ones(1 << 20, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = (source + 1) * 2
        graph.replay()
        print(output.mean().item(), cupool.torch.pool().stats().reserved_bytes >> 20)
    """
    assert run_script(code) == "4.0 256"


def test_the_profiler_shows_memory_beside_kernels(run_script: Run) -> None:
    code = """
        import os, cupool.torch, torch
        cupool.torch.install()
        # The profiler's own library writes notices there.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        with torch.profiler.profile(profile_memory=True) as profile:
            doubled = torch.ones(1 << 20, device="cuda") * 2
        rows = profile.key_averages()
        print("Self CUDA Mem" in rows.table())
        print(*(row.self_device_memory_usage for row in rows if row.key == "aten::mul"))
    """
    assert run_script(code).split() == ["True", str(4 << 20)]


def test_two_devices(run_script: Run) -> None:
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    code = """
        import cupool.torch, torch
        cupool.torch.install()
        matrix = torch.arange(1 << 20, device="cuda:0").view(1024, -1)
        moved = torch.empty_like(matrix, device="cuda:1").copy_(matrix.T)
        print(torch.equal(moved.cpu(), matrix.T.cpu()), torch.cuda.current_device())
        print(cupool.torch.pool(1).stats().requested_bytes)
    """
    assert run_script(code).split() == ["True", "0", str(8 << 20)]
