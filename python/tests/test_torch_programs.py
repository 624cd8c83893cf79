"""Whole programs, unedited, on cupool and on PyTorch's own allocator as the control."""

import pytest
from control import Compare, needs

pytestmark = [pytest.mark.gpu, needs("torch", "numpy")]

MIB = 1 << 20


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_distributed_training_on_one_rank(compare: Compare, wrapper: str) -> None:
    _, pooled = compare("one_rank.py", wrapper)
    assert pooled["same"]["peak"] > pooled["same"]["current"] > 0


@needs("transformers", "accelerate", "triton")
def test_transformers_generates_with_both_caches(compare: Compare) -> None:
    for report in compare("llama_generate.py"):
        assert report["devices"] == ["cuda"]
        assert report["graphs"] > 0


@needs("transformers", "accelerate", "peft", "psutil")
def test_the_trainer_measures_memory_while_it_trains_lora(compare: Compare) -> None:
    control, pooled = compare("lora_trainer.py")
    metrics = pooled["metrics"]
    assert metrics == pytest.approx(control["metrics"], abs=2 * MIB)
    assert metrics["init_mem_gpu_alloc_delta"] == pytest.approx(pooled["weight_bytes"], rel=0.05)
    assert metrics["train_mem_gpu_alloc_delta"] > 0
    assert metrics["train_mem_gpu_peaked_delta"] > MIB


@needs("lightning")
def test_lightning_logs_the_statistics(compare: Compare) -> None:
    control, pooled = (report["logged"] for report in compare("lightning_monitor.py"))
    assert pooled.keys() >= control.keys()
    for moment in ("current", "peak"):
        for name in ("requested_bytes", "allocation"):
            assert pooled[f"{name}.all.{moment}"] == control[f"{name}.all.{moment}"]
        names = ("requested_bytes", "allocated_bytes", "active_bytes", "reserved_bytes")
        steps = list(zip(*(pooled[f"{name}.all.{moment}"] for name in names), strict=True))
        assert len(steps) == 4
        for requested, allocated, active, reserved in steps:
            assert 0 < requested <= allocated <= active <= reserved
            assert allocated < requested + MIB


@needs("timm")
def test_timm_trains_infers_and_benchmarks_convolutions(compare: Compare) -> None:
    control, pooled = compare("timm_resnet.py")
    assert pooled["logits"] == pytest.approx(control["logits"], rel=1e-3, abs=1e-3)
    assert pooled["gradient_norm"] == pytest.approx(control["gradient_norm"], rel=1e-2)


@needs("triton")
@pytest.mark.parametrize("mode", ["inference", "training"])
def test_graph_trees_branch_and_restore_checkpoints(compare: Compare, mode: str) -> None:
    _, pooled = compare("graph_trees.py", mode)
    assert pooled["same"]["skips"] == 0
    assert pooled["same"]["checkpoints"] > 0
    assert max(pooled["same"]["branches"]) >= 2
