"""Tensors that go to other processes, with and without cupool there."""

from collections.abc import Callable

import pytest
from control import STAND_IN, Compare, needs, on_any_device

pytestmark = needs("torch", "numpy")


@on_any_device
@pytest.mark.parametrize("receiver", ["cupool", "native", "expandable"])
def test_tensors_go_both_ways(compare: Compare, receiver: str) -> None:
    _, pooled = compare("sharing.py", "both_ways", receiver)
    assert pooled["same"] == {"outcomes": [True] * 18, "left": 0, "exit": 0}


@on_any_device
@pytest.mark.parametrize("receiver", ["cupool", "native"])
def test_each_page_is_exported_once_and_closed_with_it(compare: Compare, receiver: str) -> None:
    _, pooled = compare("sharing.py", "many", receiver)
    assert pooled["same"] == {"waited": False, "left": 0, "exit": 0}
    # The 300 tensors have 300 MiB in all, and lie on about 150 pages.
    assert 140 < pooled["counts"][0] == pooled["counts"][1] < 160
    assert pooled["kept"] == 0


@pytest.mark.parametrize("device", [STAND_IN], indirect=True)
def test_more_pages_are_shared_than_the_soft_limit_has_descriptors(
    run_script: Callable[[str], str],
) -> None:
    code = """
        import cupool.torch, os, resource, torch
        cupool.torch.install(budget_bytes=2 << 30)
        tensor = torch.empty(1200 << 20, dtype=torch.uint8, device="cuda")
        # The stand-in takes a descriptor for each page too, so the two fill this limit.
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
        counter = tensor.untyped_storage()._share_cuda_()[4:6]
        torch.UntypedStorage._release_ipc_counter_cuda(*counter)
        print(os.open(os.devnull, os.O_RDONLY) < 1024)
        del tensor
    """
    assert run_script(code) == "True"


@on_any_device
def test_a_sender_that_has_ended_is_named(run_script: Callable[[str], str]) -> None:
    code = """
        import cupool.torch, os, pickle, subprocess, sys, torch
        from pytest import raises
        cupool.torch.install()
        send = '''if True:
            import os, pickle, sys, torch
            shared = torch.empty(8, device="cuda").untyped_storage()._share_cuda_()
            torch.UntypedStorage._release_ipc_counter_cuda(*shared[4:6])
            pickle.dump(shared, sys.stdout.buffer)
        '''
        sent = subprocess.run([sys.executable, "-c", send], capture_output=True, check=True)
        torch.cuda.init()
        with raises(RuntimeError, match="its sender has ended"):
            torch.UntypedStorage._new_shared_cuda(*pickle.loads(sent.stdout)[:-1], False)
    """
    run_script(code)
