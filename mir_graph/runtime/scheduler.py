"""Chooses what each step of `generate` runs: every answer's next token, then prompts up to the
size of a launch. A job is admitted when its prompt fits, and set aside if the pool runs short."""

from collections import deque

from mir_graph.errors import PoolExhaustedError, UsageError
from mir_graph.nn.limits import PAGE_SLOTS, pages_for
from mir_graph.runtime.engine import FEED_BACK, Engine
from mir_graph.runtime.handle import EngineHandle
from mir_graph.runtime.jobs import Job
from mir_graph.runtime.queued import Due, Step
from mir_graph.runtime.sequence import check_usable
from mir_graph.runtime.spans import span_end
from mir_graph.runtime.speculation import Speculation
from mir_graph.runtime.track import Loan, Track

# A token costs a launch that is full of prompts more than it costs a batch of answers. So of more
# answers than this, only the oldest go before prompts: one for each job that lacks a seat.
_FEW_ANSWERS = 16


class Scheduler:
    """Call it during a turn of `handle`, but for `abandon`."""

    def __init__(self, handle: EngineHandle, jobs: list[Job], top: int) -> None:
        self._handle, self._top, self._jobs = handle, top, len(jobs)
        self._waiting, self._speculation = deque(jobs), Speculation(len(jobs), top)
        self._running: dict[Job, Track] = {}  # from the oldest
        self._latest: dict[int, Job] = {}  # the sample of each prompt that started last

    def launch(self, engine: Engine, queued: Step | None) -> Step | None:
        """Queues the next step, if there is one that need not wait for the one that is `queued`."""
        if drafter := self._handle.drafter:
            speculation, running = self._speculation, self._running
            has_seat = self._waiting and len(running) < engine.limits.max_batch
            drafts = {} if has_seat else speculation.choose(engine, drafter, running, queued)
            if queued and bool(queued.drafts) != bool(drafts):
                return None  # between plain steps and rounds, the host has to know every length
            round_ = (
                speculation.launch(engine, drafter, running, drafts, queued) if drafts else None
            )
            if round_ or (drafts and queued):
                return round_
        admitting = True
        while (step := self._plan(engine, admitting)).feeds:
            lease = engine.outputs.lease(min(self._jobs, engine.limits.max_batch))
            try:
                engine.run(step.feeds, step.total, False, lease)
            except PoolExhaustedError:
                if queued:
                    return None
                if len(self._running) == 1:
                    raise
                self._waiting.appendleft(job := next(reversed(self._running)))
                engine.holdings.set_aside(self._running.pop(job), job.kept)
                admitting = False
                continue
            step.results.append((lease, len(step.feeds)))
            if self._top and step.due:
                rows = range(len(step.feeds))
                step.top = engine.readout(self._top).launch(lease.buffers["logits"], rows)
            return step
        return None

    def _plan(self, engine: Engine, admitting: bool) -> Step:
        step, most = Step(), engine.limits.max_batch
        answering: list[tuple[Job, Track]] = []
        behind: list[tuple[Job, Track]] = []
        for job, track in self._running.items():
            if track.loan is not job.loan:
                self._borrow(engine, job, track)
            if len(track.tokens) - track.computed > 1:
                behind.append((job, track))
            elif track.computed < job.last_position and len(answering) < most:
                answering.append((job, track))
        first = len(answering)
        if first > _FEW_ANSWERS:
            unseated = first + len(behind) + len(self._waiting) - most
            first = min(first, max(0, unseated))
        _add_answers(step, answering[:first])
        step.kept_seats = len(answering) - first
        for job, track in behind:
            if _has_room(engine, step):
                self._resume(engine, job, track)
                _add_chunk(engine, step, job, track)
        if admitting and self._waiting and _has_room(engine, step):
            self._admit(engine, step)
        room = max(0, engine.limits.max_step_tokens - step.total)
        _add_answers(step, answering[first : first + room])
        return step

    def _admit(self, engine: Engine, step: Step) -> None:
        """A job whose prefix another is computing in this step waits for the next, to share it."""
        holdings, waiting = engine.holdings, self._waiting
        promised = sum(_pages_wanted(job, track) for job, track in self._running.items())
        passed_over = 0
        while passed_over < min(len(waiting), engine.limits.max_batch) and _has_room(engine, step):
            job = waiting[passed_over]
            if job.done:
                del waiting[passed_over]
                continue
            if job.track is None:
                if self._running and job.sequence is None and not holdings.rows.available:
                    return
                if not self._open(engine, job):
                    passed_over += 1
                    continue
            track = job.track
            assert track is not None
            if job.loan is None or track.loan is not job.loan:
                self._borrow(engine, job, track)
            reused = self._resume(engine, job, track)
            wanted = _pages_wanted(job, track)
            if self._running and promised + wanted > holdings.pages.pool.available:
                holdings.set_aside(track, job.kept)
                return
            if reused is not None and holdings.next_prefix(track) in step.begun:
                holdings.set_aside(track)
                passed_over += 1
                continue
            self._running[job], self._latest[job.index] = track, job
            del waiting[passed_over]
            promised += wanted
            if reused and not job.produced:
                self._handle.counts["reused_tokens"] += reused
            _add_chunk(engine, step, job, track)

    def _open(self, engine: Engine, job: Job) -> bool:
        """Gives a job its track, unless another sample is still running their prompt."""
        if job.sequence is not None:
            job.track = check_usable(job.sequence, self._handle, "generate")
            if job.sampling is not None:
                job.track.choice.set_sampling(job.sampling)
            return True
        sibling = self._latest.get(job.index)
        parent = self._running.get(sibling) if sibling else None
        shared = len(job.prompt_after(0, None)) - 1
        if parent and parent.computed < shared:
            return False
        job.track = track = Track()
        engine.open(track, parent)
        engine.holdings.truncate(track, shared if parent else 0)
        if job.sampling is not None:
            track.choice.set_sampling(job.sampling)
        return True

    def _borrow(self, engine: Engine, job: Job, track: Track) -> None:
        """Starts a job, or goes on with it, from wherever its sequence is now."""
        if job.sequence is not None:
            check_usable(job.sequence, self._handle, "generate")
        engine.recall(track)
        length, answered = len(track.tokens), track.next_token
        next_token = engine.holdings.read_next_token(track)
        if job.produced and next_token is None:
            raise UsageError(
                f"the sequence of prompt {job.index} was truncated while its stream was paused, "
                "so there is no token to go on from: call generate again, with ids to feed"
            )
        if job.produced and next_token is not None:
            fed = [next_token]
        elif job.sequence is None:
            fed = job.prompt_after(0, None)[length:]
        else:
            fed = job.prompt_after(length, answered)
            job.kept = length
        position, most = length + len(fed), engine.limits.max_context
        if position > most:
            raise UsageError(f"the sequence of prompt {job.index} has reached max_context, {most}")
        job.position = position
        job.last_position = min(position + job.max_tokens - job.produced - 1, most)
        job.loan = track.loan = Loan(length, next_token)
        track.next_token = None
        track.tokens += fed
        if not job.produced:
            track.choice.end_prompt(position)
        if job.produced < job.min_tokens:
            track.choice.ban(job.banned, until=position + job.min_tokens - job.produced)
        if job.grammar:
            job.guide = job.guide or job.grammar.start()
            track.choice.guide(job.guide.bitmask().tobytes())

    def _resume(self, engine: Engine, job: Job, track: Track) -> int | None:
        """The tokens that the prefix cache gave a job that had no state."""
        if track.computed:
            return None
        job.junction = engine.resume(track, len(track.tokens) - 1)
        return track.computed

    def sample_again(self, engine: Engine, step: Step) -> None:
        """Brings the latest step up to the masks and settings that changed since it was queued."""
        stale = [
            due
            for due in step.due
            if due.version != due.track.choice.version
            and due.loan is due.track.loan
            and due.position == due.track.computed
            and not step.drafts
        ]
        if stale:
            logits = step.results[0][0].buffers["logits"]
            lease = engine.sampler.again(logits, {due.track: due.row for due in stale})
            step.results.append((lease, len(stale)))
            for result, due in enumerate(stale, len(step.feeds)):
                due.version, due.result = due.track.choice.version, result

    def finish(self, job: Job) -> None:
        """Has the next turn free what a job holds. The garbage collector may call this."""
        track, loan, job.done = job.track, job.loan, True
        if track and (loan or not job.sequence):
            self._handle.abandoned.append((track, loan if job.sequence else None))
        self._running.pop(job, None)
        job.track = job.loan = job.guide = None

    def abandon(self) -> None:
        for job in (*self._running, *self._waiting):
            self.finish(job)


def _has_room(engine: Engine, step: Step) -> bool:
    limits = engine.limits
    seats = len(step.feeds) + step.kept_seats
    return seats < limits.max_batch and step.total < limits.max_step_tokens


def _add_answers(step: Step, answering: list[tuple[Job, Track]]) -> None:
    feeds, due = step.feeds, step.due
    for row, (job, track) in enumerate(answering, len(feeds)):
        past = track.computed
        feeds.append((track, past, track.tokens[past:] or FEED_BACK))
        due.append(Due(job, track, job.loan, past + 1, track.choice.version, row, row))
    step.total += len(answering)


def _pages_wanted(job: Job, track: Track) -> int:
    """For the tokens that a job has, and for a page of new ones."""
    length = min(len(track.tokens) + PAGE_SLOTS, job.last_position)
    is_copied = track.computed % PAGE_SLOTS > 0 and not track.writable
    return pages_for(length) - pages_for(track.computed) + is_copied


def _add_chunk(engine: Engine, step: Step, job: Job, track: Track) -> None:
    past, row = track.computed, len(step.feeds)
    end = min(len(track.tokens), past + engine.limits.max_step_tokens - step.total)
    if past < job.junction < end:
        end = job.junction
    end = span_end(track.tokens, end)  # even if the step then takes a second launch
    step.feeds.append((track, past, track.tokens[past:end]))
    step.total += end - past
    if prefix := engine.holdings.next_prefix(track):
        step.begun.add(prefix)
    if end == len(track.tokens):
        step.due.append(Due(job, track, job.loan, end, track.choice.version, row, row))
