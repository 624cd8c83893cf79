"""Using the page: by mouse, touch and keyboard, on a phone, in the dark, and after Back."""

import re
from pathlib import Path

import pytest
from charts import ROOT, SAMPLES, WHOLE, Plot, picture, place, rows, shown_tip, tip, two_blocks
from playwright.sync_api import Page

PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}


def drag(page: Page, start: tuple[float, float], end: tuple[float, float]) -> None:
    page.mouse.move(*place(page, *start))
    page.mouse.down()
    page.mouse.move(*place(page, *end))
    page.mouse.up()


def axes(page: Page) -> bytes:
    """A picture of the labels at the map's left."""
    box = page.locator("#map").bounding_box()
    assert box
    return page.screenshot(clip={**box, "width": 55})


def test_a_drag_zooms_and_a_button_undoes_it(plot: Plot, tmp_path: Path) -> None:
    page = plot(two_blocks(tmp_path))
    page.select_option("#layout", "recorded")
    drag(page, (0.2, 0.05), (0.6, 0.2))
    assert "at 0x90000000" in tip(page, 0.9, 0.9)
    page.click("#reset")
    assert "at 0x10000000" in tip(page, 0.9, 0.9)


def test_the_placements_share_a_scale_and_keep_the_zoom(plot: Plot) -> None:
    page = plot(ROOT / "benches/traces/bert-serve-1.csv.gz")
    seen = []
    for _ in range(2):
        page.select_option("#layout", "placed")
        placed = (axes(page), picture(page, "#curves"), picture(page))
        page.select_option("#layout", "recorded")
        assert (axes(page), picture(page, "#curves")) == placed[:2]
        assert picture(page) != placed[2]
        seen.append(placed)
        drag(page, (0.2, 0.5), (0.4, 0.95))
        page.mouse.move(0, 0)
    assert all(whole != zoomed for whole, zoomed in zip(*seen, strict=True))


def test_after_back_the_menus_match_the_map(plot: Plot) -> None:
    page = plot(WHOLE)
    page.select_option("#layout", "recorded")
    page.select_option("#colour", "size")
    page.goto("about:blank")
    page.go_back()
    page.wait_for_load_state("networkidle")
    shown = (picture(page), page.inner_text("#map-legend"))
    for menu in ("#layout", "#colour"):
        page.dispatch_event(menu, "change")
    assert (picture(page), page.inner_text("#map-legend")) == shown


def test_the_keyboard_reads_zooms_and_opens_rows(plot: Plot) -> None:
    page = plot(WHOLE)
    press = page.keyboard.press

    def tab_to(selector: str) -> None:
        for _ in range(30):
            press("Tab")
            if page.locator(f"{selector}:focus").count():
                return
        pytest.fail(f"Tab never reaches {selector}")

    def event() -> int:
        found = re.search(r"event ([\d,]+)", shown_tip(page))
        assert found, shown_tip(page)
        return int(found[1].replace(",", ""))

    tab_to("#curves")
    press("m")
    assert "1 TiB failed" in shown_tip(page)
    press("m")
    assert "The peak, at event 565\n1.256 GiB live" in shown_tip(page)
    whole = picture(page)
    for key in ("+", "+", "+", "ArrowRight", "ArrowRight"):
        press(key)
    assert 565 < event() < 575 and picture(page) != whole
    press("Shift+ArrowRight")
    assert 600 < event() < 650
    press("0")
    assert picture(page) == whole

    tab_to("#map")
    blocks = set()
    for _ in range(4):
        press("ArrowDown")
        blocks.add(shown_tip(page))
    assert len(blocks) == 4 and all("bytes) at 0x" in block for block in blocks)

    tab_to("#at-peak .holder button")
    assert page.is_hidden("#tip") and picture(page) != whole
    closed = len(rows(page, "#at-peak .holders"))
    press("Enter")
    assert len(rows(page, "#at-peak .holders")) > closed


def test_a_finger_reads_zooms_and_opens_rows(plot: Plot) -> None:
    page = plot(WHOLE, **PHONE)
    page.touchscreen.tap(*place(page, 565.5 / 1217 + 0.02, 0.5, "#curves"))
    assert "1.256 GiB live" in shown_tip(page)
    page.touchscreen.tap(*place(page, 0.7, 0.95))
    assert "train.py:3" in shown_tip(page)
    box = page.locator("#tip").bounding_box()
    assert box and box["x"] >= 0 and box["x"] + box["width"] <= 360

    whole, touches = picture(page), page.context.new_cdp_session(page)
    for kind, across in (("touchStart", 0.2), ("touchMove", 0.4), ("touchMove", 0.6)):
        x, y = place(page, across, 0.5)
        touches.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]})
    touches.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    seen = {whole, picture(page)}
    for button in ("#later", "#zoom-in", "#higher"):
        page.tap(button)
        seen.add(picture(page))
    assert len(seen) == 5
    page.tap("#reset")
    assert picture(page) == whole

    page.tap("#at-peak .holder button")
    assert "_init_group" in rows(page, "#at-peak .holders")[1][0]


@pytest.mark.parametrize(
    "name",
    ["torch-whole.pickle", "torch-graph.pickle", "torch-no-history.pickle", "rmm-two-threads.csv"],
)
def test_nothing_overflows_at_360_pixels(plot: Plot, name: str) -> None:
    page = plot(SAMPLES / name, "--budget", "3GiB", **PHONE)
    for button in page.locator("td button").all():
        button.tap()
    overflow = """() => [...document.querySelectorAll("section *, header *")].filter((node) => {
        const parent = node.closest("section, header");
        return node.getBoundingClientRect().right > parent.getBoundingClientRect().right;
    }).map((node) => node.outerHTML.slice(0, 80))"""
    assert page.evaluate(overflow) == []
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def luminance(colour: str) -> float:
    channels = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
    linear = [it / 12.92 if it <= 0.04045 else ((it + 0.055) / 1.055) ** 2.4 for it in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def test_text_stands_out_in_light_and_in_dark_and_the_charts_follow(plot: Plot) -> None:
    page = plot(WHOLE)
    cards = []
    for scheme in ("light", "dark"):
        before = picture(page, "#curves")
        page.emulate_media(color_scheme=scheme)
        style = "(node, name) => getComputedStyle(node)[name]"
        cards.append(luminance(page.locator("#at-peak").evaluate(style, "backgroundColor")))
        for text in ("h2", "th", "#help", "#failure a", ".holder button"):
            ink = luminance(page.locator(text).first.evaluate(style, "color"))
            assert (max(ink, cards[-1]) + 0.05) / (min(ink, cards[-1]) + 0.05) >= 4.5, text
    assert cards[0] > 0.9 and cards[1] < 0.1
    page.wait_for_function(
        "before => document.querySelector('#curves').toDataURL() !== before", arg=before
    )
