"""Times a few layers of a model's decode step under alternatives to the planner's constants.

    python -m benchmarks.tune plans/llama-3.2-1b.json gemv_loads=4 gemv_loads=16,gemv_threads=128

Each argument after the plan request is one variant of the constants in the planner's tuning
classes. They are timed as they stand first and last, which shows the noise. The vocabulary is cut
down, so that a step's time is that of its layers.
"""

import argparse
import ast
import json
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

import mir_graph as mg
from mir_graph.backends.cuda.modules import kernels_of
from mir_graph.backends.instance import Instance
from mir_graph.inspection.prefixes import add_times
from mir_graph.inspection.report import describe
from mir_graph.inspection.subject import Subject
from mir_graph.planner.plan import graph_of, make_plan

VOCABULARY, LAUNCHES, RUNS = 4096, 12, 3


def shortened(request: Path, layers: int, folder: str) -> Path:
    config = json.loads(request.read_text())["config"]
    config |= {"num_hidden_layers": layers, "vocab_size": VOCABULARY}
    if "layer_types" in config:
        config["layer_types"] = config["layer_types"][:layers]
    path = Path(folder) / request.name
    head = {"format": "mir-graph-plan-request", "version": 1, "name": request.stem}
    path.write_text(json.dumps(head | {"config": config}))
    return path


def replanned(plan: mg.Plan, variant: str) -> mg.Plan:
    settings = ast.parse(f"set({variant})", mode="eval").body.keywords
    tuning = {setting.arg: ast.literal_eval(setting.value) for setting in settings}
    return make_plan(graph_of(plan), plan.device, replace(plan.options, tuning=tuning))


def step_us(instance: Instance) -> float:
    times = []
    for _ in range(RUNS):
        instance.launch()
        instance.backend.synchronize()
        start = time.perf_counter()
        for _ in range(LAUNCHES):
            instance.launch()
        instance.backend.synchronize()
        times.append(time.perf_counter() - start)
    return 1e6 * min(times) / LAUNCHES


def layer_profile(instance: Instance) -> str:
    """The mean time of each node of a layer, but for the first layer's."""
    subject = Subject("", {"graph": instance.plan})
    data = describe(subject, "graph", instance.bindings.values)
    add_times(instance, data, seconds=0.15)
    times = defaultdict(list)
    for node in data["nodes"]:
        parts = node["name"].split(".")
        if node["enabled"] and parts[0] == "layers" and parts[1] != "0":
            times[".".join(parts[2:])].append(node["time_us"])
    return "  ".join(f"{name} {fmean(each):.1f}" for name, each in times.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("request", type=Path)
    parser.add_argument("variants", nargs="*")
    parser.add_argument("--batch", type=int, nargs="+", default=[1])
    parser.add_argument("--tokens", type=int, default=1, help="of each sequence in a step")
    parser.add_argument("--context", type=int, default=320)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--nodes", type=int, nargs="*", default=[], help="batches to profile")
    parser.add_argument("--invariant", action="store_true")
    parser.add_argument("--compile-only", action="store_true")
    args = parser.parse_intermixed_args()

    limits = {
        "max_batch": max(args.batch),
        "max_context": args.context + args.tokens * len(args.batch),
        "max_step_tokens": max(args.tokens * max(args.batch), 8),
    }
    with tempfile.TemporaryDirectory() as folder:
        request = shortened(args.request, args.layers, folder)
        model = mg.load(request, backend="cuda", invariant=args.invariant, **limits)
    engine, rng = model._handle.engine(), np.random.default_rng(0)
    backend, variants = engine.backend, ["", *args.variants]
    source = engine.instances["decode" if args.tokens == 1 else "chunks"]
    plans = {variant: replanned(source.plan, variant) for variant in variants}
    regimes = [regime for plan in plans.values() for regime in plan.regimes]
    with backend.active:  # compiles all variants side by side
        backend.modules.load(kernels_of(regimes))
        instances = {variant: Instance(backend, plans[variant], False) for variant in variants}
    if args.compile_only:
        return

    sequences = [model.sequence() for _ in range(max(args.batch))]
    model.step({sequence: rng.integers(VOCABULARY, size=args.context) for sequence in sequences})
    rows, profiles = [(variant, []) for variant in (*variants, "")], []
    for batch in args.batch:
        output = model.step(
            {each: rng.integers(VOCABULARY, size=args.tokens) for each in sequences[:batch]}
        )
        output.tokens.numpy()
        bound = source.bindings
        given = bound.values | bound.buffers | {n: list(m) for n, m in bound.messages.items()}
        with backend.active:
            for index, (variant, times) in enumerate(rows):
                instances[variant].bindings.update(given)
                times.append(step_us(instances[variant]) / args.layers)
                if batch in args.nodes and index < len(variants):
                    profiles.append(f"{batch:3} {layer_profile(instances[variant])} | {variant}")
    print(f"{args.request.stem} on {backend.device.name}: µs a layer, for batches of {args.batch}")
    for variant, times in rows:
        print(*(f"{each:7.1f}" for each in times), variant or "as it stands")
    print(*profiles, sep="\n")


if __name__ == "__main__":
    main()
