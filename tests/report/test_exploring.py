"""Finding, choosing and following kernels in a browser, on a network of over 300."""

from pathlib import Path

import pytest
from selenium.webdriver import Keys

from tests.support.commands import write

LAYER = "hidden_state_of_the_encoder"
IN_ADDRESS = "new URLSearchParams(location.hash.slice(1)).get('kernel')"
VIEWS = ["#graph", "#table", "#roofline", "#times"]


def chosen(browser):
    """The kernel's name, once the URL has it too."""
    (name,) = browser.texts("aside h2")
    browser.wait_for(f"{IN_ADDRESS} === name", name=name)
    return name


def is_inside(browser, selector, frame):
    (x, y), (box,) = browser.centre(selector), browser.rectangles(frame)
    return box["left"] < x < box["right"] and box["top"] < y < box["bottom"]


def search(browser, query, kernel):
    """Types the last letter, as if the rest had been pasted, and waits until the kernel is found."""
    browser.evaluate("document.activeElement.blur()")
    browser.press("/")
    browser.evaluate("(document.activeElement.value = text)", text=query[:-1])
    browser.press(query[-1])
    browser.wait_for(f"document.querySelector('output').value && {IN_ADDRESS} === name", name=kernel)


def running(report):
    return [kernel for kernel in report["kernels"] if kernel["stage"] == "run"]


@pytest.mark.parametrize("view", VIEWS)
def test_a_kernel_chosen_in_one_view_is_marked_in_all_and_kept_in_the_url(browser, visit, run_folder, view):
    kernels = visit("small")["kernels"]
    (opening,) = browser.each("#graph [aria-current]", "Number(element.dataset.kernel)")
    position = next(at for at, each in enumerate(kernels) if each["stage"] == "run" and at != opening)
    browser.click(f"{view} [data-kernel='{position}']")
    assert chosen(browser) == kernels[position]["name"]
    address = browser.evaluate("location.href")

    browser.evaluate("history.back()")
    browser.wait_for("document.querySelector('aside h2').textContent === name", name=kernels[opening]["name"])
    browser.visit(address)
    for each in VIEWS:
        assert browser.each(f"{each} [aria-current]", "Number(element.dataset.kernel)") == [position]
    source = (run_folder("small") / kernels[position]["source_file"]).read_text()
    assert browser.each("#source", "element.textContent") == [source]


def test_a_kernel_shows_its_operators_and_why_it_is_apart(browser, visit):
    kernels = {each["name"]: at for at, each in enumerate(visit("small")["kernels"])}
    browser.click(f"#graph [data-kernel='{kernels['y']}']")
    assert "its reader reduces other rows" in browser.texts("#inspector .reason")[0]
    browser.click("#inspector dd a")
    assert (chosen(browser), browser.texts("#inspector .box")) == ("h", ["linear", "relu"])
    linear, relu = browser.rectangles("#inspector .box")
    assert linear["right"] < relu["left"]


def test_layers_are_folded_and_every_kernel_can_be_drawn(browser, visit):
    report = visit("network")
    drawn = len(browser.texts("#graph .kernel"))
    folded = [int(each.split()[0]) for each in browser.texts(".fold small")]
    assert drawn <= 20 and drawn + sum(folded) == len(running(report)) > 300

    browser.click("#graph-view [data-zoom='0']")
    browser.click(".fold")
    assert len(browser.texts("#graph .kernel")) == drawn + folded[0]
    browser.click("#fold")
    labels = browser.texts("#graph .kernel > b")
    assert len(set(labels)) == len(running(report)) and max(map(len, labels)) <= 30
    browser.click("#show-fixed")
    assert len(browser.texts("#graph .kernel")) == len(report["kernels"])
    boxes = sorted(browser.rectangles("#graph .box"), key=lambda box: box["top"])
    for position, box in enumerate(boxes):
        for other in boxes[position + 1 : position + 8]:
            assert (
                other["top"] >= box["bottom"]
                or other["left"] >= box["right"]
                or other["right"] <= box["left"]
            )


def test_the_graph_keeps_its_place_when_the_prepare_stage_comes_and_goes(browser, visit):
    visit("network")
    search(browser, "r/40/weights_of", f"{LAYER}/40/weights_of_the_columns")
    for _ in range(2):
        browser.click("#show-fixed")
        assert is_inside(browser, "#graph [aria-current]", "#graph")


def test_dragging_pans_and_the_wheel_zooms_about_the_pointer(browser, visit):
    visit("network")
    browser.scroll_to("#graph")
    box = "#graph [aria-current]"
    (x, y), (before,) = browser.centre(box), browser.rectangles(box)
    browser.drag((x, y), (x + 10, y + 10), (x + 40, y + 30))
    assert browser.centre(box) == pytest.approx((x + 40, y + 30), abs=1)

    scrolled = browser.evaluate("scrollY")
    browser.wheel(browser.centre(box), -300)
    browser.wait_for(
        "document.querySelector(box).getBoundingClientRect().width > width",
        box=box,
        width=before["width"] * 1.2,
    )
    assert browser.centre(box) == pytest.approx((x + 40, y + 30), abs=2)
    assert (browser.evaluate("scrollY"), browser.evaluate("location.hash")) == (scrolled, "")


def test_a_search_for_a_tensor_operator_or_weight_opens_the_layer_of_its_first_match(browser, visit):
    visit("network")
    for query, kernel, matches in [
        ("r/57/first_projection_of_the_layer/linear", f"{LAYER}/57/first_projection_of_the_layer", 1),
        ("SUM", "y", 1),
        ("r/70/w#packed", f"{LAYER}/70/first_projection_of_the_layer", 4),
    ]:
        search(browser, query, kernel)
        assert browser.texts("#search output") == [f"1 of {matches}"]
        assert len(browser.texts("#table tbody tr")) == matches
        assert is_inside(browser, "#graph [aria-current]", "#graph")
        assert is_inside(browser, "#table [aria-current]", "#table")
    browser.press(Keys.ENTER)
    assert chosen(browser) != kernel and browser.texts("#search output") == ["2 of 4"]
    browser.press("?", Keys.ENTER)
    assert browser.texts("#search output") == ["no match"]


def test_an_exact_match_leads_the_search(cli, browser):
    write(
        "s.yaml",
        """
        tensors:
          x: {shape: [8, 8], data: {random: normal}}
          w: {shape: [8, 8], constant: true, data: {random: normal}}
          y: {}
        operators:
          [gain = exp(w), table = softmax(gain), gained = x @ table, q = gained @ x, Q = q @ x, y = Q @ x]
        """,
    )
    kernels = cli("run s.yaml --out o --json").json["kernels"]
    browser.visit(Path("o/report.html"))
    search(browser, "gain", next(each["name"] for each in kernels if "gain" in each["operators"]))
    assert browser.texts("#search output") == ["1 of 3"]
    for name in "Qq":
        search(browser, name, name)


@pytest.mark.parametrize("width", [400, 1440])
def test_enter_reaches_the_panel_and_escape_returns(browser, visit, width):
    visit("small", width=width)
    for view in [*VIEWS, "#pool"]:
        browser.evaluate("document.querySelector(view).focus()", view=view)
        browser.press(Keys.ENTER)
        assert browser.evaluate("document.activeElement.matches('#inspector[open] dl')")
        browser.press(Keys.ESCAPE)
        assert browser.evaluate("document.activeElement.matches(view)", view=view)


def test_the_table_sorts_and_the_arrow_keys_follow_its_order(browser, visit):
    by_time = sorted(running(visit("network")), key=lambda kernel: -kernel["time_us"])
    browser.scroll_to("#table")
    browser.evaluate("(document.querySelector('#table').scrollTop = 3000)")
    browser.click("#table th:nth-child(4) button")
    assert browser.each("#table", "element.scrollTop") == [0]
    browser.press(Keys.HOME, Keys.DOWN)
    assert chosen(browser) == by_time[1]["name"]


def test_the_pool_stretches_and_follows_the_chosen_kernel(browser, visit):
    visit("network")
    for _ in range(4):
        browser.click("#memory [data-zoom='+']")
    assert browser.rectangles("#pool .canvas")[0]["width"] > 5 * browser.rectangles("#pool")[0]["width"]
    search(browser, "r/75/weights_of", f"{LAYER}/75/weights_of_the_columns")
    assert is_inside(browser, "#pool-cursor", "#pool")
