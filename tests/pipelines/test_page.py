"""report.html, in a real browser."""

import os
import shutil

import pytest
from msgspec import structs
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from compiler.spec.devices import ModuleCycles, NpuProgram
from compiler.spec.quality import Quality
from compiler.spec.quantization import LayerReport, QuantizationReport, RaisedLayer
from compiler.spec.verification import Verification
from pipelines.results import page
from pipelines.results.index import Entry
from pipelines.results.summary import Summary

pytestmark = pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs chromium and chromedriver")

HOSTILE = "\"'><img src=x onerror=document.title='hacked'></script>&amp;"


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    quiet = ("background-networking", "component-update", "sync", "quic", "gpu", "dev-shm-usage")
    for flag in ("headless", "no-first-run", "window-size=1280,900", *(f"disable-{feature}" for feature in quiet)):
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        yield browser


def bundle(name, recipe, target, status="verified", max_loss=0.02):
    entry = Entry(name, recipe, target, status, True, change="new", seconds={"export": 3.0, "lower": 1.0})
    summary = Summary(entry, [], 400 << 20, Verification("XLA", 110.0))
    if recipe != "none":
        summary.bytes = 100 << 20
        summary.quantization = QuantizationReport(
            recipe=recipe,
            max_loss=max_loss,
            quality=Quality("perplexity", 30.7, 31.0, 0.01, (0.0, 0.02), 64),
            layers=tuple(LayerReport(f"h.{n}", "int8", 40 - 20 * (n == 5)) for n in range(72)),
            raised=(RaisedLayer("h.5", "float32", name),),
        )
    return summary


def show(browser, folder, summaries):
    (folder / "report.html").write_text(page.render(summaries, folder))
    browser.get((folder / "report.html").as_uri())
    return lambda selector: browser.find_elements(By.CSS_SELECTOR, selector)


def test_two_hundred_bundles_are_readable_and_can_be_filtered(browser, tmp_path):
    names = [f"some-organization--a-model-with-a-rather-long-name-{number:02}" for number in range(50)]
    variants = [(recipe, target) for recipe in ("none", "int8-static") for target in ("tosa", "stablehlo")]
    find = show(browser, tmp_path, [bundle(name, *variant) for name in names for variant in variants])
    assert len(find("#bundles tbody tr")) == 200
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    export, lower = find("#bundles tbody tr:first-child .time span")
    assert export.size["width"] == pytest.approx(3 * lower.size["width"], abs=3)

    find("#filter")[0].send_keys("NAME-17 int8")
    assert len(find("#bundles tbody tr:not([hidden])")) == 2
    find("#bundles tbody tr:not([hidden]) a")[0].click()
    WebDriverWait(browser, 30).until(lambda _: find(".model[open]"))
    float_point, int8_point = find(".model[open] .size-against-quality circle")
    assert int8_point.location["x"] < float_point.location["x"]
    assert int8_point.location["y"] < float_point.location["y"]
    (raised,), ordinary = find(".model[open] rect.raised"), find(".model[open] rect")[0]
    assert float(raised.get_attribute("height")) == pytest.approx(
        10 * float(ordinary.get_attribute("height")), rel=0.02
    )
    assert "h.5 float32" in find(".model[open] .raised-layers")[0].text


def test_failures_are_shown_in_full_and_text_stays_text(browser, tmp_path):
    error = "\n".join(f"line {number} {HOSTILE}" for number in range(100))
    (tmp_path / "failure.log").write_text(HOSTILE)
    failed = Entry(HOSTILE, "fp16", "tosa", "failed", True, stage="lower", error=error, log="failure.log")
    degraded = bundle(HOSTILE, "int8-static", "tosa", "degraded")
    degraded.quantization.message, degraded.warnings = HOSTILE, [HOSTILE]
    find = show(browser, tmp_path, [Summary(failed), degraded])
    assert browser.title == "hf2mlir report"
    assert not find("img")
    assert find(".failure pre")[0].text == error
    assert find("#bundles td")[0].text.startswith(HOSTILE)
    assert find("figure p.degraded")[0].text == HOSTILE
    assert "1 failed" in find("header")[0].text


def test_verdicts_and_npu_figures_are_shown_and_can_be_filtered(browser, tmp_path):
    judged, unjudged = bundle("judged", "int8-integer", "tosa"), bundle("open", "int8-static", "tosa", max_loss=None)
    costliest = [ModuleCycles("stem.conv", 750_000)]
    judged.npu = {"main": NpuProgram("", "ethos-u55-128", "", "", 1_500_000, 3.0, 2048, 4096, costliest)}
    find = show(browser, tmp_path, [judged, unjudged])
    assert [cell.text.partition(":")[0] for cell in find("td.quality")] == ["within budget", "unjudged"]
    assert "ethos-u55-128 1,500,000 3.00 ms 2.0 KiB 4.0 KiB" in find("#npu")[0].text
    assert "50% stem.conv" in find("#npu")[0].text
    find("#filter")[0].send_keys("unjudged")
    assert [row.text.split()[0] for row in find("#bundles tbody tr:not([hidden])")] == ["open"]


def test_each_measure_is_shown_with_what_it_is_of(browser, tmp_path):
    summary = bundle("net", "int8-static", "tosa")
    own, boxes = summary.quantization.quality, Quality("box overlap", 1.0, 0.8, 0.02, (0.0, 0.04), 64, output="boxes")
    summary.quantization.quality = structs.replace(own, outputs=(own, boxes))
    text = show(browser, tmp_path, [summary])(".model[open]")[0].text
    assert "The task's measure: perplexity, loss 1.00%\nboxes: box overlap, loss 2.00%" in text


def test_the_page_of_a_real_run_shows_its_figures(browser, project):
    project.list({"name": "net", "factory": "nets.py:wide"}, quantize=["none", "int8-weight"])
    project.convert()
    browser.get((project.artifacts / "report.html").as_uri())
    plain, quantized = (row.text for row in browser.find_elements(By.CSS_SELECTOR, "#bundles tbody tr"))
    assert "net none tosa verified 4.0 MiB" in plain
    assert "net int8-weight tosa verified 1.0 MiB" in quantized
    assert len(browser.find_elements(By.CSS_SELECTOR, ".error-by-layer rect")) == 1
