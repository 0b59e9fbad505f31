"""From the start of a process to its first token, for a random Llama-3.2-1B on local disk."""

import compileall
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from safetensors.torch import save_file

import mir_graph as mg
from benchmarks import clock
from benchmarks.report import HOST, Row
from mir_graph.files import data_folder
from mir_graph.runtime.request import find_source

PROGRAM = """
import sys, mir_graph as mg
model = mg.load(sys.argv[1], backend="cuda", progress=False)
print(next(model.generate(list(range(32)), max_tokens=1)).token, flush=True)
"""


def write_checkpoint(folder: Path) -> None:
    request = data_folder("plans") / "llama-3.2-1b.json"
    source = find_source(request)
    specs = mg.plan(source.blueprint.graph(source.limits(), "decode")).tensors
    weights = {
        name: clock.normal(*spec.shape, spread=0.02).cpu()
        for name, spec in specs.items()
        if spec.role == "weight" and name.startswith("model.")
    }
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads(request.read_text())["config"]))


def seconds(folder: Path) -> float:
    # NVRTC has a cache of its own, which would make a cold start warm.
    caches = {"MIR_GRAPH_CACHE": str(folder / "kernels"), "CUDA_CACHE_DISABLE": "1"}
    command, start = [sys.executable, "-c", PROGRAM, folder], time.perf_counter()
    with subprocess.Popen(command, env=os.environ | caches, stdout=subprocess.PIPE) as process:
        int(process.stdout.readline())
        return time.perf_counter() - start


def rows() -> Iterator[Row]:
    with TemporaryDirectory() as name:
        write_checkpoint(folder := Path(name))
        compileall.compile_dir(Path(mg.__file__).parent, quiet=1)  # as pip does when it installs
        cold, warm = seconds(folder), median(seconds(folder) for _ in range(3))
    yield Row(HOST, "Start to first token, Llama-3.2-1B", warm, "s")
    yield Row(HOST, "Start to first token, with no kernel compiled yet", cold, "s")
