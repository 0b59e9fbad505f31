"""Finding a checkpoint and reading its files. Nothing read here can run code."""

from mir_graph.checkpoint.files import end_of_turn_ids, read_json, read_text
from mir_graph.checkpoint.hub import locate
from mir_graph.checkpoint.weights import Weights

__all__ = ["Weights", "end_of_turn_ids", "locate", "read_json", "read_text"]
