"""Makes recordings, and reads a page's charts and tables as a user does."""

from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import Page

ROOT = Path(__file__).parents[3]
SAMPLES = ROOT / "cli/tests/samples"
WHOLE = SAMPLES / "torch-whole.pickle"
HEADER = "Thread,Time,Action,Pointer,Size,Stream\n"
MIB = 1 << 20

Plot = Callable[..., Page]


def two_blocks(folder: Path) -> Path:
    """A log with 6 MiB throughout, and 2 MiB above them in the middle third."""
    log = folder / "two.csv"
    log.write_text(
        f"{HEADER}1,0,allocate,0x10000000,{6 * MIB},0\n"
        f"1,0,allocate,0x90000000,{2 * MIB},0xabc\n"
        f"1,0,free,0x90000000,{2 * MIB},0xabc\n"
    )
    return log


def place(page: Page, across: float, down: float, canvas: str = "#map") -> tuple[float, float]:
    """The window's coordinates of a place in a chart, given as fractions from its top left."""
    page.locator(canvas).scroll_into_view_if_needed()
    box = page.locator(canvas).bounding_box()
    assert box
    return box["x"] + 60 + (box["width"] - 68) * across, box["y"] + 18 + (box["height"] - 42) * down


def shown_tip(page: Page) -> str:
    return page.inner_text("#tip") if page.is_visible("#tip") else ""


def tip(page: Page, across: float, down: float, canvas: str = "#map") -> str:
    page.mouse.move(*place(page, across, down, canvas))
    return shown_tip(page)


def rows(page: Page, table: str) -> list[list[str]]:
    """The cells of a table's visible rows."""
    found = page.locator(f"{table} tbody tr:visible").all()
    return [[cell.strip() for cell in row.locator("td").all_inner_texts()] for row in found]


def picture(page: Page, canvas: str = "#map") -> str:
    return str(page.locator(canvas).evaluate("canvas => canvas.toDataURL()"))
