"""What the page says of a recording."""

import gzip
import pickle
import random
from pathlib import Path

import pytest
from charts import HEADER, MIB, ROOT, SAMPLES, WHOLE, Plot, rows, tip, two_blocks


def test_hovering_names_the_block_under_the_pointer(plot: Plot, tmp_path: Path) -> None:
    page = plot(two_blocks(tmp_path))
    page.select_option("#layout", "recorded")
    assert "6 MiB (6,291,456 bytes) at 0x10000000" in tip(page, 0.4, 0.6)
    assert "live at the end" in tip(page, 0.4, 0.6)
    upper = tip(page, 0.4, 0.1)
    assert "at 0x90000000\nstream 0xabc\nallocated at event 1, freed at event 2" in upper
    assert tip(page, 0.9, 0.1) == ""
    assert "At event 1\n8 MiB live" in tip(page, 0.4, 0.5, "#curves")
    assert "At event 2\n6 MiB live" in tip(page, 0.7, 0.5, "#curves")


def test_the_users_own_line_heads_the_table_and_opens_into_its_stacks(plot: Plot) -> None:
    page = plot(WHOLE)
    assert "Peak live\n1.256 GiB" in page.inner_text("#figures")
    assert "Peak reserved by PyTorch\n1.564 GiB" in page.inner_text("#figures")
    assert "train.py:8" in page.inner_text("#map-legend")
    closed = rows(page, "#at-peak .holders")
    assert closed[0] == ["<module> (train.py:8)", "107", "743.4 MiB", "57.8%"]
    page.click("#at-peak .holder button")
    parts = rows(page, "#at-peak .holders")[1 : 1 - len(closed)]
    assert parts[0][:3] == ["_init_group (torch/optim/adam.py:178)", "28", "204.3 MiB"]
    assert parts[-1][0] == "13 more"
    assert sum(int(part[1]) for part in parts) == 107
    page.click("#at-peak .part button")
    stack = rows(page, "#at-peak .holders")[2][0].splitlines()
    assert stack[1::3] == ["step (torch/optim/adam.py:238)", "<module> (train.py:8)"]
    page.click("#at-peak .holder button")
    assert rows(page, "#at-peak .holders") == closed


def test_a_row_for_the_remainder_makes_the_table_whole(plot: Plot, tmp_path: Path) -> None:
    log = tmp_path / "sizes.csv"
    log.write_text(
        HEADER + "".join(f"1,0,allocate,{n << 32:#x},{n * MIB},0\n" for n in range(1, 21))
    )
    table = rows(plot(log), "#at-peak .holders")
    assert table[0] == ["Blocks of 20 MiB on stream 0x0", "1", "20 MiB", "9.5%"]
    assert table[12:] == [["8 more", "8", "36 MiB", "17.1%"]]


def test_a_failed_allocation_has_its_moment_size_line_and_holders(plot: Plot) -> None:
    page = plot(WHOLE)
    failure = page.inner_text("#failure")
    assert "1 TiB failed after event 1,216, in <module> (train.py:9)" in failure
    assert "678 MiB was live. PyTorch had reserved 768 MiB" in failure
    assert "The device had 105.8 GiB free" in failure
    assert rows(page, "#at-failure .holders")[0][:3] == ["<module> (train.py:8)", "58", "441.6 MiB"]
    assert "1 TiB failed" in tip(page, 0.998, 0.5, "#curves")


def test_a_menu_chooses_among_failures(plot: Plot, tmp_path: Path) -> None:
    log = tmp_path / "failures.csv"
    steps = (
        f"1,0,allocate failure,(nil),{n << 30},0\n1,0,allocate,{n << 32:#x},{MIB},0\n"
        for n in range(1, 41)
    )
    log.write_text(HEADER + "".join(steps))
    page = plot(log)
    assert "40 GiB failed after event 38" in page.inner_text("#failure-title")
    page.select_option("#refusal", label="33 of 40")
    assert "33 GiB failed" in page.inner_text("#failure-title")
    assert "32 MiB live" in page.inner_text("#at-failure h2")
    page.select_option("#refusal", label="1 of 40")
    assert "1 GiB failed at the start" in page.inner_text("#failure-title")
    assert rows(page, "#at-failure .holders") == []


@pytest.mark.parametrize(
    ("asked", "device_free", "cause"), [(90, 10, "in pieces"), (90, 900, "a limit"), (500, 10, "")]
)
def test_a_failure_has_its_likely_cause(
    plot: Plot, tmp_path: Path, asked: int, device_free: int, cause: str
) -> None:
    history = [
        {"action": "alloc", "addr": 1 << 32, "size": MIB, "stream": 0},
        {"action": "oom", "size": asked * MIB, "stream": 0, "device_free": device_free * MIB},
    ]
    segment = {"address": 1 << 32, "total_size": 100 * MIB, "stream": 0, "blocks": []}
    snapshot = tmp_path / "oom.pickle"
    snapshot.write_bytes(pickle.dumps({"segments": [segment], "device_traces": [history]}))
    verdict = plot(snapshot).inner_text("#failure-facts").partition(" So ")[2]
    assert cause in verdict and bool(verdict) == bool(cause)


def test_each_stream_has_its_live_and_its_free_bytes(plot: Plot, tmp_path: Path) -> None:
    def entry(action: str, stream: int, mib: int) -> dict[str, object]:
        return {"action": action, "addr": stream << 32, "size": mib * MIB, "stream": stream}

    history = [
        *(entry(action, 1, 300) for action in ("segment_alloc", "alloc", "free_completed")),
        entry("segment_alloc", 2, 500),
        entry("alloc", 2, 400),
    ]
    segments = [
        {"address": stream << 32, "total_size": mib * MIB, "stream": stream, "blocks": []}
        for stream, mib in ((1, 300), (2, 500), (3, 20))
    ]
    snapshot = tmp_path / "stranded.pickle"
    snapshot.write_bytes(pickle.dumps({"segments": segments, "device_traces": [history]}))
    table = rows(plot(snapshot), "#at-peak .streams")
    expected = [["0x2", "400 MiB", "100 MiB"], ["0x1", "0 B", "300 MiB"], ["0x3", "0 B", "20 MiB"]]
    assert [row[:3] for row in table[:3]] == expected

    log = tmp_path / "freed.csv"
    lines = ["allocate,1,{0},1", "allocate,2,{0},2", "free,2,{0},2", "allocate failure,0,1,1"]
    log.write_text("\n".join(lines).format(64 * MIB))
    table = rows(plot(log, "--budget", "1GiB"), "#at-failure .streams")
    assert table[:2] == [["0x1", "64 MiB", "0 B"], ["0x2", "0 B", "64 MiB"]]


def test_hovering_the_peaks_line_on_a_long_log_gives_the_peak(plot: Plot) -> None:
    page = plot(ROOT / "benches/traces/four-streams-1.csv.gz")
    assert "97,296 events" in page.inner_text("#summary")
    for pixels in (-2, 0, 2):
        across = 17_076.5 / 97_296 + pixels / 1126
        assert "The peak, at event 17,076\n3.137 GiB live" in tip(page, across, 0.5, "#curves")
    assert "3.137 GiB live" in tip(page, 17_076.5 / 97_296, 0.5)
    # Elsewhere a pixel gives the highest of the many events under it.
    assert tip(page, 0.5, 0.5, "#curves").startswith("The highest from event 48,")


def test_blocks_from_before_the_recording_are_there_from_the_start(plot: Plot) -> None:
    page = plot(SAMPLES / "torch-truncated.pickle")
    assert page.inner_text("#summary").startswith("308 events · 2 streams · 133 blocks from before")
    start = tip(page, 0.0005, 0.5, "#curves")
    assert start.startswith("At the start\n7") and " MiB live" in start
    assert "from before the recording" in tip(page, 0.001, 0.7)


def test_the_page_states_the_budget_and_explains_addresses_above_it(plot: Plot) -> None:
    page = plot(WHOLE, "--budget", "1300MiB")
    assert "Budget\n1.27 GiB" in page.inner_text("#figures")
    assert "above the 1.27 GiB that cupool reserved" in page.inner_text("#above")
    page = plot(WHOLE, "--budget", "4GiB")
    assert page.is_hidden("#above")
    assert "with no budget" in plot(WHOLE).inner_text("#summary")


def test_graph_memory_has_a_row_and_a_place_on_the_map(plot: Plot) -> None:
    page = plot(SAMPLES / "torch-graph.pickle")
    assert "held for graphs\n2.002 GiB" in page.inner_text("#figures")
    assert rows(page, "#at-peak .holders")[0][2] == "1.002 GiB"
    assert tip(page, 0.98, 0.25).startswith("Held for graphs\n1 GiB")
    assert tip(page, 0.6, 0.25).startswith("workload (serve.py:10)\n1 GiB")


def test_a_buffer_that_outlives_its_run_hides_no_other_block(plot: Plot, tmp_path: Path) -> None:
    steps = [
        ("allocate", 1000, 300),
        ("graph hold", 1000, 300),
        ("free", 1000, 300),
        ("allocate", 1200, 100),
        ("graph release", 1000, 200),
        ("allocate", 5000, 2),
        ("free", 5000, 2),
    ]
    log = tmp_path / "outlives.csv"
    log.write_text("".join(f"{verb},{at * MIB:#x},{mib * MIB},0\n" for verb, at, mib in steps))
    page = plot(log)
    # The replay places what is left of the run anew, at the bottom.
    assert "allocated at event 2, live at the end" in tip(page, 0.55, 0.15)
    assert tip(page, 0.9, 0.15) == ""
    assert tip(page, 0.9, 0.85).startswith("Held for graphs\n100 MiB")
    page.select_option("#layout", "recorded")
    assert "allocated at event 2, live at the end" in tip(page, 0.9, 0.15)


def test_a_bare_list_of_segments_is_drawn_as_it_is(plot: Plot) -> None:
    page = plot(SAMPLES / "torch-bare-segments.pickle")
    assert "_record_memory_history" in page.inner_text("#no-history")
    assert page.is_hidden("#curves") and "cupool" not in page.inner_text("#figures")
    assert rows(page, "#at-peak .holders")[0][:3] == ["<module> (train.py:8)", "58", "441.6 MiB"]
    assert rows(page, "#at-peak .streams")[0] == ["0x0", "678 MiB", "88.04 MiB"]
    assert "train.py:8" in tip(page, 0.5, 0.8)
    assert "A free part of a segment" in tip(page, 0.5, 0.07)


def test_labels_and_file_names_stay_text(plot: Plot, tmp_path: Path) -> None:
    label = "</script><b id=made>\"'&amp;\\ <!-- <script> /* script */ \u2028${1}"
    frames = [{"name": label, "filename": "", "line": 0}] * 2
    history = [
        {"action": action, "addr": 4096, "size": MIB, "stream": 0, "frames": frames}
        for action in ("alloc", "oom")
    ]
    snapshot = tmp_path / "<b id=made>&lt;\"'.pickle"
    snapshot.write_bytes(pickle.dumps({"segments": [], "device_traces": [history]}))
    page = plot(snapshot)
    tip(page, 0.3, 0.5)
    for place in ("#tip div", "#map-legend li", ".holder td", ".part button", ".stack li"):
        assert page.locator(place).first.text_content() == label
    assert str(page.text_content("#failure-title")).endswith(label)
    assert page.text_content("#file") == snapshot.name
    assert page.title().startswith(snapshot.name)
    assert page.locator("#made").count() == 0


def test_a_real_trace_of_200_000_events_is_drawn_whole(plot: Plot) -> None:
    page = plot(ROOT / "benches/traces/llm-continuous-1.csv.gz")
    assert "201,763 events" in page.inner_text("#summary")
    assert page.is_hidden("#omitted")
    assert any("bytes) at 0x" in tip(page, 0.5, down / 10) for down in range(1, 10))


def test_200_000_unlike_blocks_still_fit(plot: Plot, tmp_path: Path) -> None:
    chance = random.Random(1)
    lines = (
        f"1,0,allocate,{address:#x},{chance.randrange(1, 100_000)},{chance.randrange(4)}\n"
        for address in chance.sample(range(1, 1 << 47), 200_000)
    )
    log = tmp_path / "unlike.csv.gz"
    log.write_bytes(gzip.compress((HEADER + "".join(lines)).encode(), 1))
    page = plot(log)
    assert "of 200,000 blocks" in page.inner_text("#omitted")
    assert "bytes) at 0x" in tip(page, 0.99, 0.5)


def test_long_stacks_at_many_failures_still_fit(plot: Plot, tmp_path: Path) -> None:
    def entry(action: str, number: int) -> dict[str, object]:
        inner = {"name": "<" * 300, "filename": "<" * 400, "line": number}
        own = {"name": "<" * 300, "filename": "/" + "<" * 290 + ".py", "line": number % 20}
        frames = [inner] * 150 + [own]
        return {"action": action, "addr": number << 20, "size": 9, "stream": 0, "frames": frames}

    history = [entry("alloc", n) for n in range(1, 200)] + [entry("oom", n) for n in range(20)]
    snapshot = tmp_path / "deep.pickle"
    snapshot.write_bytes(pickle.dumps({"segments": [], "device_traces": [history]}))
    page = plot(snapshot)
    assert page.is_hidden("#omitted")
    assert page.locator("#at-peak .stack li").nth(100).text_content() == "and 51 more"


def test_a_log_of_empty_blocks_draws_an_empty_page(plot: Plot, tmp_path: Path) -> None:
    log = tmp_path / "empty.csv"
    log.write_text(HEADER + "1,0,allocate,(nil),0,0\n")
    page = plot(log)
    assert "Peak live\n0 B" in page.inner_text("#figures")
    assert tip(page, 0.3, 0.5) == ""
