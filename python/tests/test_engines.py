"""Real engines and their libraries, on cupool and on PyTorch's own allocator as the control.

Each engine has a KV cache of 4 GiB, so that on a large card the tests can run side by side.
"""

import pytest
from control import Compare, Report, needs

pytestmark = [pytest.mark.gpu, needs("torch", "numpy")]


def check_engine(report: Report) -> None:
    """The engine's own process used the allocator, and its tokens never changed."""
    engine, tokens = report["engine"], report["same"]["tokens"]
    assert engine["pid"] != report["pid"]
    assert engine["backend"] == report["backend"]
    assert engine["allocated_bytes"] >= report["model_bytes"]
    assert engine["replays"] > 0
    # A model whose weights were lost would repeat one token.
    assert len({token for reply in tokens for token in reply}) > 2 * len(tokens)
    for later in report["same"]["tokens_after"]:
        assert later == tokens


@needs("vllm")
def test_vllm_generates_the_same_tokens_across_its_sleeps(compare: Compare) -> None:
    control, pooled = compare("vllm_engine.py")
    for report in (control, pooled):
        check_engine(report)
        assert report["freed_bytes"] >= report["model_bytes"]
    for count in ("compiled", "graphs", "replays"):
        assert pooled["engine"][count] == control["engine"][count] > 0
    # Unless it is given a size, vLLM sizes its cache from these.
    for figure in ("allocated_bytes", "peak_bytes"):
        assert pooled["engine"][figure] == pytest.approx(control["engine"][figure], abs=16 << 20)


@needs("vllm")
def test_vllms_all_reduce_reads_the_other_ranks_graph_memory(compare: Compare) -> None:
    for report in compare("vllm_all_reduce.py"):
        assert report["ranks"] == [report["backend"]] * 2


@needs("sglang", "torch_memory_saver")
def test_sglang_generates_the_same_tokens_across_its_releases(compare: Compare) -> None:
    for report in compare("sglang_engine.py", "release"):
        check_engine(report)
        assert report["freed_bytes"] >= report["model_bytes"]


@needs("sglang")
def test_sglang_takes_weights_from_another_process(compare: Compare) -> None:
    for report in compare("sglang_engine.py", "update"):
        check_engine(report)
        first, second = report["same"]["tokens_of_others"]
        assert first == second != report["same"]["tokens"]


@needs("torch_memory_saver")
@pytest.mark.parametrize("mode", ["preload", "torch"])
def test_the_memory_saver_takes_its_regions_off_the_card(compare: Compare, mode: str) -> None:
    expected = {"weights": 256, "kv_cache": 512} | ({"graph": 128} if mode == "preload" else {})
    for report in compare("memory_saver.py", mode):
        # The small tensor among the weights takes a segment of 2 MiB.
        assert report["freed_mib"] == pytest.approx(expected, abs=2)
