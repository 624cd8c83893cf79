"""Opens the pages that `cupool plot` writes in Chromium. CUPOOL names the command."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from charts import ROOT, Plot
from playwright.sync_api import Browser, Page, sync_playwright

CUPOOL = os.environ.get("CUPOOL", str(ROOT / "target/debug/cupool"))


@pytest.fixture(scope="session")
def browser() -> Iterator[Browser]:
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture
def plot(browser: Browser, tmp_path: Path) -> Iterator[Plot]:
    """Plots a file and opens the page, which must be small, quiet and self-contained."""
    output = tmp_path / "plot.html"
    complaints: list[str] = []
    requests: set[str] = set()
    pages: list[Page] = []

    def open_plot(file: Path, *arguments: str, **device: Any) -> Page:
        subprocess.run([CUPOOL, "plot", file, "-o", output, *arguments], check=True)
        assert output.stat().st_size < 5_000_000
        page = browser.new_page(**{"viewport": {"width": 1280, "height": 2000}} | device)
        pages.append(page)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.message))
        page.on("request", lambda request: requests.add(request.url))
        page.goto(output.as_uri())
        return page

    yield open_plot
    for page in pages:
        page.close()
    assert complaints == []
    assert requests == {output.as_uri()}
