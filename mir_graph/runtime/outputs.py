"""A step's results, in pooled buffers that are reused only once nobody can read them."""

from collections import defaultdict

from mir_graph.backends.array import Array, Lease
from mir_graph.backends.base import Backend, Shape
from mir_graph.backends.instance import Instance
from mir_graph.errors import OutOfMemoryError, UsageError
from mir_graph.graph.expr import round_up
from mir_graph.graph.tensor import DType
from mir_graph.planner.plan import Plan

_IDLE_BYTES = 256 << 20  # beyond this, unused sets are freed when one of a new size is needed


class OutputSet:
    def __init__(self, backend: Backend, specs: dict[str, tuple[Shape, DType]]) -> None:
        self.buffers = backend.allocate_together(specs)
        self.ready = backend.event()
        self.read_elsewhere = False


class OutputLease(Lease):
    __slots__ = ("_backend", "_idle", "_set", "buffers", "ready")

    def __init__(self, backend: Backend, outputs: OutputSet, idle: list[OutputSet]) -> None:
        self._backend, self._set, self._idle = backend, outputs, idle
        self.buffers, self.ready = outputs.buffers, outputs.ready

    def array(self, name: str, rows: int) -> Array:
        return Array(self._backend, self.buffers[name].rows(0, rows), self.ready, self)

    def shared_with_another_stream(self) -> None:
        self._set.read_elsewhere = True

    def __del__(self) -> None:
        self._idle.append(self._set)


class OutputPool:
    """Buffers for a plan's outputs. All launches are on one stream, so a set can be reused while
    the launch that fills it is still queued."""

    def __init__(self, backend: Backend, plan: Plan) -> None:
        self._backend = backend
        self._specs = {name: spec for name, spec in plan.tensors.items() if spec.role == "output"}
        self._idle: dict[tuple[int, int], list[OutputSet]] = defaultdict(list)

    def lease(self, rows: int, hidden_rows: int = 0, most: int = 0) -> OutputLease:
        """A set with at least these rows, and no more than any `most`."""
        if rows > 1:
            rows = min(most, rounded_rows(rows)) if most else rounded_rows(rows)
        size = rows, hidden_rows and rounded_rows(hidden_rows)
        idle = self._idle[size]
        if not idle or idle[-1].read_elsewhere:
            with self._backend.active:
                if not (idle and self._backend.follow_others()):
                    return OutputLease(self._backend, self._new_set(*size), idle)
                idle[-1].read_elsewhere = False
        return OutputLease(self._backend, idle.pop(), idle)

    def _new_set(self, rows: int, hidden_rows: int) -> OutputSet:
        counts = {name: hidden_rows if name == "hidden" else rows for name in self._specs}
        specs = {
            name: ((counts[name], *(spec.dim(i) for i in range(1, len(spec.shape)))), spec.dtype)
            for name, spec in self._specs.items()
            if counts[name]
        }
        sets = (outputs for idle in self._idle.values() for outputs in idle)
        if sum(b.nbytes for outputs in sets for b in outputs.buffers.values()) > _IDLE_BYTES:
            self.clear()
        try:
            return OutputSet(self._backend, specs)
        except OutOfMemoryError:
            self.clear()
            return OutputSet(self._backend, specs)

    def release(self, instance: Instance, *inputs: str) -> None:
        """Frees the idle sets, and those that only `instance` holds, as outputs or as `inputs`."""
        instance.bindings.unbind([*self._specs, *inputs])
        self.clear()

    def clear(self) -> None:
        for idle in self._idle.values():
            idle.clear()


def rounded_rows(rows: int) -> int:
    """Few distinct sizes, so that a changing batch finds a set to reuse."""
    if rows <= 1:
        return rows
    return max(16, 1 << (rows - 1).bit_length()) if rows <= 256 else round_up(rows, 256)


class StepOutput:
    """The results of one step, in the order of its mapping. They stay valid while they are held."""

    __slots__ = ("_drawn", "_draws", "_hidden_rows", "_lease", "_logit_rows", "_sequences", "_top")

    def __init__(
        self,
        lease: OutputLease,
        sequences: int,
        logit_rows: int,
        hidden_rows: int,
        top: OutputLease | None = None,
        drawn: OutputLease | None = None,
    ) -> None:
        self._lease, self._top = lease, top
        self._drawn, self._draws = (drawn, logit_rows) if drawn else (lease, sequences)
        self._sequences, self._logit_rows, self._hidden_rows = sequences, logit_rows, hidden_rows

    @property
    def logits(self) -> Array:
        """float32 `[sequences, vocab]`, or a row for each token that `logits` asked for."""
        return self._lease.array("logits", self._logit_rows)

    @property
    def tokens(self) -> Array:
        """int32 `[sequences]`: the token sampled after each sequence's last."""
        return self._drawn.array("sampled", self._draws)

    @property
    def log_probs(self) -> Array:
        """float32 `[sequences]`: that token's log-probability, before any penalty or filter."""
        return self._drawn.array("log_probs", self._draws)

    @property
    def sampled_log_probs(self) -> Array:
        """float32 `[sequences]`: the same under the distribution that it was drawn from."""
        return self._drawn.array("sampled_log_probs", self._draws)

    @property
    def accepted(self) -> Array:
        """int32 `[sequences]`: how many of each one's drafts, from the first, the sampler drew.

        With `drafts=True`, `tokens` and their log-probabilities have a row for every token fed.
        """
        if self._drawn is self._lease:
            raise UsageError("this step checked no drafts: pass drafts=True to step")
        return self._drawn.array("accepted", self._sequences)

    @property
    def top_tokens(self) -> Array:
        """int32 `[sequences, top_log_probs]`: the model's likeliest next tokens, best first."""
        return self._top_array("tokens")

    @property
    def top_log_probs(self) -> Array:
        """float32 `[sequences, top_log_probs]`: theirs, before any penalty or filter."""
        return self._top_array("log_probs")

    def _top_array(self, name: str) -> Array:
        if self._top is None:
            raise UsageError("this step kept no likeliest tokens: pass top_log_probs to step")
        return self._top.array(name, self._sequences)

    @property
    def hidden(self) -> Array:
        """bf16 `[tokens, hidden_size]`: every position's state after the final norm."""
        if not self._hidden_rows:
            raise UsageError("this step kept no hidden states: pass hidden=True to step")
        return self._lease.array("hidden", self._hidden_rows)
