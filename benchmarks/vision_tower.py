"""SmolVLM's tower and connector beside those of transformers, on the same random weights."""

import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch
from PIL import Image
from transformers import Idefics3Config
from transformers.models.idefics3 import modeling_idefics3 as idefics3

from benchmarks.report import KERNELS, Row
from mir_graph.backends import open_backend
from mir_graph.backends.base import Backend, Buffer
from mir_graph.files import data_folder
from mir_graph.graph.tensor import widen
from mir_graph.planner.plan import make_plan
from mir_graph.runtime.request import find_source
from mir_graph.runtime.tower import Tower
from mir_graph.weights.store import WeightStore

REQUEST = data_folder("plans") / "smolvlm-256m.json"
TILES = (1, 17)  # the least and the most that one image gives


class Peer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = Idefics3Config(**json.loads(REQUEST.read_text())["config"], pad_token_id=None)
        self.vision_model = idefics3.Idefics3VisionTransformer._from_config(config.vision_config)
        self.connector = idefics3.Idefics3Connector(config)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.connector(self.vision_model(pixels.cuda()).last_hidden_state)


def as_tensor(backend: Backend, buffer: Buffer) -> torch.Tensor:
    return torch.from_numpy(widen(backend.read(buffer))).cuda()


def milliseconds(work: Callable[[], object], wait: Callable[[], None], runs: int = 20) -> float:
    """By the wall clock, from an idle GPU to an idle GPU."""
    times = []
    for _ in range(3 + runs):
        wait()
        start = time.perf_counter()
        work()
        wait()
        times.append(time.perf_counter() - start)
    return 1e3 * median(times[3:])


@torch.inference_mode()
def rows() -> Iterator[Row]:
    backend, source = open_backend("cuda"), find_source(REQUEST)
    vision = source.blueprint.vision
    image = Image.merge("RGB", [Image.effect_noise((512, 512), 60) for _ in range(3)])
    tile = vision.tile(image)
    pixels = torch.from_numpy(widen(vision.processor.normalized(image)))[None]
    with torch.device("cuda"):
        peer = Peer()
    with backend.active:
        plan = make_plan(source.blueprint.graph(source.limits(), "tower"), backend.device)
        store = WeightStore(backend, source.blueprint.manifest, progress=False)
        tower = Tower(backend, plan, store.buffers, eager=False)
        for name, weight in peer.named_parameters("model"):
            weight.copy_(as_tensor(backend, tower.instance.bindings.buffers[name]).view_as(weight))
        exact = peer(pixels)[0]
        tower.launch([tile])
        features = as_tensor(backend, tower.features["features.0"].rows(0, tile.tokens))
        results = features, peer.bfloat16()(pixels.bfloat16())[0]
        ours, theirs = ((result - exact).norm() / exact.norm() for result in results)
        assert ours <= 1.5 * theirs, f"errors from float32 are {ours} against {theirs}"

        for count in TILES:
            batch = pixels.bfloat16().repeat(count, 1, 1, 1)
            ours = milliseconds(partial(tower.launch, [tile] * count), backend.synchronize)
            theirs = milliseconds(partial(peer, batch), torch.cuda.synchronize)
            work = f"SmolVLM's tower, {count} tile{'s' * (count > 1)} from the host"
            yield Row(KERNELS, work, ours, "ms", ("transformers", theirs))
