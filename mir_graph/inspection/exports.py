"""A report as Graphviz source, as one HTML page, and as a trace."""

import base64
import hashlib
import json
from bisect import bisect_left, bisect_right
from collections import defaultdict
from html import escape
from itertools import groupby
from pathlib import Path

from mir_graph.inspection.differences import HEADINGS, change_tables
from mir_graph.inspection.folding import folded
from mir_graph.inspection.nodes import Data
from mir_graph.inspection.wording import op_summary, scaled
from mir_graph.printing import printable

_PAGE = Path(__file__).parent / "page"


def _edges(data: Data, rows: list[Data]) -> list[tuple[int, int]]:
    """Data flow between rows. One that points back carries a repeat's result to the next."""
    row_of = {index: at for at, row in enumerate(rows) for index in row["members"]}
    pairs = (
        (row_of[i], row_of[node["index"]]) for node in data["nodes"] for i in node["reads_from"]
    )
    return sorted(set(pairs))


def _quoted(*lines: str) -> str:
    # Graphviz reads backslash escapes, and HTML entities too, in a plain string.
    safe = (
        escape(printable(line), False).replace("\\", "\\\\").replace('"', '\\"') for line in lines
    )
    return '"' + "\\n".join(filter(None, safe)) + '"'


def dot(data: Data, fold: bool) -> str:
    rows = folded(data, fold)
    lines = [
        "digraph plan {",
        f"  label={_quoted(data['name'])}; labelloc=t; fontname=Helvetica;",
        "  node [shape=box, style=rounded, fontname=Helvetica, fontsize=10];",
    ]
    for repeat, run in groupby(enumerate(rows), lambda pair: pair[1]["repeat"]):
        if repeat is not None:
            count = data["repeats"][repeat]["count"]
            lines.append(f'  subgraph cluster{repeat} {{ label="{count} times"; style=dashed;')
        for at, row in run:
            facts = [row["kernel"], row["bytes"] and scaled(row["bytes"])]
            facts.append("time_us" in row and f"{row['time_us']:.2f} µs")
            label = _quoted(row["name"], op_summary(row["ops"]), ", ".join(filter(None, facts)))
            faded = "" if row["enabled"] else ", color=gray, fontcolor=gray"
            lines.append(f"  n{at} [label={label}{faded}];")
        if repeat is not None:
            lines.append("  }")
    for a, b in _edges(data, rows):
        lines.append(f"  n{a} -> n{b}{'' if a < b else ' [style=dashed, constraint=false]'};")
    return "\n".join([*lines, "}\n"])


def _drawn(row: Data) -> Data:
    used = {name: value for name, value in row["arguments"].items() if value != "null"}
    return row | {"summary": op_summary(row["ops"]), "arguments": used}


def _view(data: Data, fold: bool) -> Data:
    """What the page draws of one regime: only the first of each repeat, so that it stays small."""
    rows = folded(data, fold)
    shown = [row["index"] for row in rows]
    left_out = "nodes", "buffers", "diff"

    def meets_a_row(first: int, last: int) -> bool:
        return bisect_left(shown, first) < bisect_right(shown, last)

    return {key: value for key, value in data.items() if key not in left_out} | {
        "rows": list(map(_drawn, rows)),
        "edges": _edges(data, rows),
        "bindings": {
            name: {
                "nodes": len({site["node"] for site in sites}),
                "sites": [site for site in sites if meets_a_row(site["node"], site["node"])],
            }
            for name, sites in data["bindings"].items()
        },
        "buffers": [buffer for buffer in data["buffers"] if meets_a_row(*buffer["nodes"])],
        "tables": change_tables(data, fold),
    }


def html(views: list[Data], first: Data, fold: bool) -> str:
    """The page's policy lets it load nothing and run only its own script."""
    style, script = ((_PAGE / name).read_text("utf-8") for name in ("page.css", "page.js"))
    names: dict[str, dict[int, str]] = defaultdict(dict)  # a graph's regimes number nodes alike
    for view in views:
        names[view["graph"]] |= {node["index"]: node["name"] for node in view["nodes"]}
    content = {
        "names": names,
        "views": [_view(view, fold) for view in views],
        "first": views.index(first),
        "headings": HEADINGS,
    }
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        (_PAGE / "page.html")
        .read_text("utf-8")
        .format(
            title=escape(printable(first["name"])),
            digest=digest,
            style=style,
            script=script,
            data=json.dumps(content, separators=(",", ":")).replace("<", "\\u003c"),
        )
    )


def trace(data: Data) -> str:
    """Chrome's trace format: a track of the nodes' times, and one of their floors."""
    events: list[Data] = [
        {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": data["name"]}},
        {"ph": "M", "pid": 1, "tid": 1, "name": "thread_name", "args": {"name": "time added"}},
        {"ph": "M", "pid": 1, "tid": 2, "name": "thread_name", "args": {"name": "bandwidth floor"}},
    ]
    start = 0  # in whole nanoseconds, so that rounding cannot make neighbours overlap
    for node in (node for node in data["nodes"] if node["enabled"]):
        facts = {key: node[key] for key in ("ops", "grid", "bytes", "flops", "floor_us", "reason")}
        event = {"ph": "X", "pid": 1, "name": node["name"], "cat": node["kernel"], "args": facts}
        time = round(1e3 * node["time_us"])
        events.append(event | {"tid": 1, "ts": start / 1e3, "dur": time / 1e3})
        if floor := min(time, round(1e3 * node["floor_us"])):
            events.append(event | {"tid": 2, "ts": start / 1e3, "dur": floor / 1e3})
        start += time
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})
