"""The package as users get it: installed in a new environment, and run outside the checkout."""

import json
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.install


def output(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_generates_and_inspects(source, tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        output(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
        (target,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"
    output(programs / "pip", "install", "--no-compile", target, cwd=tmp_path)

    (package,) = (tmp_path / "env").glob("lib/*/site-packages/mir_graph")
    assert (package / "py.typed").exists()
    assert {path.name for path in (package / "kernels").iterdir()} == {
        path.name for path in (ROOT / "kernels").iterdir()
    }
    generate = ["generate", tiny(), "--prompt", "Hi", "--max-tokens", "3", "--json"]
    assert len(json.loads(output(programs / "mir-graph", *generate, cwd=tmp_path))["tokens"]) == 3
    inspect = ["inspect", "plans/llama-3.2-1b.json", "--json"]
    assert json.loads(output(programs / "mir-graph", *inspect, cwd=tmp_path))["nodes"]
