"""Vision attention beside PyTorch's flash and cuDNN backends. Needs a GPU, PyTorch and Triton.

python benchmarks/vision_attention.py

All three are timed by `triton.testing.do_bench`, which flushes L2 before each call. The targets
are for an H100: faster than flash, and at least 0.75 times as fast as cuDNN.
"""

import sys
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from triton.testing import do_bench

import mir_graph as mg

SHAPES = [(1024, 12, 64), (4096, 16, 72), (4096, 16, 128)]  # tokens, heads, dim
SHARE_OF_CUDNN = 0.75
LARGEST_ERROR = 0.01  # relative to cuDNN's result, in the L2 norm
median_ms = partial(do_bench, warmup=10, rep=50, return_mode="median")


def graph_for(shape: tuple[int, int, int]) -> mg.Graph:
    graph = mg.Graph()
    graph.output("out", mg.ops.vision_attention(*(graph.input(name, shape) for name in "qkv")))
    return graph


def ours(operands: torch.Tensor) -> tuple[float, torch.Tensor]:
    out, stream = torch.empty_like(operands[0]), torch.cuda.current_stream()
    with mg.Executor(
        mg.plan(graph_for(tuple(out.shape))), backend="cuda", stream=stream
    ) as executor:
        executor.rebind(dict(zip("qkv", operands, strict=True)), out=out)
        return 1e3 * median_ms(executor.launch), out


def peer(operands: torch.Tensor, backend: SDPBackend) -> tuple[float, torch.Tensor]:
    by_head = operands.transpose(1, 2).contiguous()[:, None]
    attend = partial(scaled_dot_product_attention, *by_head)
    with sdpa_kernel(backend):
        return 1e3 * median_ms(attend), attend()[0].transpose(0, 1)


def main() -> int:
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    print(
        "| Shape | Ours, µs | TFLOP/s | Flash, µs | cuDNN, µs | Share of cuDNN | Error | Targets |"
    )
    print("|---" * 8 + "|")
    missed = False
    for tokens, heads, dim in SHAPES:
        operands = torch.randn(3, tokens, heads, dim, dtype=torch.bfloat16, device="cuda")
        us, out = ours(operands)
        flash, _ = peer(operands, SDPBackend.FLASH_ATTENTION)
        cudnn, expected = peer(operands, SDPBackend.CUDNN_ATTENTION)
        error = float((out.float() - expected).norm() / expected.float().norm())
        met = us < flash and cudnn / us >= SHARE_OF_CUDNN and error <= LARGEST_ERROR
        missed |= not met
        print(
            f"| {tokens} x {heads} x {dim} | {us:.1f} | {4e-6 * tokens**2 * heads * dim / us:.0f} "
            f"| {flash:.1f} | {cudnn:.1f} | {cudnn / us:.2f} | {error:.4f} "
            f"| {'met' if met else 'missed'} |"
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
