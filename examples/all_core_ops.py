"""One hand-built graph of all the core ops, captured once and rebound for 100 steps.

python examples/all_core_ops.py                              # builds and plans the graph
python examples/all_core_ops.py examples/all_core_ops.json   # runs its saved plan instead

A text token goes through a KV store, attention and selected experts. Image patches go through
spatial RoPE, vision attention and a grouped GEMM. Every step is checked against float64.
The saved plan is `mg.plan(build(), device="a100", portable=True).save(path)`, which any GPU runs.
"""

import sys

import ml_dtypes
import numpy as np

import mir_graph as mg

STEPS, SLOTS, PAGES, PATCHES = 100, 16, 7, 300
HEADS, DIM, WIDTH, EXPERTS, HIDDEN = 2, 64, 128, 4, 64
WEIGHTS = {
    "gate": (EXPERTS, HIDDEN, WIDTH),
    "up": (EXPERTS, HIDDEN, WIDTH),
    "down": (EXPERTS, WIDTH, HIDDEN),
    "of_image": (2, HIDDEN, WIDTH),
}
TOLERANCE = 0.02  # of the L2 norm; several bf16 roundings lie between input and output


def build() -> mg.Graph:
    g, ops = mg.Graph(), mg.ops
    page, page_start = g.variable("page", 0, PAGES - 1), g.variable("page_start", 0, SLOTS - 1)
    length, patches = g.variable("length", 1, STEPS), g.variable("patches", 2, PATCHES)
    gate, up, down, of_image = (g.weight(name, shape) for name, shape in WEIGHTS.items())

    query, key, value = (g.input(name, [1, HEADS, DIM]) for name in ("query", "key", "value"))
    pools = [g.input(name, [PAGES, SLOTS, HEADS, DIM]) for name in ("key_pages", "value_pages")]
    ops.kv_store(key, value, *pools, page=page, page_start=page_start, token_count=1)
    x = ops.paged_attention(query, *pools, g.input("table", [PAGES], "int32"), token_count=length)
    ids, routing = g.input("ids", [1, 2], "int32"), g.input("routing", [1, 2], "float32")
    hidden = ops.expert_gated(ops.merge_rows(x, 1), ids, gate, up)
    g.output("text", ops.expert_reduce(hidden, ids, routing, down))

    # The two images' sizes stay in device memory: only their sum is a step variable.
    sizes, starts = g.input("sizes", [2], "int32"), g.input("starts", [2], "int32")
    pixels = g.input("pixels", [patches, HEADS, DIM])
    turned = ops.spatial_rope(pixels, g.input("places", [patches, 2], "uint32"), theta=100.0)
    seen = ops.merge_rows(ops.vision_attention(turned, turned, pixels, sizes, scale=0.05), 1)
    ops.grouped_gemm(seen, of_image, sizes, starts, g.input("images", [patches, HIDDEN]))
    return g


def attend(query, keys, values, scale):
    weights = np.exp(query.swapaxes(0, 1) @ keys.transpose(1, 2, 0) * scale)
    weights /= weights.sum(-1, keepdims=True)
    return (weights @ values.swapaxes(0, 1)).swapaxes(0, 1).reshape(len(query), WIDTH)


def expected_text(data, keys, values):
    x = attend(data["query"], np.concatenate(keys), np.concatenate(values), DIM**-0.5)[0]
    gate, up, down = (data[name][data["ids"][0]] for name in ("gate", "up", "down"))
    hidden = gate @ x / (1 + np.exp(-gate @ x)) * (up @ x)
    return np.einsum("k,koi,ki->o", data["routing"][0], down, hidden)[None]


def expected_images(data):
    pixels = data["pixels"]
    pairs = pixels.reshape(-1, HEADS, 2, 2, DIM // 4)  # [patch, head, axis, side, i]
    angles = data["places"][:, None, :, None] * 100.0 ** (-4 * np.arange(DIM // 4) / DIM)
    turned = (pairs[..., 0, :] + 1j * pairs[..., 1, :]) * np.exp(1j * angles)
    turned = np.stack([turned.real, turned.imag], -2).reshape(pixels.shape)
    images = np.split(np.arange(len(pixels)), data["starts"][1:])
    return np.concatenate(
        [
            attend(turned[rows], turned[rows], pixels[rows], 0.05) @ weight.T
            for rows, weight in zip(images, data["of_image"], strict=True)
        ]
    )


def run(executor: mg.Executor) -> float:
    """Runs the steps, and returns the largest error of any."""
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape).astype(ml_dtypes.bfloat16).astype(float)

    table = rng.permutation(PAGES)
    fixed = {name: normal(*shape) / 8 for name, shape in WEIGHTS.items()} | {"table": table}
    fixed |= {name: normal(PAGES, SLOTS, HEADS, DIM) for name in ("key_pages", "value_pages")}
    for name, array in fixed.items():
        executor.write(name, array)

    keys, values, errors = [], [], []
    for step in range(STEPS):
        sizes = rng.integers(1, PATCHES // 2, 2)
        patches = int(sizes.sum())
        data = {name: normal(1, HEADS, DIM) for name in ("query", "key", "value")}
        data |= {"ids": rng.permutation(EXPERTS)[None, :2], "routing": rng.dirichlet([1, 1], 1)}
        data |= {"pixels": normal(patches, HEADS, DIM), "images": np.zeros((patches, HIDDEN))}
        data |= {
            "places": rng.integers(32, size=(patches, 2)),
            "sizes": sizes,
            "starts": [0, sizes[0]],
        }
        for name, array in data.items():
            executor.write(name, array)
        page, page_start = int(table[step // SLOTS]), step % SLOTS
        executor.launch(page=page, page_start=page_start, length=step + 1, patches=patches)

        keys.append(data["key"])
        values.append(data["value"])
        for name, expected in [
            ("text", expected_text(fixed | data, keys, values)),
            ("images", expected_images(fixed | data)),
        ]:
            difference = executor.read(name).astype(float) - expected
            errors.append(np.linalg.norm(difference) / np.linalg.norm(expected))
    return float(np.max(errors))


if __name__ == "__main__":
    plan = mg.Plan.load(sys.argv[1]) if sys.argv[1:] else mg.plan(build())
    with mg.Executor(plan) as executor:
        error = run(executor)
        print(f"largest error {error:.4f} on the {executor.backend} backend; {executor.stats}")
    if not error <= TOLERANCE:
        sys.exit(f"that is above the tolerance of {TOLERANCE}")
