"""SmolVLM's tower and connector beside those of transformers, in bfloat16 with random weights.

python benchmarks/vision_tower.py
"""

import json
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from PIL import Image
from transformers import Idefics3Config
from transformers.models.idefics3 import modeling_idefics3 as idefics3

from mir_graph.backends import open_backend
from mir_graph.decode.loading import load_tower
from mir_graph.files import data_folder
from mir_graph.models.request import find_source

REQUEST = data_folder("plans") / "smolvlm-256m.json"
TILES = (1, 17)  # the least and the most that one image gives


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
def main() -> None:
    backend, source = open_backend("cuda"), find_source(REQUEST)
    config = Idefics3Config(**json.loads(REQUEST.read_text())["config"], pad_token_id=None)
    with torch.device("cuda"):
        encoder = idefics3.Idefics3VisionTransformer._from_config(config.vision_config)
        encoder, connector = encoder.bfloat16(), idefics3.Idefics3Connector(config).bfloat16()

    def peer(pixels: torch.Tensor) -> torch.Tensor:
        return connector(encoder(pixels.cuda()).last_hidden_state)

    with backend.active:
        tower = load_tower(backend, source, source.limits(), eager=False)
        tile = source.config.vision.cut(Image.effect_noise((512, 512), 60).convert("RGB"))[-2]
        print(f"{backend.device.name}; transformers with {encoder.config._attn_implementation}")
        for count in TILES:
            pixels = torch.randn(count, 3, 512, 512, dtype=torch.bfloat16)
            for label, our_work, their_work in [
                ("from the host", partial(tower.launch, [tile] * count), partial(peer, pixels)),
                ("on the device", tower.instance.launch, partial(peer, pixels.cuda())),
            ]:
                ours = milliseconds(our_work, backend.synchronize)
                theirs = milliseconds(their_work, torch.cuda.synchronize)
                print(
                    f"{count} tile(s), pixels {label}: {ours:.2f} ms against {theirs:.2f} ms, "
                    f"{theirs / ours:.2f} times as fast",
                    flush=True,
                )


if __name__ == "__main__":
    main()
