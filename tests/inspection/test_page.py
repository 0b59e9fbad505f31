import pytest

from mir_graph.inspection import inspect, profile
from tests.backends.test_executor import example
from tests.inspection.browser import CHROMIUM, Browser
from tests.inspection.test_report import ODD_NAME, oddly_named
from tests.testing.plans import block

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

    def show(report):
        path.write_text(report.html(), "utf-8")
        browser.open(path)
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
        assert page.evaluate("document.querySelector('nav [aria-pressed=true]').id")[-1] == str(
            regime
        )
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
