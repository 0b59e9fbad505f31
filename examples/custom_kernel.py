"""A CUDA kernel of your own, between built-in ops, planned and rebound like them."""

import numpy as np

import mir_graph as mg

SOURCE = """
extern "C" __global__ void soft_cap(const float* x, float* y, int count, float cap) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) y[i] = cap * tanhf(x[i] / cap);
}
"""


def definition(a):
    """What the reference backend runs in the kernel's place."""
    a.y[...] = a.cap * np.tanh(a.x / a.cap)


soft_cap = mg.ops.CustomOp(
    "soft_cap",
    SOURCE,
    signature={"x": "in float32", "y": "out float32", "count": "int32", "cap": "float32"},
    launch=lambda a: {"grid": mg.ceil_div(a.count, 256), "block": 256, "y": a.x.shape},
    definition=definition,
)

graph = mg.Graph()
tokens, cap = graph.variable("tokens", 1, 64), graph.variable("cap", 1.0, 100.0)
x, head = graph.input("x", [tokens, 32]), graph.weight("head", [100, 32])
logits = mg.ops.linear(x, head, dtype="float32")
graph.output("capped", soft_cap(x=logits, count=tokens * 100, cap=cap))

with mg.Executor(mg.plan(graph)) as executor:
    executor.write("x", np.ones((64, 32)))
    executor.write("head", np.ones((100, 32)))
    for count, limit in [(1, 30.0), (64, 30.0), (5, 2.0)]:
        executor.launch(tokens=count, cap=limit)
        capped = executor.read("capped")
        print(f"cap {limit}: shape {capped.shape}, all near {capped.mean():.2f}")
    print(executor.stats)
