"""The pages of a language model's runs."""

from pathlib import Path

from dynfuse.experiments.jobs import Overrides, jobs_of
from dynfuse.experiments.records import CompletionRecord, GenerationRecord, Timing
from dynfuse.experiments.store.report_reader import read_report
from dynfuse.report.pages import report_page
from dynfuse.report.rows import Row
from dynfuse.report.summary import summary_page

TEXT = "</div><script>console.log(1)</script>\n<img src=x> {{7*7}} \x1b[2J\u202e"
SHOWN = TEXT.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")


def generated(report, tokens, seconds):
    generation = GenerationRecord(
        prompts=12,
        prompt_tokens=100,
        new_tokens=tokens,
        finishes={"end": 11, "length": 1},
        tokens_per_second=tokens / seconds,
        first_token_us=25_000,
        step_us=100,
        resumed_after=None,
        shown=[CompletionRecord(prompt=f"Say {TEXT}", text=TEXT, tokens=3, finish="end")],
    )
    timing = Timing(median_us=seconds * 1e6, samples_us=[seconds * 1e6])
    return report.model_copy(update={"generation": generation, "timing": timing})


def test_a_run_shows_its_speed_and_its_completions_as_text(browser, run_folder, tmp_path):
    folder = run_folder("small")
    report = generated(read_report(folder / "report.json"), 600, 2)
    sources = {kernel.source_file: (folder / kernel.source_file).read_text() for kernel in report.kernels}
    (page := tmp_path / "report.html").write_text(report_page(report, sources), encoding="utf-8")
    browser.visit(page)
    assert browser.texts("#tokens b, #first-token b") == ["300", "25.0 ms"]
    assert browser.each(".exchange .prose", "element.textContent") == [f"Say {SHOWN}", SHOWN]


def test_the_fastest_point_is_that_with_the_most_tokens_a_second(browser, run_folder, tmp_path):
    report = read_report(run_folder("small") / "report.json")
    brief, long = jobs_of(Path("model.gguf"), Overrides(sweep={"new_tokens": ["5", "50"]}))
    rows = [Row(brief, generated(report, 60, 1), None), Row(long, generated(report, 600, 2), None)]
    (page := tmp_path / "summary.html").write_text(summary_page(rows, tmp_path), encoding="utf-8")
    browser.visit(page)
    assert browser.texts(".winner b") == ["new_tokens=50"]
    assert browser.texts("tr.answer") == [" ".join(SHOWN.split())] * 2
