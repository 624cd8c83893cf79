"""Each part of the allocator's interface, with PyTorch's own allocator as the control."""

import shutil
import subprocess
from pathlib import Path

import pytest
from control import STAND_IN, Compare, needs, on_any_device

pytestmark = needs("torch", "numpy")

MIB = 1 << 20


@on_any_device
def test_statistics(compare: Compare) -> None:
    _, pooled = compare("calls.py", "statistics")
    assert max(step["requested_bytes.all.peak"] for step in pooled["same"]["steps"]) > 40 * MIB
    assert (pooled["same"]["empty"], pooled["same"]["reserved"]) == (0, 0)
    assert [error.startswith("cupool: ") for error in pooled["errors"]] == [True, True]


@on_any_device
def test_caching_can_be_turned_off(compare: Compare) -> None:
    _, pooled = compare("calls.py", "uncached")
    assert pooled["same"]["allocated"] == [4 * MIB, 0]


@on_any_device
def test_the_fraction_changes_at_any_time_and_observers_see_each_failure(compare: Compare) -> None:
    _, pooled = compare("calls.py", "fraction")
    assert pooled["same"]["outcomes"][3:-1] == [True, True, False, False, False, True, False]
    assert pooled["same"]["seen"][0] == [0, 400 * MIB, 512, 1]


@on_any_device
def test_the_profiler_has_memory_columns(compare: Compare) -> None:
    _, pooled = compare("calls.py", "profiler")
    assert pooled["same"] == {"aten::empty": 36.5 * MIB, "[memory]": -38.5 * MIB}


@on_any_device
def test_history_has_stacks_and_suits_the_viewer(compare: Compare) -> None:
    _, pooled = compare("calls.py", "history")
    assert [100 * MIB, "large"] in [event[1::2] for event in pooled["same"]["events"]]
    assert {frames[0][0] for _, frames in pooled["same"]["live"]} == {"empty"}
    assert pooled["same"]["annotations"]


@pytest.mark.skipif(not shutil.which("cupool"), reason="needs the cupool command")
@on_any_device
def test_the_command_plots_a_history(compare: Compare, tmp_path: Path) -> None:
    compare("calls.py", "history")
    page = tmp_path / "page.html"
    subprocess.run(["cupool", "plot", tmp_path / "cupool/history.pickle", "-o", page], check=True)
    assert "calls.py" in page.read_text()


@on_any_device
def test_mem_pools(compare: Compare) -> None:
    _, pooled = compare("calls.py", "mem_pool")
    same = pooled["same"]
    assert (same["reused"], same["apart"], same["kept"], same["left"]) == (True, True, 66, 2)
    assert (same["unsplit"], same["spare"], same["end"]) == (64, [True, False], 0)


@on_any_device
def test_a_mem_pool_with_a_callers_allocator(compare: Compare) -> None:
    _, pooled = compare("calls.py", "callers_allocator")
    assert pooled["same"]["asked"] == [2, 20, 32, 12]
    assert (pooled["same"]["segments"], sum(pooled["same"]["returned"])) == (True, 0)


@on_any_device
def test_checkpoints(compare: Compare) -> None:
    _, pooled = compare("calls.py", "checkpoints")
    assert pooled["same"] == {"outcomes": [True, False, True, True, True], "end": [True, 0]}


@on_any_device
def test_graphs_of_one_pool_share_their_dropped_outputs(compare: Compare) -> None:
    control, pooled = compare("calls.py", "many_graphs")
    print(f"32 graphs hold {pooled['held'] / MIB} MiB, against {control['held'] / MIB}.")
    assert pooled["same"]["left"]
    assert 64 * MIB < pooled["held"] <= 1.25 * control["held"]


@on_any_device
def test_tensors_go_to_another_process_and_back(compare: Compare) -> None:
    _, pooled = compare("calls.py", "sharing")
    assert (pooled["same"]["exit"], pooled["same"]["left"]) == (0, MIB)


@pytest.mark.parametrize("device", [STAND_IN], indirect=True)
def test_two_devices(compare: Compare) -> None:
    _, pooled = compare("calls.py", "two_devices")
    assert (pooled["same"]["devices"], pooled["same"]["reserved"]) == ([0, 1], [0, 0])
