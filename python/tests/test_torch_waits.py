"""cupool waits for no stream, thread or device that PyTorch's own allocator would leave alone."""

import json
from pathlib import Path

import pytest
from control import PROGRAMS, STAND_IN, Compare, launch, needs, on_any_device

pytestmark = needs("torch", "numpy")
with_two_devices = pytest.mark.parametrize("device", [STAND_IN], indirect=True)


@on_any_device
def test_no_call_waits_for_an_unrelated_stream(compare: Compare) -> None:
    waited = compare("waits.py", "unrelated_stream")[1]["same"]["waited"]
    assert list(waited.values()) == [False] * 5


@on_any_device
def test_other_threads_allocate_during_a_wait(tmp_path: Path, device: dict[str, str]) -> None:
    command = ["-m", "cupool.torch", str(PROGRAMS / "waits.py"), "other_threads"]
    with launch(command, tmp_path / "run", device) as process:
        assert process.wait(timeout=120) == 0, (tmp_path / "run/stderr").read_text()
    report = json.loads((tmp_path / "run/stdout").read_text())
    assert report["same"] == {"waited": False, "overlapped": True}
    assert report["left"] < 128


@with_two_devices
def test_another_devices_stream_is_followed_by_its_own_events(compare: Compare) -> None:
    control, pooled = compare("waits.py", "other_devices_stream")
    assert pooled["same"] == {"waited": [False, False], "reused": False}
    assert pooled["reserved"] <= control["reserved"] + 20


@with_two_devices
@pytest.mark.parametrize("variables", [{}, {"STAND_IN_STRANGERS": "1"}])
def test_a_process_on_one_device_leaves_the_other_alone(
    compare: Compare, variables: dict[str, str]
) -> None:
    expandable = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    same = compare("waits.py", "one_of_two_devices", **expandable, **variables)[1]["same"]
    assert (same["alone"], same["plain"], same["limited"]) == ([False, False], False, 0.25)
    assert same["peers"] == [not variables] * 2
