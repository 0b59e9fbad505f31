"""Keeps each sequence's settings and masks on the device, and runs the sampler apart from a
step: again under new ones, or over drafts."""

from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache

import numpy as np

from mir_graph.backends.base import Backend, Buffer, Event
from mir_graph.backends.instance import Instance
from mir_graph.graph.graph import Graph
from mir_graph.nn.limits import Limits
from mir_graph.nn.shell import SAMPLER_STAGES, SKIPS_SAMPLER, accepting_graph, sampler_graph
from mir_graph.planner.plan import Plan, make_plan
from mir_graph.runtime.masks import MaskTable
from mir_graph.runtime.outputs import OutputLease, OutputPool
from mir_graph.runtime.step_inputs import Batch, Provider, RowTable
from mir_graph.runtime.track import Track

_LATE_BYTES = 128 << 10  # of new masks, which would delay a step by more than a second launch


@cache
def _switches(stages: int) -> tuple[str, ...]:
    return tuple(name for bit, name in enumerate(SAMPLER_STAGES) if stages & (1 << bit))


class Sampler(Provider):
    switches = (*SAMPLER_STAGES, SKIPS_SAMPLER)

    def __init__(
        self,
        backend: Backend,
        limits: Limits,
        step: Plan,
        buffers: Mapping[str, Buffer],
        eager: bool,
    ) -> None:
        self._backend, self._limits = backend, limits
        self._vocab, self._options = step.tensors["logits"].width, step.options
        self._buffers, self._eager = buffers, eager
        settings, offsets = (RowTable(backend, buffers[name]) for name in ("settings", "offsets"))
        self.masks = MaskTable(backend, buffers["allowed"])
        self._tables = settings, self.masks, offsets
        self._alone: tuple[Instance, OutputPool] | None = None
        self._accepting: tuple[Instance, OutputPool] | None = None
        self._rounds = backend.allocate((limits.max_batch, 3), "int32")  # see ops/drafts.py
        self._rounds_held: list[int] = []
        self._checked_tokens = 0
        self._before_step = backend.event()

    def prepare(self, batch: Batch) -> None:
        stages = 0
        for track, _, _ in batch.feeds:
            choice = track.choice
            if choice.sent != choice.version:
                tracks = [track for track, _, _ in batch.feeds]
                if batch.may_sample_later and self._has_many_new_masks(tracks):
                    self._before_step.record()
                    batch.samples_later = True
                    break
                self._send(tracks)
            stages |= choice.stages
        if batch.samples_later:
            batch.switches += (SKIPS_SAMPLER,)
        elif stages:
            batch.switches += _switches(stages)

    def _has_many_new_masks(self, tracks: Sequence[Track]) -> bool:
        size = 0
        for track in tracks:
            choice = track.choice
            if choice.mask is not None and choice.sent != choice.version:
                size += len(choice.mask)
                if size >= _LATE_BYTES:
                    return True
        return False

    def _send(self, tracks: Sequence[Track], after: Event | None = None) -> None:
        changed = [track for track in tracks if track.choice.sent != track.choice.version]
        settings, allowed, offsets = self._tables
        for track in changed:
            choice = track.choice
            if choice.mask is not None:
                allowed.update(track.row, choice.mask)
            if not choice.settings_sent:
                own_settings, own_offsets = choice.rows(self._vocab)
                settings.update(track.row, own_settings)
                if own_offsets is not None:
                    offsets.update(track.row, own_offsets)
        for table in self._tables:
            table.send(after)
        for track in changed:
            track.choice.settings_sent, track.choice.sent = True, track.choice.version

    def follow(self, batch: Batch, outputs: Mapping[str, Buffer]) -> None:
        """Sends the masks of a launch while it runs, and then draws its tokens."""
        rows = {track: row for row, (track, _, _) in enumerate(batch.feeds)}
        drawn = {name: outputs[name] for name in ("sampled", "log_probs", "sampled_log_probs")}
        self._sample_rows(outputs["logits"], rows, drawn, self._before_step)
        self.masks.mirror()

    def again(self, logits: Buffer, rows: Mapping[Track, int]) -> OutputLease:
        """Samples each track's next token anew, from its row of the logits of its latest step.

        So a step can be queued before the masks for it are known.
        """
        lease = self._apart()[1].lease(len(rows))
        self._sample_rows(logits, rows, lease.buffers)
        lease.ready.record()
        return lease

    def _apart(self) -> tuple[Instance, OutputPool]:
        self._alone = self._alone or self._planned(sampler_graph)
        return self._alone

    def _sample_rows(
        self,
        logits: Buffer,
        rows: Mapping[Track, int],
        drawn: Mapping[str, Buffer],
        after: Event | None = None,
    ) -> None:
        # Its tables are zeroed in stream order as it is made, which no write may overtake.
        after = after if self._alone else None
        instance, _ = self._apart()
        self._send(list(rows), after)
        picks = {
            "logit_rows": list(rows.values()),
            "state_rows": [track.row for track in rows],
            "lengths": [track.computed for track in rows],
        }
        for name, column in picks.items():
            target = instance.bindings.buffers[name].rows(0, len(rows))
            self._backend.write_rows(target, [array("i", column).tobytes()], after)
        sizes = {"sequences": len(rows), "outputs": logits.shape[0]}
        _sample(instance, drawn, logits, rows, sizes)

    def release_outputs(self) -> None:
        for instance, outputs in filter(None, (self._alone, self._accepting)):
            outputs.release(instance, "logits")

    def relay(self, track: Track, length: int, last: int = 0, following: int = 0) -> None:
        """Sets a track's row of the relay."""
        row = self._buffers["relay"].rows(track.row, track.row + 1)
        self._backend.write(row, np.array([length, last, following], np.int32))

    def set_rounds(self, drafts: Mapping[Track, int]) -> None:
        """Says how many drafts each sequence of the next check has."""
        words: list[int] = []
        self._checked_tokens = 0
        for track, count in drafts.items():
            words += track.row, self._checked_tokens, count
            self._checked_tokens += 1 + count
        if words != self._rounds_held:
            self._rounds_held = []
            self._backend.write(self._rounds.rows(0, len(drafts)), np.array(words, np.int32))
            self._rounds_held = words

    def accept(self, logits: Buffer, tracks: Collection[Track]) -> OutputLease:
        """Samples at every position of the step that just fed those drafts, and counts them."""
        instance, outputs = self._accepting = self._accepting or self._planned(accepting_graph)
        sizes = {"sequences": len(tracks), "tokens": self._checked_tokens}
        lease = outputs.lease(self._limits.checked_tokens)
        _sample(instance, lease.buffers, logits, tracks, sizes)
        lease.ready.record()
        return lease

    def instance_of(self, graph: Graph) -> Instance:
        """A graph that works on the model's tables."""
        plan = make_plan(graph, self._backend.device, self._options)
        instance = Instance(self._backend, plan, self._eager)
        tables = {**self._buffers, "rounds": self._rounds}
        instance.bindings.update({n: b for n, b in tables.items() if n in plan.tensors})
        return instance

    def _planned(self, build: Callable[[Limits, int], Graph]) -> tuple[Instance, OutputPool]:
        instance = self.instance_of(build(self._limits, self._vocab))
        for name in instance.bindings.unbound & {"logit_rows", "state_rows", "lengths"}:
            instance.allocate(name)
        return instance, OutputPool(self._backend, instance.plan)


def _sample(
    instance: Instance,
    outputs: Mapping[str, Buffer],
    logits: Buffer,
    tracks: Collection[Track],
    sizes: Mapping[str, int],
) -> None:
    on = {name for track in tracks for name in _switches(track.choice.stages)}
    switches = {name: int(name in on) for name in SAMPLER_STAGES}
    instance.bindings.update({**sizes, **switches, "logits": logits, **outputs})
    instance.launch()
