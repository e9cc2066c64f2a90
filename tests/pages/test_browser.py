"""Every page, in Chromium: on a phone, on a desk, in the dark and on A4.

With FEDKG_PICTURES set to a folder, they leave screenshots and PDFs there.
"""

import json
import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from fedkg.reports.page import render
from fedkg_silo import report
from lone_silo import Operator, after_jobs_of_its_own, model_server

pytestmark = pytest.mark.browser

FAULTS = (Path(__file__).parent / "faults.js").read_text().removesuffix(";\n")
# A4 less its margins is 180 mm.
VIEWS = [(390, "screen", "light"), (1280, "screen", "light"), (390, "screen", "dark"), (680, "print", "dark")]


@contextmanager
def opened(browser, url):
    """The page, the addresses that it has asked for, and what it wrote to the console."""
    with browser.new_page() as page:
        asked, said = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: said.append(message.text))
        page.on("pageerror", lambda error: said.append(str(error)))
        page.goto(url)
        yield page, asked, said


def faults_of(page, name):
    faults, folder = {}, os.environ.get("FEDKG_PICTURES")
    for width, media, theme in VIEWS:
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media, color_scheme=theme)
        faults[width, media, theme] = page.evaluate(FAULTS)
        is_dark = page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))") < 128
        assert is_dark == ((media, theme) == ("screen", "dark"))
        if folder and media == "print":
            page.pdf(path=Path(folder, f"{name}.pdf"), format="A4", prefer_css_page_size=True)
        elif folder:
            page.screenshot(path=Path(folder, f"{name}-{width}-{theme}.png"), full_page=True)
    return {view: found for view, found in faults.items() if found}


def check_file(browser, path, html):
    path.write_text(html, encoding="utf-8")
    with opened(browser, path.as_uri()) as (page, asked, said):
        assert faults_of(page, path.stem) == {}
        assert (asked, said) == ([path.as_uri()], [])


@pytest.mark.parametrize("task", ["poi", "sales", "tabular", "statistics"])
def test_a_tasks_report_can_be_read_everywhere(browser, crowded, tmp_path, task):
    check_file(browser, tmp_path / f"{task}.html", render(crowded(task)))


def test_a_silos_report_can_be_read_everywhere(browser, tmp_path):
    check_file(browser, tmp_path / "silo.html", report.render(after_jobs_of_its_own(tmp_path).homes["a"]))


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ('<p style="font-size: 9px">a', "too small"),
        ('<p style="color: #ddd">a', "too faint"),
        ('<div style="overflow: auto; white-space: nowrap">' + "word " * 200, "cut off"),
        ('<p>one<p style="margin-top: -2em">other', "overlap"),
        ('<table><td class="number" style="width: 1ch">1 to 2', "broken"),
    ],
)
def test_the_check_finds_a_page_that_is_hard_to_read(browser, body, fault):
    with browser.new_page() as page:
        page.set_content(f'<!doctype html><body style="background: white">{body}')
        assert any(fault in found for found in page.evaluate(FAULTS))


def test_a_developer_can_try_a_model_on_its_docs_page(browser, jobs, tmp_path):
    with Operator(tmp_path) as operator:
        address, token = model_server(operator, jobs("sales")[1] / "models/north")
        with opened(browser, f"http://{address}/") as (page, asked, said):
            assert page.url.endswith("/docs") and "promo" not in page.content()
            page.get_by_label("Token").fill(token)
            for path, key in (
                ("/forecast", "forecasts"),
                ("/forecast/batch", "responses"),
                ("/health", "version"),
            ):
                operation = page.locator(f'[data-path="{path}"]')
                operation.get_by_role("button").click()
                status, _, body = operation.locator("pre:not(:empty)").inner_text().partition("\n")
                assert status == "200 OK" and json.loads(body)[key]
            assert faults_of(page, "docs") == {}
            assert said == [] and all(url.startswith(f"http://{address}/") for url in asked)
