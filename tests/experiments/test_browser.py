"""Both reports in a real browser, with no network."""

import os
import shutil
from itertools import combinations

import pytest

from tests.experiments.support import command

# Each figure is put into the page as live SVG, so that the browser lays out its text.
TEXT_BOXES = """
return [...document.images].map(image => {
    const holder = document.body.appendChild(document.createElement("div"));
    holder.innerHTML = new TextDecoder().decode(Uint8Array.from(atob(image.src.split(",")[1]), c => c.charCodeAt(0)));
    const edges = each => ["left", "top", "right", "bottom"].map(side => each.getBoundingClientRect()[side]);
    const texts = [...holder.querySelectorAll("text")];
    return [edges(holder.querySelector("svg")), texts.map(text => [text.textContent, edges(text)])];
});
"""


@pytest.fixture(scope="module")
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("chromium and chromedriver are not on the PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in (
        *flags.split(),
        "disable-sync",
        "window-size=1280,900",
        "host-resolver-rules=MAP * ~NOTFOUND",
    ):
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    settings = "policy=static,chunked_prefill workload.rate=1,40 seed=0,1 workload.requests=60 wandb.mode=disabled"
    command("run", folder, "-m", *settings.split(), "+workload.tenants={a:1,b:1}")
    return folder / "out"


@pytest.mark.parametrize(
    "page, figures", [("report.html", 2), ("0/report.html", 4), ("7/report.html", 4)]
)
def test_figures_load_and_no_text_overlaps_or_is_cut_off(browser, sweep, page, figures):
    browser.get((sweep / page).as_uri())
    assert (
        browser.execute_script(
            "return [...document.images].filter(each => each.naturalWidth > 500).length"
        )
        == figures
    )
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.execute_script(
        "return [...document.querySelectorAll('.scroll')].every(t => t.scrollWidth <= t.clientWidth)"
    )
    for (left, top, right, bottom), texts in browser.execute_script(TEXT_BOXES):
        assert any(text.endswith("(s)") for text, _ in texts)
        for text, box in texts:
            assert (
                box[0] >= left - 1
                and box[1] >= top - 1
                and box[2] <= right + 1
                and box[3] <= bottom + 1
            ), text
        for (one, a), (other, b) in combinations(texts, 2):
            assert min(a[2], b[2]) - max(a[0], b[0]) < 1 or min(a[3], b[3]) - max(a[1], b[1]) < 2, (
                one,
                other,
            )
