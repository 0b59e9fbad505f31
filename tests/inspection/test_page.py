import re
from itertools import cycle, pairwise

import pytest

from mir_graph.inspection import inspect, profile
from tests.backends.test_executor import example
from tests.inspection.browser import CHROMIUM, Browser
from tests.inspection.test_report import ODD_NAME, oddly_named
from tests.models.test_request import write_request
from tests.testing.plans import block
from tests.tiny import TINY

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("chromium"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report's page, which must then load nothing else and raise no error."""
    path = tmp_path / "page.html"

    def show(report, **size):
        path.write_text(report.html(), "utf-8")
        browser.open(path, **size)
        return browser

    yield show
    assert browser.requests == [path.as_uri()]
    assert browser.errors == []


def test_48_expert_layers_stay_readable_in_every_regime(show):
    report = inspect("plans/qwen3-30b-a3b-4bit.json", device="h100")
    assert len(report.html()) < 1_000_000
    page = show(report)
    for regime in range(len(page.texts("nav button"))):
        page.click(f"#regime-{regime}")
        assert page.texts("nav [aria-pressed=true]") == page.texts(f"#regime-{regime}")
        assert {"Repeated 47 times", "Repeated 48 times"} & set(page.texts(".repeat"))
        assert 15 < len(page.texts(".node")) < 50
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert regime > 2


def test_clicks_show_a_node_a_variable_and_a_buffer(show, tiny):
    page = show(inspect(tiny()))
    page.click(".node", "batched_attention")
    (details,) = page.texts("#details")
    assert "paged_attention" in details
    assert "split-KV" in details
    assert page.texts(".buffer.near")

    page.click("#variables button", "any_top_k")
    assert page.texts(".node.lit b") == ["sampled.1", "sampled.2", "sampled.3"]
    page.click("#variables button", "any_top_k")
    assert page.texts(".node.lit") == []

    page.click(".buffer", "embedding0")
    assert page.texts("#details h2") == ["embedding0"]


def test_the_arenas_boxes_never_overlap(show, tiny):
    page = show(inspect(tiny("qwen3"), at={"tokens": 4}))
    boxes = page.evaluate(
        "[...document.querySelectorAll('.buffer')].map(e => e.getBoundingClientRect().toJSON())"
    )
    assert len(boxes) > 15
    for at, a in enumerate(boxes):
        for b in boxes[:at]:
            across = min(a["right"], b["right"]) - max(a["left"], b["left"])
            down = min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])
            assert min(across, down) <= 0


def test_a_what_if_is_lit_and_listed(show):
    page = show(inspect(example(), change={"page_start": 1}))
    assert page.texts(".node.lit b") == ["key_pages"]
    assert "page_start: 0 -> 1" in page.texts("#changes")[0]


def test_an_early_pass_is_drawn_without_kernels(show):
    page = show(inspect(block(), after="build"))
    page.click(".node", "linear0")
    assert page.texts(".node code") == [""] * 8


def test_a_profile_shows_its_times_and_method(show):
    page = show(profile(block(), backend="reference", seconds=0.01))
    assert "MEASURED" in page.texts("#figures dt")
    assert "what it adds to the chain" in page.texts(".legend")[0]


def test_names_stay_text(show):
    page = show(inspect(oddly_named()))
    page.click(".node")
    assert page.texts("#details h2") == [ODD_NAME]
    assert page.texts("img") == []


def marks(page):
    return page.evaluate("""Object.fromEntries([...document.querySelectorAll(".node")].map(
        e => [e.querySelector("b").textContent, e.querySelector("mark")?.textContent ?? null]))""")


def test_another_token_range_marks_what_changes_and_keeps_the_choice(show):
    page = show(inspect(block(), device="h100"))
    page.click(".node", "linear0")
    page.click("#variables button", "tokens")
    page.click(".node", "linear0")
    assert not any(marks(page).values())
    tabs = page.texts("nav button")
    seen = set()
    for before, after in pairwise(range(len(tabs))):
        page.click(f"#regime-{after}")
        old, new = (
            {
                node["name"]: node
                for node in inspect(block(), device="h100", at={"tokens": top}).data["nodes"]
            }
            for top in (int(re.findall(r"\d+", tabs[at])[-1]) for at in (before, after))
        )
        for name, node in new.items():
            differs = [k for k in ("kernel", "constants") if old.get(name, node)[k] != node[k]]
            expected = "new node" if name not in old else f"new {differs[0]}" if differs else None
            assert marks(page)[node["name"]] == expected
            seen.add(expected)
        assert page.texts(".node[aria-pressed=true] b")[0].startswith("linear0")
        assert page.texts("#variables [aria-pressed=true]")[0].startswith("tokens")
    assert seen == {None, "new node", "new kernel", "new constants"}


def test_a_choice_that_a_view_lacks_comes_back(show, tiny):
    page = show(inspect(tiny()))
    page.click("#variables button", "tokens")
    page.click("nav button:last-child")
    page.click("#variables button", "sequences")
    page.click("#regime-0")
    assert "not in this view" in page.texts("#details")[0]
    page.click("nav button:last-child")
    assert page.texts("#details h2") == ["sequences"]


def test_a_buffers_life_is_named_and_lit_into_the_next_layer(show, tmp_path):
    report = inspect(write_request(tmp_path, config=TINY["llama"] | {"num_hidden_layers": 4}))
    page = show(report)
    page.click(".buffer", "layers.0.add1")
    (buffer,) = (b for b in report.data["buffers"] if b["name"] == "layers.0.add1")
    first, last = buffer["nodes"]
    live = [node["name"] for node in report.data["nodes"] if first <= node["index"] <= last]
    assert (live[0][:9], live[-1][:9]) == ("layers.0.", "layers.1.")
    assert live[0] in page.texts("#details")[0]
    assert live[-1] in page.texts("#details")[0]
    assert set(page.texts(".node.lit b")) == {re.sub(r"\.\d\.", ".*.", name) for name in live}


def test_the_keyboard_reaches_every_buffer(show):
    page = show(inspect(block(), at={"tokens": 4}))
    labels = page.texts(".buffer")
    page.evaluate("[...document.querySelectorAll('.node')].at(-1).focus()")
    assert len(labels) > 2
    for label, key in zip(labels, cycle(["Enter", " "])):
        page.press("Tab")
        page.press(key)
        assert page.texts("#details h2") == [label.rpartition(":")[0]]


@pytest.mark.parametrize("width", [1200, 700])
def test_in_a_narrow_window_the_details_hide_no_focused_row_and_close(show, tiny, width):
    page = show(inspect(tiny()), width=width, height=600)
    details, focused = "document.getElementById('details')", "document.activeElement"
    page.click(".node")
    for step in range(len(page.texts(".node")) - 1):
        page.evaluate(f"{details}.scrollTop = 50")
        page.press("Tab")
        assert page.box(focused)["bottom"] <= page.box(details)["top"]
        if step % 3 == 0:
            page.press("Enter")
            assert page.box(focused)["bottom"] <= page.box(details)["top"] < 600
            assert page.evaluate(f"{details}.scrollTop") == 0
    for close in (lambda: page.click("#close"), lambda: page.press("Escape")):
        page.click(".node", "batched_attention")
        close()
        assert page.texts(".node[aria-pressed=true]") == []
        assert "batched_attention" in page.evaluate(f"{focused}.textContent")
        assert page.box(details)["top"] > page.box("document.getElementById('chain')")["bottom"]


def test_the_differences_have_headings_and_stay_on_every_tab(show, tmp_path):
    request, saved = write_request(tmp_path), tmp_path / "a100.json"
    inspect(request, device="a100", graph="chunks").plan.save(saved)
    page = show(inspect(request, device="h100", at={"tokens": 128}, against=saved))
    assert page.texts("#changes th") == ["NODE", "ACTION", "BEFORE -> AFTER"]
    assert page.texts("#changes td")[2].startswith("kernel: ")
    assert re.search(r"the card's memory: 85\.90 GB -> 85\.52 GB", page.texts("#changes")[0])
    assert "It fits" in page.texts("#memory")[0]
    for tab in range(len(page.texts("nav button"))):
        page.click(f"#regime-{tab}")
        assert "a100.json" in page.texts("#changes h2")[0]
        assert page.texts("#changes td")


def test_every_tab_of_the_prompt_graph_shows_a_step_that_can_happen(show, tmp_path):
    page = show(inspect(write_request(tmp_path), graph="chunks", max_context=4096))
    page.click("nav button:last-child")
    values = dict(text.split("=") for text in page.texts("#variables button") if "=" in text)
    assert int(values["longest"]) == int(values["tokens"]) > 256
