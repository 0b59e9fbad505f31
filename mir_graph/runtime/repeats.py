"""The commonest step: one more token for each sequence of the step before."""

from typing import Any

from mir_graph.nn.limits import PAGE_SLOTS
from mir_graph.ops.step import LAST_SAMPLED
from mir_graph.runtime.engine import Engine
from mir_graph.runtime.feeds import is_one_id
from mir_graph.runtime.outputs import StepOutput
from mir_graph.runtime.track import Track


class Repeat:
    """Follows a step that `Engine.can_repeat`, for as long as nothing else uses the engine.

    While no token begins or fills a page, pages, providers and step variables all stay as they
    are. Only the message and the outputs are new.
    """

    __slots__ = ("_engine", "_tracks")

    def __init__(self, engine: Engine, tracks: list[Track]) -> None:
        self._engine, self._tracks = engine, tracks

    def step(self, inputs: dict[Any, Any]) -> StepOutput | None:
        """None, with nothing changed, for any other step. It refuses nothing itself."""
        engine, tracks = self._engine, self._tracks
        if len(inputs) != len(tracks):
            return None
        most = engine.limits.max_context
        records: list[int] = []
        ids: list[int] = []
        for sequence, given in inputs.items():
            track = tracks[len(ids)]
            past = track.computed
            if getattr(sequence, "_track", None) is not track or past == most:
                return None
            if not 0 < past % PAGE_SLOTS < PAGE_SLOTS - 1:
                return None
            records += (track.row, past, len(ids))
            if given is None:
                ids.append(LAST_SAMPLED)
            elif is_one_id(given, engine.vocab):
                ids += given
            else:
                return None
        with engine.backend.launching:
            lease = engine.outputs.lease(len(ids))
            engine.repeat(tracks, records, ids, lease)
        return StepOutput(lease, len(ids), len(ids), 0)
