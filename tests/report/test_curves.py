"""The pages of a run that trains, and of a sweep of such runs."""

import re
from urllib.parse import unquote

import numpy as np
import pytest
from selenium.webdriver import Keys

from tests.support.regression import losses

_, EPOCHS, VALIDATIONS = losses()
LOSS = "#metrics figure:nth-child(2)"


def corners(browser, selector):
    (path,) = browser.each(selector, "element.getAttribute('d')")
    return np.array(re.findall(r"([-\d.]+),([-\d.]+)", path), float)


def test_a_page_leads_with_the_metrics_and_draws_them_on_their_axes(browser, visit):
    visit("training")
    assert browser.each("main > :first-child", "element.id") == ["metrics"]
    assert browser.texts("#metrics h2") == ["fit higher is better", "loss lower is better"]
    assert browser.texts(f"{LOSS} dd") == [f"{VALIDATIONS[-1]:#.4g}", f"{EPOCHS[-1]:#.4g}"]
    ticks = browser.each(f"{LOSS} .y-axis span", "[element.textContent, element.style.bottom]")
    values, heights = np.array([[float(text), float(at[:-1])] for text, at in ticks]).T
    axis = np.polyfit(values, heights, 1)
    for kind, wanted in (("training", EPOCHS), ("validation", VALIDATIONS)):
        x, y = corners(browser, f"{LOSS} .line.{kind}").T
        assert x == pytest.approx(np.arange(1, 7) * 100 / 6, abs=0.01)
        assert y == pytest.approx(np.polyval(axis, wanted), abs=0.05)


def test_a_curve_is_read_with_the_pointer_and_with_keys(browser, visit):
    def reading(epoch):
        values = f"training {EPOCHS[epoch - 1]:#.4g} validation {VALIDATIONS[epoch - 1]:#.4g}"
        return [f"epoch {epoch}, step {3 * epoch} {values}"]

    visit("training")
    browser.click(f"{LOSS} .plot")
    assert browser.texts(f"{LOSS} output") == reading(3)
    browser.press(Keys.LEFT)
    assert browser.texts(f"{LOSS} output") == reading(2)
    browser.press(Keys.END, Keys.RIGHT)
    assert browser.texts(f"{LOSS} output") == reading(6)
    browser.click("h1")
    assert browser.texts("#metrics output") == []


def test_a_sweep_is_ranked_by_its_first_metric_and_sorts_by_another(browser, visit):
    visit("training sweep")
    assert browser.texts(".winner :is(dt, a)") == ["Best fit", "rate=0.01"]
    assert browser.texts("tbody a") == ["0.01", "0.001", "100"]
    assert browser.texts("tbody .badge") == ["best", "passed", "failed"]
    assert browser.texts("th[aria-sort=descending]") == ["fit"]
    assert browser.texts(".problem")[0].startswith("diverged: 'loss' is inf")
    for _ in range(2):
        browser.click("th:nth-child(4) button")
    assert browser.texts("tbody a") == ["0.001", "0.01", "100"]


def test_a_sweeps_charts_pick_out_a_point_and_lead_to_its_page(browser, visit):
    visit("training sweep")
    titles = ["Training", "Validation", "Final value by rate", "Final value by time"]
    assert browser.texts("figcaption") == titles * 2
    by_rate = ".swept-metric .scatters figure:first-child"
    places = [browser.centre(f"{by_rate} [data-run='{rank}']") for rank in range(3)]
    (best_x, best_y), (slow_x, slow_y), (wild_x, wild_y) = places
    assert slow_x < best_x < wild_x and best_y < slow_y < wild_y

    browser.scroll_to(by_rate)
    browser.point_at(browser.centre(f"{by_rate} [data-run='1']"))
    assert browser.texts("tbody.is-pointed a") == ["0.001"]
    assert browser.texts("#pointed")[0].startswith("rate=0.001: ")
    assert browser.each(".overlays g", "getComputedStyle(element).opacity") == ["0.15", "1", "0.15"] * 4

    address = browser.each(f"{by_rate} .diverged", "element.href")[0]
    assert unquote(address).endswith("rate=100/report.html")
    browser.visit(address)
    assert "the first tensor that isn't finite is 'squared'" in browser.texts("#failures")[0]
    assert browser.texts(".divergence") == ["diverged"] * 2
