"""What a model and its sequences share. Closing it frees the engine, whoever still holds it."""

import threading
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager

from mir_graph.errors import UsageError
from mir_graph.runtime.drafters import Drafter
from mir_graph.runtime.engine import Engine
from mir_graph.runtime.repeats import Repeat
from mir_graph.runtime.residency import Residency
from mir_graph.runtime.track import Loan, Track
from mir_graph.weights.store import WeightStore


class EngineHandle:
    def __init__(self, engine: Engine, store: WeightStore, drafter: Drafter | None) -> None:
        self.lock = threading.RLock()
        self.drafter = drafter
        self.counts = Counter[str]()  # for the model's stats
        # Tracks to close, or whose loan to end, at the start of the next turn. The garbage
        # collector can run in the middle of a step, so it only leaves these notes.
        self.abandoned: deque[tuple[Track, Loan | None]] = deque()
        self.repeat: Repeat | None = None  # of the last step, until the engine is used again
        self._engine: Engine | None = engine
        self._residency: Residency | None = Residency(engine, store, drafter)

    def engine(self) -> Engine:
        """Call with the lock held."""
        self.repeat = None
        if self._engine is None or self._residency is None:
            raise UsageError("the model is closed")
        if self._residency.is_asleep:
            raise UsageError("the model is asleep: call wake() first")
        if self._engine.holdings.torn:
            self._engine.holdings.mend()
        if self.abandoned:
            self.collect()
        return self._engine

    @contextmanager
    def turn(self) -> Iterator[Engine]:
        with self.lock:
            engine = self.engine()
            with engine.backend.active:
                yield engine

    @contextmanager
    def residency(self, even_asleep: bool = False) -> Iterator[Residency]:
        """A turn, for the weights and the memory."""
        with self.lock:
            residency = self._residency
            if not (even_asleep and residency and residency.is_asleep):
                self.engine()
            assert residency is not None
            with residency.backend.active:
                yield residency

    def collect(self) -> None:
        """Call with the lock held."""
        self.repeat = None
        while self.abandoned and (engine := self._engine):
            track, loan = self.abandoned[0]
            if loan is None:
                engine.holdings.close(track)
            elif loan is track.loan:
                with engine.backend.active:
                    engine.recall(track)
            self.abandoned.popleft()

    def close(self) -> None:
        with self.lock:
            engine, self._engine = self._engine, None
            self._residency = self.drafter = self.repeat = None
            self.abandoned.clear()
            if engine is not None:
                engine.outputs.clear()
                engine.backend.finish()
