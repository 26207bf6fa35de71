"""Every kind of page in a narrow window, by keyboard alone, and with WCAG's AA contrast in both themes."""

import pytest
from selenium.webdriver import Keys

from tests.support.browser import chromium

PAGES = ["small", "network", "failed", "sweep", "loop", "training", "training sweep"]
#: For an element with text of its own, its contrast with the backgrounds behind it.
CONTRAST = """(() => {
  if (![...element.childNodes].some((node) => node instanceof Text && node.data.trim())) return null;
  const pixel = (window.pixel ??= new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true }));
  const luminanceWith = (...colours) => {
    for (pixel.fillStyle of colours) pixel.fillRect(0, 0, 1, 1);
    const levels = [...pixel.getImageData(0, 0, 1, 1).data];
    const linear = levels.map((level) => ((level / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05;
  };
  const behind = [];
  for (let each = element; each; each = each.parentElement) {
    behind.unshift(getComputedStyle(each).backgroundColor);
  }
  const ratio = luminanceWith(...behind) / luminanceWith(getComputedStyle(element).color);
  return [Math.max(ratio, 1 / ratio), element.outerHTML.slice(0, 100)];
})()"""


def open_everything(browser):
    browser.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")


@pytest.mark.parametrize("page", PAGES)
def test_nothing_scrolls_sideways_at_400_pixels(browser, visit, page):
    visit(page, width=400, height=800)
    open_everything(browser)
    overflow = "element.scrollWidth - element.clientWidth"
    assert set(browser.each("html, .scrolling, .prose", overflow)) == {0}


@pytest.mark.parametrize("page", ["failed", "sweep", "loop", "small", "training", "training sweep"])
def test_all_text_has_enough_contrast_in_both_themes(browser, visit, page):
    visit(page)
    open_everything(browser)
    backgrounds = set()
    for _ in range(2):
        backgrounds.update(browser.each("body", "getComputedStyle(element).backgroundColor"))
        measured = list(filter(None, browser.each("body *", CONTRAST)))
        assert len(measured) > 50 and [each for each in measured if each[0] < 4.5] == []
        browser.click("#theme")
    assert len(backgrounds) == 2


def test_the_theme_follows_the_system(run_folder):
    with chromium("--force-dark-mode") as browser:
        browser.visit(run_folder("small") / "report.html")
        assert browser.each("body", "getComputedStyle(element).backgroundColor") == ["rgb(20, 23, 28)"]


def tab_to(browser, selector):
    """Every view is a few stops away, however many kernels it has."""
    for _ in range(25):
        browser.press(Keys.TAB)
        if browser.evaluate("document.activeElement.matches(selector)", selector=selector):
            assert browser.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
            return
    pytest.fail(f"the Tab key did not reach {selector}")


def test_a_network_is_explored_by_keyboard_alone(browser, visit):
    names = [kernel["name"] for kernel in visit("network", width=400, height=800)["kernels"]]
    tab_to(browser, "#graph")
    browser.press(Keys.END, *[Keys.UP] * 9)
    assert browser.texts("aside h2") == [names[-10]]
    (before,) = browser.rectangles("#graph [aria-current]")
    browser.press(Keys.SHIFT + Keys.LEFT)
    assert browser.rectangles("#graph [aria-current]")[0]["x"] == pytest.approx(before["x"] + 80, abs=1)
    browser.press("+")
    assert browser.rectangles("#graph [aria-current]")[0]["width"] == pytest.approx(
        before["width"] * 1.5, abs=1
    )

    tab_to(browser, "#fold")
    browser.press(" ")
    assert browser.texts(".fold") == []
    for view in ("#times", "#roofline", "#table", "#pool"):
        tab_to(browser, view)
        browser.press(Keys.END)
        last = browser.texts("aside h2")
        browser.press(Keys.LEFT)
        assert browser.texts("aside h2") != last
    tab_to(browser, "aside summary")
    browser.press(Keys.ENTER)
    assert "kernel" in browser.texts("#source")[0].lower()


def test_a_sweep_is_sorted_by_keyboard_alone(browser, visit):
    visit("sweep", width=400, height=800)
    tab_to(browser, "th button")
    browser.press(Keys.ENTER)
    assert browser.texts("tbody td")[0] == "-1"
