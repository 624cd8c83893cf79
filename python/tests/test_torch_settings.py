"""PyTorch's settings, and the kinds of memory that other libraries rely on, against the control."""

from collections.abc import Callable

import pytest
from control import Compare, needs, on_any_device

pytestmark = needs("torch", "numpy")

Run = Callable[[str], str]


@on_any_device
def test_private_pools_have_plain_memory(compare: Compare) -> None:
    _, pooled = compare("settings.py", "private_pools")
    assert all(pooled["same"]["plain"]) and not pooled["is_ordinary_plain"]
    assert pooled["same"]["entries"][:2] == [["segment_alloc", 2], ["segment_alloc", 20]]


@pytest.mark.gpu
def test_nccl_registers_a_mem_pools_later_segments(compare: Compare) -> None:
    assert compare("settings.py", "nccl_mem_pool")[1]["same"] == {"total": 64 << 20}


@on_any_device
@pytest.mark.parametrize("is_on", [False, True])
def test_expandable_segments_follow_the_setting(compare: Compare, is_on: bool) -> None:
    setting = f"expandable_segments:{is_on}"
    _, pooled = compare("settings.py", "expandable", PYTORCH_ALLOC_CONF=setting)
    steps = pooled["same"]["steps"]
    assert [step[2]["expandable_segments"] for step in steps] == [is_on, False, False, True]
    assert [step[:2] for step in steps] == [[not is_on] * 2, [True] * 2, [True] * 2, [False] * 2]


@on_any_device
def test_the_variable_may_be_set_after_the_import_and_may_name_a_backend(compare: Compare) -> None:
    assert compare("settings.py", "set_after_import")[1]["same"] == {"plain": True, "later": False}


@on_any_device
@pytest.mark.parametrize(
    ("variables", "settings", "is_paged"),
    [
        ({}, "", True),
        ({"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, "", True),
        ({"TMS_INIT_ENABLE": "1"}, "", False),
        ({}, "memory='device_plain'", False),
        (
            {"PYTORCH_ALLOC_CONF": "expandable_segments:False"},
            "budget_bytes=1 << 26, grow=0",
            False,
        ),
    ],
)
def test_the_snapshot_tells_the_truth(
    run_script: Run, variables: dict[str, str], settings: str, is_paged: bool
) -> None:
    code = f"""
        import os
        os.environ |= {variables}
        import cupool.torch, torch
        cupool.torch.install({settings})
        tensor = torch.empty(1 << 20, device="cuda")
        _, handle, _, _, counter, position, *_ = tensor.untyped_storage()._share_cuda_()
        torch.UntypedStorage._release_ipc_counter_cuda(counter, position)
        is_said = torch.cuda.memory._snapshot()["allocator_settings"]["expandable_segments"]
        print(torch.cuda.get_allocator_backend(), handle[1:2] == b"e", is_said)
        del tensor
    """
    assert run_script(code) == f"cupool {is_paged} {is_paged}"


@on_any_device
@pytest.mark.parametrize(
    "choose",
    [
        "os.environ['PYTORCH_ALLOC_CONF'] = 'expandable_segments : False'",
        "change('expandable_segments:False')",
    ],
)
def test_an_early_choice_outlasts_other_settings(run_script: Run, choose: str) -> None:
    code = f"""
        import os, cupool.torch, torch
        cupool.torch.install(budget_bytes=64 << 20, grow=False)
        change = torch._C._accelerator_setAllocatorSettings
        {choose}
        change("max_split_size_mb:128")
        # This makes the pool before PyTorch has started CUDA.
        print("Plain" in cupool.torch.pool(0).dump())
        settings = torch.cuda.memory._snapshot()["allocator_settings"]
        print(settings["expandable_segments"], settings["max_split_size"] >> 20)
    """
    assert run_script(code).split() == ["True", "False", "128"]


@on_any_device
def test_every_other_setting_is_honoured_or_harmless(compare: Compare) -> None:
    settings = (
        "backend:native,expandable_segments:True,per_process_memory_fraction:0.015625,"
        "max_split_size_mb:64,max_non_split_rounding_mb:64,large_segment_size_mb:40,"
        "roundup_power2_divisions:4,garbage_collection_threshold:0.6,"
        "release_lock_on_cudamalloc:True,graph_capture_record_stream_reuse:True,"
        "pinned_use_cuda_host_register:True,pinned_num_register_threads:2"
    )
    _, pooled = compare("settings.py", "every_setting", PYTORCH_CUDA_ALLOC_CONF=settings)
    assert pooled["same"]["figures"] == [1 / 64, True, "refused"]


@on_any_device
def test_the_variable_turns_caching_off(compare: Compare) -> None:
    _, pooled = compare("settings.py", "no_caching", PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert pooled["same"] == {"extent": 1000, "reserved": 0}


@on_any_device
def test_the_cache_serves_requests_under_a_fraction_below_the_live_bytes(compare: Compare) -> None:
    assert len(compare("settings.py", "low_fraction")[1]["same"]["served"]) == 3


@on_any_device
def test_a_failed_kernel_gives_an_accelerator_error(compare: Compare) -> None:
    assert compare("settings.py", "failed_kernel")[1]["same"]["code"] == 710


@on_any_device
def test_memory_that_goes_back_has_a_stack(compare: Compare) -> None:
    assert compare("settings.py", "stack_of_an_unmap")[1]["same"] == {"callers": ["empty_cache"]}
