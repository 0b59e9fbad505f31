"""Rounds of `generate` that check drafts: how many each sequence gets, and their launch.

A round starts from the lengths that the one before it left on the device, so it is queued before
the host has read those. The host only makes room for every draft to be accepted.
"""

from collections.abc import Mapping

from mir_graph.errors import PoolExhaustedError
from mir_graph.nn.limits import MOST_DRAFTS
from mir_graph.ops.step import RELAYED_NEXT, given_at
from mir_graph.runtime.drafters import Drafter
from mir_graph.runtime.engine import Engine
from mir_graph.runtime.jobs import Acceptance, Job
from mir_graph.runtime.queued import Due, Step
from mir_graph.runtime.track import Track

# Plain steps before drafts are tried again. A try costs about one step.
_FIRST_PAUSE, _PAUSE_GROWTH, _LONGEST_PAUSE = 16, 4, 256
_LEAST_GAIN = 1.02


def best_count(acceptance: Acceptance, costs: list[float]) -> int:
    """The drafts that give most tokens for their cost. One is enough to try out a mere hope."""
    best, best_rate, tokens, chance = 0, _LEAST_GAIN, 1.0, acceptance.chance
    for count, cost in enumerate(costs[1:] if acceptance.hits >= 1 else costs[1:2], 1):
        tokens += chance**count
        if tokens > best_rate * cost:
            best, best_rate = count, tokens / cost
    return best


class Speculation:
    def __init__(self, jobs: int, top: int) -> None:
        self._jobs, self._top = jobs, top
        self._pause, self._paused = _FIRST_PAUSE, 0
        self._costs: dict[int, list[float]] = {}

    def choose(
        self, engine: Engine, drafter: Drafter, running: Mapping[Job, Track], queued: Step | None
    ) -> dict[Job, int]:
        """The drafts of each job in the next round. It is empty if a plain step is better."""
        if self._paused:
            self._paused -= 1
            return {}
        limits, batch = engine.limits, len(running)
        if not 0 < batch <= min(limits.max_batch, limits.checked_tokens // 2):
            return {}
        for job, track in running.items():
            is_answering = track.computed >= max(1, len(track.tokens) - 1)
            # A grammar's next mask needs the token before it on the host.
            if job.grammar or track.loan is not job.loan or not is_answering:
                return {}
        if batch not in self._costs:
            self._costs[batch] = drafter.costs(batch)[: limits.checked_tokens // batch]
        wanted = {job: best_count(job.acceptance, self._costs[batch]) for job in running}
        if not any(wanted.values()):
            self._rest(running)
            return {}
        if any(job.acceptance.is_proven for job in running):
            self._pause = _FIRST_PAUSE
        drafts = {
            job: min(wanted[job], room)
            for job, track in running.items()
            if (room := job.last_position - _furthest(job, track, queued) - 1) >= 0
        }
        if not any(drafts.values()):
            return {}
        return dict(sorted(drafts.items(), key=lambda pair: -pair[1]))

    def _rest(self, running: Mapping[Job, Track]) -> None:
        self._paused = self._pause
        self._pause = min(_PAUSE_GROWTH * self._pause, _LONGEST_PAUSE)
        for job in running:
            job.acceptance.doubt()

    def launch(
        self,
        engine: Engine,
        drafter: Drafter,
        running: Mapping[Job, Track],
        drafts: dict[Job, int],
        queued: Step | None,
    ) -> Step | None:
        """Queues a round, unless a pool has no room for it."""
        step, batch, sampler = Step(drafts=drafts), engine.limits.max_batch, engine.sampler
        counts = {running[job]: count for job, count in drafts.items()}
        ends = {running[j]: _furthest(j, running[j], queued) + 1 + n for j, n in drafts.items()}
        codes = {
            track: [RELAYED_NEXT, *(given_at(number * batch + place) for number in range(count))]
            for place, (track, count) in enumerate(counts.items())
        }
        most = min(engine.limits.checked_tokens, (1 + MOST_DRAFTS) * min(self._jobs, batch))
        outputs = engine.outputs.lease(most)
        try:
            if queued is None:
                for track in running.values():
                    engine.holdings.read_tokens(track)
                    sampler.relay(track, track.computed, *track.tokens[-2:])
                drafter.begin(running.values())
            sampler.set_rounds(counts)
            drafter.propose(counts, ends)
            engine.run_relayed(codes, 0, ends, True, outputs.buffers)
        except PoolExhaustedError:
            self._rest(running)
            return None
        engine.stats.steps += 1
        for job, count in drafts.items():
            track, row = running[job], step.total
            step.due.append(Due(job, track, job.loan, 0, track.choice.version, row, row))
            step.total += 1 + count
        logits = outputs.buffers["logits"]
        step.results.append((sampler.accept(logits, counts), step.total))
        if self._top:
            step.top = engine.readout(self._top).launch(logits, range(step.total))
        return step


def _furthest(job: Job, track: Track, queued: Step | None) -> int:
    """The greatest length that a track can have once the queued step has run."""
    return track.computed + (queued.drafts.get(job, -1) + 1 if queued else 0)
