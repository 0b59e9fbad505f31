"""A hand-built graph of a KV store and attention, captured once and then rebound."""

import numpy as np

import mir_graph as mg

graph = mg.Graph()
# Step variables: the scalars that a launch may change, each within a range.
local_start = graph.variable("local_start", 0, 1)
page_start = graph.variable("page_start", 0, 1)
token_count = graph.variable("token_count", 1, 2)

keys, values = graph.input("keys", [2, 1, 2]), graph.input("values", [2, 1, 2])  # [row, head, dim]
query = graph.input("query", [1, 1, 2])
pools = [graph.input(name, [1, 2, 1, 2]) for name in ("key_pages", "value_pages")]
page_table = graph.input("page_table", [1], "int32")

mg.ops.kv_store(
    keys, values, *pools, page=0, page_start=page_start, local_start=local_start, token_count=1
)
out = mg.ops.paged_attention(query, *pools, page_table, token_count=token_count, scale=1.0)
graph.output("out", out)

with mg.Executor(mg.plan(graph)) as executor:
    executor.write("keys", [[[1, 0]], [[0, 1]]])
    executor.write("values", [[[2, 4]], [[10, 20]]])
    executor.write("query", [[[1, 0]]])
    executor.write("page_table", [0])
    for pool in pools:
        executor.write(pool.name, np.zeros(pool.shape))

    executor.launch()  # captures the graph, and stores row 0
    print("one token: ", executor.read("out").ravel().tolist())
    executor.launch(local_start=1, page_start=1, token_count=2)  # rebinds two nodes
    print("two tokens:", executor.read("out").ravel().tolist())
    print(executor.stats)
