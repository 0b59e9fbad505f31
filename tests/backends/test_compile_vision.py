"""The checks of test_compile.py, on the kernels of vision towers."""

import pytest

import mir_graph as mg
from mir_graph import ops
from tests.backends import test_compile

# Head dims: every one that is tuned, and on mma.sync one of each tiling.
DIMS = {"h100": (64, 72, 80, 128, 37), "a100": (128, 256), "rtx5090": (72,)}


def tower(dims):
    g = mg.Graph()
    segments = g.input("segments", (3,), "int32")
    for dim in dims:
        x = g.input(f"x{dim}", (256, 2, dim))
        g.output(f"attended{dim}", ops.vision_attention(x, x, x, segments))
    x = ops.spatial_rope(g.input("x", (8, 16, 72)), g.input("places", (8, 2), "uint32"))
    speeds, axes = g.weight("speeds", (36,), "float32"), g.weight("axes", (36,), "int32")
    x = ops.merge_rows(ops.rope(x, g.input("at", (8, 3), "int32"), speeds, axes=axes), 4)
    gain = g.weight("gain", (4608,))
    x = ops.gelu(ops.gelu(ops.layer_norm(x, gain, gain)), form="tanh")
    terms = g.input("ids", (2, 4), "int32"), g.input("weights", (2, 4), "float32")
    g.output("out", ops.weighted_rows(x, *terms))
    return g


@pytest.mark.parametrize("card", DIMS)
def test_vision_kernels_compile_without_spills_and_take_the_planned_arguments(card, monkeypatch):
    (regime,) = mg.plan(tower(DIMS[card]), device=card).regimes
    found = {launch.kernel: launch for launch in regime.launches}
    monkeypatch.setattr(test_compile, "launches", lambda *_: found)
    test_compile.test_kernels_compile_without_spills_and_take_the_planned_arguments(card, None)
