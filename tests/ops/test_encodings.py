"""Products and lookups over zero points, FP8, NVFP4 and K-quants, on each kind of kernel."""

import math
from dataclasses import replace

import numpy as np
import pytest

import mir_graph as mg
from mir_graph import ops
from mir_graph.ops.encodings import FP8_ENCODINGS, rounded_to_fp8
from mir_graph.ops.packed import Encoded
from mir_graph.weights.formats.awq import Awq
from mir_graph.weights.formats.fp8 import Fp8
from mir_graph.weights.formats.k_quant import KQuant
from mir_graph.weights.formats.nvfp4 import Nvfp4
from mir_graph.weights.tensors import GivenTensors
from tests.harness import assert_close, executor, kernels_of, normal, rounded
from tests.ops.matrices import Case, rms_norm, silu
from tests.tiny import uniform
from tests.weights.quantized import awq, blocks, fp4, fp8

SAME_ON_EVERY_CARD = pytest.mark.parametrize(
    "backend", ["reference", pytest.param("cuda", marks=pytest.mark.gpu)]
)
FORMS = [("awq", 1152), ("fp8", 1152), ("fp8", 96), ("nvfp4", 2688), ("nvfp4", 96)]
FORMS += [(f"Q{bits}_K", 768) for bits in range(2, 7)]


def encoded(case, shape, form, name="w"):
    """A matrix, and its values by the NumPy definition, which tests/weights holds to oracles."""
    flat = math.prod(shape[:-1]), shape[-1]
    if form in FP8_ENCODINGS:
        reader = Fp8(strategy="channel", rounds_inputs=form == "w8a8")
        stored = fp8(name, *flat, lambda rows, _: (rows, 1))
    elif form == "awq":
        reader, stored = Awq(), awq(form, *flat, 128)
    elif form == "nvfp4":
        reader, stored = Nvfp4(), fp4(form, *flat, "modelopt")
    else:
        reader, stored = KQuant(type=form), blocks(form, *flat, form)
    tensors = GivenTensors({f"m.{part}": np.asarray(array) for part, array in stored.items()})
    reader = reader.found(tensors, "m", flat)
    resident, parts = reader.resident(flat), reader.repack(reader.read(tensors, "m", flat), flat)
    if form in FP8_ENCODINGS:  # so that each group has a scale of its own
        parts["scales"] *= 0.5 + uniform(name, parts["scales"].shape)
    declared = {
        part: case.weight(f"{name}.{part}", parts[part].reshape(size), dtype)
        for part, (size, dtype) in resident.parts(shape).items()
    }
    return resident.matrix(declared), resident.values(parts).reshape(shape).astype(float)


def products(form, k, on_gpu=False):
    """A lookup, and a product for each kind of kernel. Gives what they should come to, too."""
    case, x = Case(), normal(0, 300, k)
    matrix, values = encoded(case, (72, k), form)
    case.graph.output("rows", ops.embedding(matrix, case.input("ids", [69, 0, 7], "int32")))
    expected = {"rows": values[[69, 0, 7]]}
    for tokens in (1, 5, 300):
        product = ops.linear(case.input(f"x{tokens}", x[:tokens]), matrix, dtype="float32")
        case.graph.output(f"y{tokens}", product)
        in_tiles = on_gpu and tokens == 300  # which round each weight to bf16
        expected[f"y{tokens}"] = x[:tokens] @ (rounded(values) if in_tiles else values).T
    return case, expected


@SAME_ON_EVERY_CARD
@pytest.mark.parametrize(("form", "k"), FORMS)
def test_every_kernel_decodes_every_format(backend, form, k):
    case, expected = products(form, k, on_gpu=backend != "reference")
    with executor(case.graph, backend, case.data) as runner:
        one_token = "gemv" if form == "fp8" and k % 64 == 0 else "gemv_ring"
        assert {one_token, "gemv_batch", "gemm_packed"} < set(kernels_of(runner.plan))
        runner.launch()
        for name, values in expected.items():
            exact = name in ("y1", "y5") and form in ("awq", "fp8", "nvfp4", "Q4_K", "Q5_K")
            assert_close(runner.read(name), values, 0.05 if exact else 2)


@SAME_ON_EVERY_CARD
@pytest.mark.parametrize(("n", "k"), [(72, 14336), (70, 7296), (4100, 4096)])
def test_one_token_through_fp8_in_rounds_or_in_waves(backend, n, k):
    case, x, added = Case(), normal(0, 1, k), normal(1, 1, n)
    matrix, values = encoded(case, (n, k), "fp8")
    product = ops.linear(case.input("x", x), matrix)
    case.graph.output("out", ops.add(product, case.input("r", added)))
    with executor(case.graph, backend, case.data) as runner:
        assert kernels_of(runner.plan) == ["gemv"]
        runner.launch()
        assert_close(runner.read("out"), x @ values.T + added)


def through_experts(form, tokens):
    """Each route's own input, and then each token's. One id is out of range."""
    case, routing = Case(), uniform("routing", (tokens, 2))
    x = normal(0, tokens, 2, 512) * 2.0 ** np.resize([0, -5, 3], (tokens, 2, 1))
    ids = (np.arange(tokens)[:, None] + [0, 2]) % 4
    ids[-1, 1] = -1
    matrix, values = encoded(case, (4, 40, 512), form)
    routes = case.input("ids", ids, "int32"), case.input("routing", routing, "float32")
    case.graph.output("sum", ops.expert_reduce(case.input("x", x), *routes, matrix))
    pair = ops.expert_pair(case.input("x0", x[:, 0]), routes[0], matrix, matrix)
    case.graph.output("first", pair[0])
    if form == "w8a8":
        x = rounded_to_fp8(x.astype(np.float32))
    each = np.einsum("tjk,enk->tjen", x, values, optimize=True)
    token, valid = np.arange(tokens)[:, None], (ids >= 0)[..., None]
    own = each[token, [0, 1], ids] * valid
    first = (each[token, 0, ids] * valid).reshape(tokens, -1)
    return case, {"sum": (own * routing[..., None]).sum(1), "first": first}


@SAME_ON_EVERY_CARD
@pytest.mark.parametrize(("form", "tokens"), [("nvfp4", 1), ("Q6_K", 12), ("w8a8", 700)])
def test_experts(backend, form, tokens):
    case, expected = through_experts(form, tokens)
    with executor(case.graph, backend, case.data) as runner:
        runner.launch()
        for name, values in expected.items():
            assert_close(runner.read(name).reshape(tokens, -1), values, 4)


def test_rounding_to_fp8():
    x = np.float32([[448, 17, 19, -1e-3, 0], [450, 17, 19, 4e-3, 1e-3], [0, 0, 0, 0, 0]])
    expected = [[448, 16, 20, -(2**-9), 0], [448, 16, 20, 2**-8, 0], [0, 0, 0, 0, 0]]
    for scale in (1, 2.0**-40, 2.0**30):
        np.testing.assert_array_equal(rounded_to_fp8(x * np.float32(scale)) / scale, expected)


def fp8_layer(tokens, k=1152, n=200):
    """Gated, and then two matrices in one launch. Rows of x differ greatly in size.

    Gives what they should come to, by whether each weight is first rounded to bf16.
    """
    sizes = 2.0 ** np.resize([0, -9, 3, 1], (tokens, 1))
    case, x = Case(), normal(0, tokens, k) * sizes
    inputs = rounded_to_fp8(x.astype(np.float32)) if tokens > 16 else x
    first, second = case.input("x", x), case.input("x2", x)
    rows = {"gate": n, "up": n, "a": n, "b": 72}
    made = {name: encoded(case, (size, k), "w8a8", name) for name, size in rows.items()}
    pair = (ops.linear(first, made[name][0]) for name in ("gate", "up"))
    case.graph.output("gated", ops.gated_activation(*pair))
    for name in "ab":
        case.graph.output(name, ops.linear(second, made[name][0]))

    def expected(in_bf16):
        matrices = (rounded(values) if in_bf16 else values for _, values in made.values())
        gate, up, a, b = (inputs @ matrix.T for matrix in matrices)
        return {"gated": silu(gate) * up, "a": a, "b": b}

    return case, expected


@pytest.mark.parametrize("tokens", [16, 17, 600])
def test_from_17_tokens_an_fp8_checkpoint_rounds_its_inputs(backend, tokens):
    case, expected = fp8_layer(tokens)
    with executor(case.graph, backend, case.data) as runner:
        kernels = kernels_of(runner.plan)
        assert ("round_to_fp8" in kernels) == (tokens > 16)
        runner.launch()
        # Without FP8 tensor cores, a weight and its scale become one bf16 operand.
        for name, values in expected(in_bf16="gemm_packed" in kernels).items():
            assert_close(runner.read(name), values, 6 if name == "gated" else 2)


@pytest.mark.parametrize("tokens", [1, 5, 32, 300])
def test_fp8_whose_rows_share_scales_in_bands(backend, tokens):
    case, x, shape = Case(), normal(0, tokens, 1152), (328, 1152)
    reader, stored = Fp8(rounds_inputs=True), fp8("w", *shape, lambda *_: (3, 9))
    parts = reader.repack({"codes": stored["weight"], "scales": stored["weight_scale"]}, shape)
    resident = reader.resident(shape)
    declared = {
        part: case.weight(part, parts[part], dtype)
        for part, (_, dtype) in resident.parts(shape).items()
    }
    matrix = replace(resident.matrix(declared), banded=True)
    case.graph.output("out", ops.linear(case.input("x", x), matrix))
    with executor(case.graph, backend, case.data) as runner:
        runner.launch()
        values = resident.values(parts)
        values = rounded(values) if "gemm_packed" in kernels_of(runner.plan) else values
        inputs = rounded_to_fp8(x.astype(np.float32)) if tokens > 16 else x
        assert_close(runner.read("out"), inputs @ values.T, 2)


def normed_fp8_product(tokens, k=1152, also_read=False):
    case, x = Case(), normal(0, tokens, k) * 2.0 ** np.resize([0, -9, 3], (tokens, 1))
    gains = normal(1, k, scale=0.5)
    normed = ops.rms_norm(case.input("x", x), case.weight("gains", gains), offset=1)
    matrix, values = encoded(case, (72, k), "w8a8")
    case.graph.output("out", ops.linear(normed, matrix))
    inputs = rms_norm(x, gains + 1)
    if also_read:
        case.graph.output("twice", ops.add(normed, normed))
        inputs = rounded(inputs)
    return case, rounded_to_fp8(inputs.astype(np.float32)), values


@pytest.mark.parametrize("also_read", [False, True])
def test_one_node_normalizes_and_rounds_unless_the_norm_has_another_reader(backend, also_read):
    case, inputs, values = normed_fp8_product(17, also_read=also_read)
    with executor(case.graph, backend, case.data) as runner:
        kernels = kernels_of(runner.plan)
        assert kernels[0] == ("rms_norm" if also_read else "round_to_fp8")
        runner.launch()
        values = rounded(values) if "gemm_packed" in kernels else values
        assert_close(runner.read("out"), inputs @ values.T)


def test_columns_in_another_order(backend):
    case, x, order = Case(), normal(0, 3, 96), np.argsort(uniform("order", (96,)))
    matrix, values = case.matrix("w", (8, 96), (4, 32, "bf16"))
    reordered = ops.packed.Reordered(matrix, case.weight("order", order, "int32"))
    case.graph.output("out", ops.linear(case.input("x", x), reordered))
    with executor(case.graph, backend, case.data) as runner:
        runner.launch()
        assert_close(runner.read("out"), x[:, order] @ values.T)


@pytest.mark.parametrize(
    ("bits", "encoding", "scales", "message"),
    [
        (4, "fp8", ((4, 2), "float32"), "fp8 needs"),
        (8, "fp8", ((4, 2), "bf16"), "scales.*float32"),
        (4, "nvfp4", ((4, 16), "uint8"), r"scales.*20"),
    ],
)
def test_refusals(bits, encoding, scales, message):
    g = mg.Graph()
    matrix = Encoded(g.weight("w", (4, 8 * bits), "uint32"), g.weight("s", *scales), bits, encoding)
    with pytest.raises(mg.GraphError, match=message):
        ops.linear(g.input("x", (1, 256)), matrix)
