import pytest

import mir_graph as mg
from mir_graph.backends import missing_gpu
from tests.tiny import FIXTURES, MLX, write_tiny
from tests.tiny_hybrids import HYBRIDS, MLX_HYBRIDS, write_hybrid
from tests.tiny_vision import VISION, write_vision

ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "portable")]


SLOW = {
    "install": "installs the package in new environments",
    "real_images": "runs a real vision model",
    "soak": "runs for long, and needs the GPU to itself",
}


def pytest_configure(config):
    for name, meaning in SLOW.items():
        config.addinivalue_line("markers", f"{name}: {meaning}; runs only with -m {name}")


def pytest_collection_modifyitems(config, items):
    for name in (name for name in SLOW if name not in config.option.markexpr):
        for item in items:
            if item.get_closest_marker(name):
                item.add_marker(pytest.mark.skip(reason=f"{SLOW[name]}: run with -m {name}"))
    if reason := missing_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {reason}"))


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    """Tables wrap to the terminal, whose width must not decide a test."""
    monkeypatch.setenv("COLUMNS", "160")


@pytest.fixture
def arenas(monkeypatch):
    """For a test of what arenas bring, which sanitize.sh would take away."""
    monkeypatch.delenv("MIR_GRAPH_SEPARATE_BUFFERS", raising=False)


def _choose(name, monkeypatch):
    if name != "portable":
        return name
    monkeypatch.setenv("MIR_GRAPH_PORTABLE", "1")
    return "cuda"


@pytest.fixture(params=["reference", *ON_GPU])
def backend(request, monkeypatch):
    """The reference backend, the GPU's tuned path, and the GPU's path for any card."""
    return _choose(request.param, monkeypatch)


@pytest.fixture(params=ON_GPU)
def gpu_backend(request, monkeypatch):
    return _choose(request.param, monkeypatch)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model, by its name in one of tests/tiny*.py."""
    root = tmp_path_factory.mktemp("tiny")

    def folder(name="llama"):
        if name in MLX or name in MLX_HYBRIDS:
            return FIXTURES / name
        write = write_vision if name in VISION else write_hybrid if name in HYBRIDS else write_tiny
        return root / name if (root / name).exists() else write(name, root / name)

    return folder


@pytest.fixture
def load(backend, tiny):
    """Loads tiny models on each backend, and closes them."""
    models = []

    def load(name="llama", **options):
        models.append(mg.load(tiny(name), backend=backend, **{"max_context": 256, **options}))
        models[-1].wait_for_kernels()
        return models[-1]

    yield load
    for model in models:
        model.close()
