"""Graphs over random matrices of every format, with their values in float64."""

import math

import numpy as np

import mir_graph as mg
from mir_graph import ops
from tests.harness import normal, rounded

WIDTHS = (2, 3, 4, 5, 6, 8)
E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()


def pack(codes, bits):
    stream = (codes[..., None].astype(np.uint8) >> np.arange(bits, dtype=np.uint8)) & 1
    return np.packbits(stream.reshape(*codes.shape[:-1], -1), -1, "little").view(np.uint32)


class Case:
    """A graph, and the data for its inputs and weights."""

    def __init__(self):
        self.graph, self.data = mg.Graph(), {}

    def input(self, name, values, dtype="bf16", rows=None):
        self.data[name] = values
        return self.graph.input(name, (rows or len(values), *np.shape(values)[1:]), dtype)

    def weight(self, name, values, dtype="bf16"):
        self.data[name] = values
        return self.graph.weight(name, np.shape(values), dtype)

    def affine(self, name, codes, scales, biases, bits, dtype="bf16"):
        return ops.Affine(
            self.weight(name, pack(codes, bits), "uint32"),
            self.weight(f"{name}.scales", scales, dtype),
            self.weight(f"{name}.biases", biases, dtype),
            bits,
        )

    def matrix(self, name, shape, form):
        """`form` is "bf16", "mxfp4" or (bits, group, the scales' type). Gives the values too."""
        seed, size = len(self.data) + 1, shape[-1] ** -0.5
        if form == "bf16":
            values = normal(seed, *shape, scale=size)
            return self.weight(name, values), values
        bits, group, dtype = (4, 32, None) if form == "mxfp4" else form
        rng, groups = np.random.default_rng(seed), (*shape[:-1], shape[-1] // group)
        codes = rng.integers(1 << bits, size=shape)
        if form == "mxfp4":
            powers = rng.integers(-3, 0, groups) + round(np.log2(size))
            words = self.weight(name, pack(codes, 4), "uint32")
            matrix = ops.MXFP4(words, self.weight(f"{name}.scales", powers + 127, "uint8"))
            return matrix, E2M1[codes] * 2.0 ** powers.repeat(group, -1)
        reach = size * rng.uniform(1, 2, groups) * rng.choice([-1, 1], groups)
        scales = rounded(2 * reach / (2**bits - 1), dtype)
        biases = rounded(-reach * rng.uniform(0.8, 1.2, groups), dtype)
        values = codes * scales.repeat(group, -1) + biases.repeat(group, -1)
        return self.affine(name, codes, scales, biases, bits, dtype), values


def rms_norm(x, gain):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-6) * gain


# Activations with no gate: each one's op, and its exact values.
UNGATED = {
    "squared_relu": (
        lambda x: ops.gated_activation(x, x, activation="relu"),
        lambda x: np.maximum(x, 0) ** 2,
    ),
    "gelu_erf": (ops.gelu, lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))),
    "gelu_tanh": (
        lambda x: ops.gelu(x, form="tanh"),
        lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    ),
}


def silu(x):
    return x / (1 + np.exp(-x))
