"""Llama-3.1-8B from files in each 4-bit format: the time to load, the memory, and a step.

A load is timed in this process, from the page cache, with its kernels compiled. A step's share of
the read ceiling counts the file's bytes, less the embedding, of which it reads one row.
"""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import mir_graph as mg
from benchmarks.ceiling import share
from benchmarks.checkpoint_files import stored_tensors, write_gguf, write_safetensors
from benchmarks.report import HOST, Row
from benchmarks.workloads import WORKLOADS, Timer, Workload, compiled
from mir_graph.graph.tensor import HostArray

MODEL = WORKLOADS["llama-3.1-8b"]
# Q4_K_M gives two matrices more bits in these layers: the first and last eighth, and every third.
_WIDER = (*range(4), *range(6, 28, 3), *range(28, 32))
_Q6_K = [
    f"model.layers.{i}.{name}" for i in _WIDER for name in ("self_attn.v_proj", "mlp.down_proj")
]
_WARM_LAYERS = 5  # which have both kinds


class Published(NamedTuple):
    section: dict[str, Any]  # the quantization_config
    floats: str  # the type of what is not packed
    write: Callable[[Path, dict[str, Any], Mapping[str, HostArray]], Path] = write_safetensors


FORMATS = {
    "AWQ": Published({"quant_method": "awq", "bits": 4, "group_size": 128}, "float16"),
    "GPTQ": Published(
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}, "float16"
    ),
    "NVFP4": Published({"quant_algo": "NVFP4", "ignore": ["lm_head"]}, "bf16"),
    "Q4_K_M": Published(
        {
            "quant_method": "gguf",
            "type": "Q4_K",
            "modules": {"Q6_K": ["lm_head", *_Q6_K], "Q4_K": ["model.embed_tokens"]},
        },
        "float32",
        write_gguf,
    ),
}


def request(path: Path, name: str, **changes: Any) -> Workload:
    config = MODEL.config | {"quantization_config": FORMATS[name].section} | changes
    head = {"format": "mir-graph-plan-request", "version": 1, "name": f"{MODEL.name}, {name}"}
    path.write_text(json.dumps(head | {"config": config}))
    return Workload(path)


class Checkpoint(NamedTuple):
    path: Path
    workload: Workload
    shortened: Workload  # with the same kernels
    file_bytes: int
    embedding_bytes: int


def written(folder: Path, name: str) -> Checkpoint:
    folder.mkdir()
    workload = request(folder / "whole.json", name)
    shortened = request(folder / "short.json", name, num_hidden_layers=_WARM_LAYERS)
    tensors = stored_tensors(workload.request, FORMATS[name].floats)
    path = FORMATS[name].write(folder, workload.config, tensors)
    size = next(folder.glob("model.*")).stat().st_size
    return Checkpoint(path, workload, shortened, size, tensors["model.embed_tokens.weight"].nbytes)


def checkpoint_rows(checkpoint: Checkpoint) -> Iterator[Row]:
    workload = checkpoint.workload
    compiled(checkpoint.shortened.request).close()
    start = time.perf_counter()
    with mg.load(checkpoint.path, progress=False) as model:
        model.step({model.sequence(): [1]}).tokens.numpy()
        seconds = time.perf_counter() - start
        yield Row(HOST, f"{workload.name}, from its files to a first token", seconds, "s")
        specs = model.plans["decode"].tensors.values()
        resident = sum(spec.bytes_at({}) for spec in specs if spec.role == "weight")
        ratio = resident / checkpoint.file_bytes
        yield Row(HOST, f"{workload.name}, resident weights", ratio, "times the file")

        def generate(prompts: list[list[int]], tokens: int) -> int:
            return sum(1 for _ in model.generate(prompts, max_tokens=tokens, ignore_eos=True))

        (row,) = Timer(workload, generate).step_rows()
        read = checkpoint.file_bytes - checkpoint.embedding_bytes
        yield row._replace(note=f"{share(read, row.ours):.1f}% on the file's bytes")


def rows() -> Iterator[Row]:
    with TemporaryDirectory() as root:
        with ThreadPoolExecutor(len(FORMATS)) as pool:
            checkpoints = list(pool.map(lambda name: written(Path(root, name), name), FORMATS))
        for checkpoint in checkpoints:
            yield from checkpoint_rows(checkpoint)
