"""Opens a report in Chromium, with no network."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from support import require_dependency
from support.stages import read_tsv_rows


@contextmanager
def open_page(path, width=1280):
    """Yield the loaded page. Fail if it logs an error, opens a dialog or requests an external resource."""
    chromium = require_dependency(shutil.which("chromium"), "Debian's chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(offline=True, viewport={"width": width, "height": 800})
        errors = _collect_errors(page)
        page.goto(path.absolute().as_uri())
        if page.locator("#count").count():
            expect(page.locator("#count")).to_contain_text("utterances", timeout=60_000)
        yield page
        assert errors == []


def _collect_errors(page):
    """Return a list that receives the page's errors as they occur."""
    errors = []

    def handle_console(message):
        if message.type in ("error", "warning"):
            errors.append(message.text)

    def handle_dialog(dialog):
        errors.append(dialog.message)
        dialog.dismiss()

    def handle_request(request):
        if not request.url.startswith("data:") and not request.is_navigation_request():
            errors.append(request.url)

    page.on("console", handle_console)
    page.on("pageerror", errors.append)
    page.on("dialog", handle_dialog)
    page.on("request", handle_request)
    return errors


def get_listed_texts(page, selector):
    return page.locator(f"#list {selector}").all_text_contents()


def check_experiment(page, result_directory):
    """Check that the page shows the scores of the TSV files, and that its list sorts, searches and plays."""
    wer_rows = read_tsv_rows(result_directory / "wer.tsv")
    cer_rows = read_tsv_rows(result_directory / "cer.tsv")
    actual = [row.locator("td:not(.bar)").all_text_contents() for row in page.locator("tr.measured").all()]
    assert actual == [
        [
            wer["testset"],
            wer["err"],
            f"{wer['err_low']} to {wer['err_high']}",
            cer["err"],
            f"{cer['err_low']} to {cer['err_high']}",
            *(wer[column] for column in ("sub", "del", "ins", "sentences", "units")),
        ]
        for wer, cer in zip(wer_rows, cer_rows, strict=True)
    ]
    assert all(page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)"))
    assert page.locator("#training img").count() == 2

    while page.locator("#more").is_visible():
        page.click("#more")
    error_counts = [int(text.split()[0]) for text in get_listed_texts(page, ".errors")]
    assert error_counts == sorted(error_counts, reverse=True)
    assert len(error_counts) == sum(int(row["sentences"]) for row in wer_rows)
    assert sum(error_counts) == sum(round(float(row["err"]) * int(row["units"]) / 100) for row in wer_rows)
    assert sum(error_counts) == page.locator("#list :is(.S, .D, .I)").count()

    page.locator(".play").first.click()
    page.wait_for_function("() => document.querySelector('audio').currentTime > 0")

    page.select_option("[name=order]", "longest")
    durations_s = [
        float(text.removesuffix(" s")) for text in get_listed_texts(page, ".metadata bdi:last-of-type")
    ]
    assert durations_s == sorted(durations_s, reverse=True)
    assert durations_s[0] > durations_s[-1]

    reference_lines = (result_directory / wer_rows[0]["testset"] / "ref.txt").read_text().splitlines()
    utterance_id, *reference_words = reference_lines[3].split()
    page.fill("[name=search]", utterance_id)
    assert set(get_listed_texts(page, ".id")) == {utterance_id}
    reference_cells = get_listed_texts(page, "li:first-child .words > * > :first-child")
    assert [cell for cell in reference_cells if cell] == reference_words
    page.fill("[name=search]", " ".join(reference_words).lower())
    matching_ids = get_listed_texts(page, ".id")
    assert utterance_id in matching_ids
    assert len(matching_ids) < len(error_counts)

    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
