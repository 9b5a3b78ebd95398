"""Both reports in a real browser, with no network."""

import os
import shutil
from itertools import combinations
from typing import NamedTuple

import pytest

from tests.experiments.support import command

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--window-size=1280,900",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
LOADED_FIGURES = "return [...document.images].filter(each => each.naturalWidth > 500).length"
FETCHED_FILES = "return performance.getEntriesByType('resource').length"
TABLES_FIT = """
return [...document.querySelectorAll(".scroll")].every(t => t.scrollWidth <= t.clientWidth);
"""
# Each figure is put into the page as live SVG, so that the browser lays out its text.
TEXT_BOXES = """
const sides = ["left", "top", "right", "bottom"];
const edges = element => sides.map(side => element.getBoundingClientRect()[side]);
return [...document.images].map(image => {
    const bytes = Uint8Array.from(atob(image.src.split(",")[1]), c => c.charCodeAt(0));
    const holder = document.body.appendChild(document.createElement("div"));
    holder.innerHTML = new TextDecoder().decode(bytes);
    const texts = [...holder.querySelectorAll("text")].map(text => [text.textContent, edges(text)]);
    return [edges(holder.querySelector("svg")), texts];
});
"""


class Box(NamedTuple):
    """A rectangle in pixels. Its comparisons allow for rounding."""

    left: float
    top: float
    right: float
    bottom: float

    def holds(self, other):
        across = other.left >= self.left - 1 and other.right <= self.right + 1
        down = other.top >= self.top - 1 and other.bottom <= self.bottom + 1
        return across and down

    def overlaps(self, other):
        width = min(self.right, other.right) - max(self.left, other.left)
        height = min(self.bottom, other.bottom) - max(self.top, other.top)
        return width >= 1 and height >= 2


@pytest.fixture(scope="module")
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("chromium and chromedriver are not on the PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in FLAGS:
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    swept = ["policy=static,chunked_prefill", "workload.rate=1,40", "seed=0,1"]
    fixed = ["workload.requests=60", "wandb.mode=disabled", "+workload.tenants={a:1,b:1}"]
    command("run", folder, "-m", *swept, *fixed)
    return folder / "out"


@pytest.mark.parametrize(
    "page, figures", [("report.html", 3), ("0/report.html", 4), ("7/report.html", 4)]
)
def test_figures_load_and_no_text_overlaps_or_is_cut_off(browser, sweep, page, figures):
    browser.get((sweep / page).as_uri())
    assert browser.execute_script(LOADED_FIGURES) == figures
    assert browser.execute_script(FETCHED_FILES) == 0
    assert browser.execute_script(TABLES_FIT)
    for figure_edges, texts in browser.execute_script(TEXT_BOXES):
        labels = [(text, Box(*edges)) for text, edges in texts]
        assert any(text.endswith("(s)") for text, _ in labels)
        for text, box in labels:
            assert Box(*figure_edges).holds(box), text
        for (text, box), (other_text, other_box) in combinations(labels, 2):
            assert not box.overlaps(other_box), (text, other_text)
