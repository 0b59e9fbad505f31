"""Checks of plans and rebinds, for our tests and users' alike."""

from mir_graph.testing.auditing import audit
from mir_graph.testing.compare import Difference, first_difference
from mir_graph.testing.faults import Fault
from mir_graph.testing.tapping import Tap
from mir_graph.testing.verifying import Verification, verify

__all__ = ["Difference", "Fault", "Tap", "Verification", "audit", "first_difference", "verify"]
