"""Absorbed latent attention, against the keys and values that it never makes."""

from dataclasses import dataclass

import numpy as np
import pytest

import mir_graph as mg
from mir_graph.graph.graph import apply
from mir_graph.ops.attention import BatchedAttention
from mir_graph.ops.latent import HeadLinear, LatentHeads
from tests.backends.compiling import check_kernels
from tests.harness import assert_close, executor, normal, rounded

SLOTS, WIDTH = 16, 48  # of a page, and of the page table


@dataclass(frozen=True)
class Layer:
    heads: int
    rank: int
    unturned: int
    turned: int
    value_dim: int
    kv_dtype: str = "bf16"
    interleaved: bool = True

    @property
    def scale(self):
        return (self.unturned + self.turned) ** -0.5

    def graph(self, sequences, tokens):
        g, heads, pool = mg.Graph(), self.heads, (sequences * WIDTH, SLOTS, 1)
        pages = {
            "key_pages": g.input("key_pages", (*pool, self.turned), self.kv_dtype),
            "value_pages": g.input("value_pages", (*pool, self.rank), self.kv_dtype),
        }
        (query,) = apply(
            LatentHeads,
            x=g.input("query", (tokens, heads, self.unturned + self.turned)),
            weight=g.weight("to_latent", (heads, self.rank, self.unturned)),
            compressed=g.input("compressed", (tokens, self.rank + self.turned)),
            gain=g.weight("gain", (self.rank,)),
            positions=g.input("positions", (tokens,), "int32"),
            frequencies=g.weight("frequencies", (self.turned // 2,), "float32"),
            slots=g.input("slots", (tokens,), "int32"),
            epsilon=1e-6,
            factor=1.25,
            interleaved=self.interleaved,
            **pages,
        )
        ragged = tokens > sequences
        (mixed,) = apply(
            BatchedAttention,
            query=query,
            page_table=g.input("table", (sequences, WIDTH), "int32"),
            lengths=g.input("lengths", (sequences,), "int32"),
            query_starts=g.input("starts", (sequences + 1,), "int32") if ragged else None,
            scale=self.scale,
            appended=True,
            latent=True,
            **pages,
        )
        to_values = g.weight("to_values", (heads, self.value_dim, self.rank))
        g.output("out", apply(HeadLinear, x=mixed, weight=to_values)[0])
        return g

    def rotated(self, x, positions, frequencies):
        shape = (*x.shape[:-1], -1, 2) if self.interleaved else (*x.shape[:-1], 2, -1)
        first, second = np.moveaxis(x.reshape(shape), -1 if self.interleaved else -2, 0)
        turned = 1.25 * (first + 1j * second) * np.exp(1j * positions[:, None, None] * frequencies)
        return np.stack([turned.real, turned.imag], -1 if self.interleaved else -2).reshape(x.shape)


GLM, DEEPSEEK = Layer(20, 512, 192, 64, 256), Layer(16, 512, 128, 64, 128)
# A layer, and each sequence's length and count of queries.
CASES = {
    "one": (GLM, [(700, 1)]),
    "batch": (GLM, [(length, 1) for length in (1, 16, 33, 129, 130, 300, 513, 760)]),
    "halves": (Layer(20, 512, 8, 64, 8), [(length, 1) for length in range(70, 134)]),
    "prompts": (GLM, [(45, 45), (200, 1), (600, 19)]),
    "fp8": (Layer(40, 512, 128, 64, 128, "fp8"), [(40 * n + 1, 1) for n in range(8)]),
    "sixteen heads": (DEEPSEEK, [(300, 1), (17, 1)]),
    "narrow": (Layer(3, 72, 24, 8, 40, interleaved=False), [(30, 30), (50, 1)]),
}


@pytest.mark.parametrize("case", CASES)
def test_it_equals_attention_over_expanded_keys_and_values(backend, case):
    layer, batch = CASES[case]
    heads, rank, unturned, turned = layer.heads, layer.rank, layer.unturned, layer.turned
    lengths, queries = np.array(batch).T
    starts, tokens = np.r_[0, queries.cumsum()], queries.sum()
    table = np.random.default_rng(0).permutation(len(batch) * WIDTH).reshape(-1, WIDTH)
    places = (table[..., None] * SLOTS + np.arange(SLOTS)).reshape(len(batch), -1)
    positions = np.concatenate([np.arange(length - count, length) for length, count in batch])
    slots = places[np.repeat(range(len(batch)), queries), positions]
    pool = np.full((places.size, turned + rank), np.nan)
    for own, (length, count) in zip(places, batch, strict=True):
        pool[own[: length - count]] = normal(
            length, length - count, turned + rank, dtype=layer.kv_dtype
        )
    data = {
        "query": normal(1, tokens, heads, unturned + turned),
        "compressed": normal(2, tokens, rank + turned, scale=2),
        "to_latent": normal(3, heads, rank, unturned, scale=rank**-0.5),
        "to_values": normal(4, heads, layer.value_dim, rank, scale=rank**-0.5),
        "gain": rounded(1 + normal(5, rank) / 4),
        "frequencies": 0.5 ** np.arange(turned // 2),
        "key_pages": pool[:, :turned].reshape(-1, SLOTS, 1, turned),
        "value_pages": pool[:, turned:].reshape(-1, SLOTS, 1, rank),
        **{"positions": positions, "slots": slots, "table": table, "lengths": lengths},
        **({"starts": starts} if tokens > len(batch) else {}),
    }
    with executor(layer.graph(len(batch), int(tokens)), backend, data) as runner:
        runner.launch({})
        out = runner.read("out")
        stored = [runner.read(name).reshape(len(pool), -1) for name in ("key_pages", "value_pages")]
    pool = np.concatenate(stored, 1).astype(np.float64)

    latent, key = np.split(data["compressed"], [rank], 1)
    key = layer.rotated(key[:, None], positions, data["frequencies"])[:, 0]
    latent = latent / np.sqrt(np.mean(latent**2, 1, keepdims=True)) * data["gain"]
    assert_close(pool[slots], np.c_[key, latent], 17 if layer.kv_dtype == "fp8" else 2)
    query = data["query"].copy()
    query[..., unturned:] = layer.rotated(query[..., unturned:], positions, data["frequencies"])
    for own, length, start, stop in zip(places, lengths, starts, starts[1:], strict=False):
        key, latent = np.split(pool[own[:length]], [turned], 1)
        keys = np.concatenate([latent @ data["to_latent"], np.tile(key, (heads, 1, 1))], -1)
        scores = query[start:stop].swapaxes(0, 1) @ keys.swapaxes(1, 2) * layer.scale
        weights = np.exp(scores) * (np.arange(length) <= positions[start:stop, None])
        values = latent @ data["to_values"].swapaxes(1, 2)
        expected = weights / weights.sum(-1, keepdims=True) @ values
        assert_close(out[start:stop], expected.swapaxes(0, 1), 12)


def test_dims_that_the_kernels_lack_are_refused():
    with pytest.raises(mg.GraphError, match=r"multiples of 8 up to 512, not 2 heads and \[64, 20"):
        Layer(2, 64, 20, 8, 8).graph(1, 1)


@pytest.mark.parametrize(("card", "case"), [("h100", "batch"), ("rtx5090", "fp8"), ("a100", "one")])
def test_kernels_compile_without_spills_and_take_the_planned_arguments(card, case, monkeypatch):
    layer, batch = CASES[case]
    plan = mg.plan(layer.graph(len(batch), len(batch)), device=card)
    found = {launch.kernel: launch for launch in plan.regimes[0].launches}
    check_kernels(found, card)
