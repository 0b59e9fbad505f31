"""A measured row, and the tables and plot that rows make."""

import re
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
_GENERATED = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
_RATES = ("%", "TFLOP/s")


class Row(NamedTuple):
    section: str
    work: str
    ours: float
    unit: str
    target: float | None = None
    peer: tuple[str, float] | None = None
    note: str = ""

    def lead(self, other: float) -> float:
        """Above one where we do better than `other`."""
        return self.ours / other if self.unit in _RATES else other / self.ours

    def shown(self, value: float) -> str:
        digits = 0 if value >= 200 else 1 if value >= 10 else 2
        return f"{value:,.{digits}f}{'' if self.unit == '%' else ' '}{self.unit}"


def line(row: Row) -> str:
    ours = row.shown(row.ours) + (f" ({row.note})" if row.note else "")
    target = peer = ""
    if row.target is not None:
        target = row.shown(row.target) + (", met" if row.lead(row.target) >= 1 else ", **missed**")
    if row.peer:
        peer = f"{row.shown(row.peer[1])}, {row.peer[0]}"
    return f"| {row.work} | {ours} | {target} | {peer} |"


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in reversed(rows) if row.peer]
    leads = [row.lead(row.peer[1]) for row in rows]
    figure = Figure(figsize=(9, 1 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [f"{row.work}, against {row.peer[0]}" for row in rows],
        leads,
        color=["#2a6fb0" if lead >= 1 else "#c8553d" for lead in leads],
    )
    axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Times as fast as the peer")
    axes.tick_params(labelsize=8)
    axes.margins(x=0.1, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def write(rows: list[Row], machine: str) -> None:
    lines = [machine]
    for section in dict.fromkeys(row.section for row in rows):
        lines += ["", f"| {section} | mir-graph | Target | Peer |", "|---|--:|--:|--:|"]
        lines += [line(row) for row in rows if row.section == section]
    PAGE.write_text(_GENERATED.sub(lambda _: "\n".join(lines) + "\n", PAGE.read_text()))
    plot(rows, PAGE.with_suffix(".png"))
