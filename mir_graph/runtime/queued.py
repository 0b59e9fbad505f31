"""What `generate` has queued, and not yet read."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from mir_graph.runtime.jobs import Job
from mir_graph.runtime.outputs import OutputLease
from mir_graph.runtime.track import Feed, Loan, Track


@dataclass(slots=True)
class Due:
    """A token that a queued step samples. It counts only while the loan and the choice hold."""

    job: Job
    track: Track
    loan: Loan | None
    position: int
    version: int  # of the track's choice
    row: int  # in the step's outputs
    result: int  # among its tokens, followed by those that were sampled again


@dataclass(slots=True)
class Step:
    feeds: list[Feed] = field(default_factory=list)
    due: list[Due] = field(default_factory=list)
    total: int = 0
    kept_seats: int = 0  # for the answers that get what room the prompts leave
    begun: set[Hashable] = field(default_factory=set)  # the first new prefix of each prompt
    results: list[tuple[OutputLease, int]] = field(default_factory=list)  # and the rows of each
    top: OutputLease | None = None
    # For a round of speculation: the drafts that follow each token that is due.
    drafts: dict[Job, int] = field(default_factory=dict)
