"""What a plan does, what it costs and what each step rebinds."""

from mir_graph.inspection.profiling import profile
from mir_graph.inspection.report import Report, inspect

__all__ = ["Report", "inspect", "profile"]
