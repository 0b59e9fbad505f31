"""The checks of compiling.py, on the kernels of vision towers."""

import pytest

import mir_graph as mg
from mir_graph import ops
from tests.backends.compiling import check_kernels
from tests.ops.test_attention_ahead import attention_graph

# Head dims: every one that is tuned, and on mma.sync one of each tiling.
DIMS = {"h100": (64, 72, 80, 128, 37), "a100": (128, 256), "rtx5090": (72,)}
TEXT_DIMS = {"h100": (256,)}  # of a decoder whose image tokens attend both ways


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
    wide, fc1 = g.input("wide", (4096, 1152)), g.weight("fc1", (3072, 1152))
    g.output("erf", ops.gelu(ops.linear(wide, fc1, g.weight("bias", (3072,)))))
    bound = g.weight("bound", (1,))
    g.output("pooled", ops.pool_rows(ops.clamp(x, bound, bound), 2, bias=gain))
    terms = g.input("ids", (2, 4), "int32"), g.input("weights", (2, 4), "float32")
    g.output("out", ops.weighted_rows(x, *terms))
    return g


@pytest.mark.parametrize("card", DIMS)
def test_vision_kernels_compile_without_spills_and_take_the_planned_arguments(card):
    graphs = [tower(DIMS[card]), *map(attention_graph, TEXT_DIMS.get(card, ()))]
    regimes = [regime for graph in graphs for regime in mg.plan(graph, device=card).regimes]
    found = {launch.kernel: launch for regime in regimes for launch in regime.launches}
    check_kernels(found, card)
