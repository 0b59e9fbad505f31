"""Checks of plans and rebinds, for our tests and users' alike."""

from mir_graph.testing.compare import Difference, first_difference

__all__ = ["Difference", "first_difference"]
