"""Chooses the snapshot positions in a prompt, for a model that cannot resume after just any token."""

from sluice.kernels.step import PAGE_TOKENS
from sluice.runtime.request import DueSnapshot, Request

# A snapshot of recurrent state ends a prompt chunk, so it costs a step and has to save more tokens than that.
MIN_TURN_GAIN = 9  # The step after it is a few tokens, and costs about as much as decoding one.
MIN_SHARED_GAIN = 256  # The step after it is a second prompt chunk.

# The end of a long text is taken for a question about it, which the next prompt may replace.
MIN_DOCUMENT_TOKENS = 768
MIN_QUESTION_TOKENS, MAX_QUESTION_TOKENS = 128, 1024
QUESTION_SHARE = 8  # Within those limits, the question is one part in this many.


def plan_snapshots(request: Request, branch_point: int) -> list[DueSnapshot]:
    """`branch_point` is where the prompt first differs from that of another conversation."""
    shared, turns = {request.snapshot_positions.opening, branch_point}, turn_points(request)
    previous, due = request.state.kv.length, []
    start = max(previous, *shared)
    if question := max(_before_question(request, start), _after_images(request, start)):
        # A conversation that is under way keeps its slots for its own next turn.
        (shared if previous <= request.snapshot_positions.opening else turns).add(question)
    for position in sorted({*shared, *turns}):
        is_shared = position in shared and position - previous >= MIN_SHARED_GAIN
        if is_shared or (position in turns and position - previous >= MIN_TURN_GAIN):
            due.append(DueSnapshot(position, is_shared))
            previous = position
    return due


def turn_points(request: Request) -> set[int]:
    """Return where this conversation's next prompt may first differ from this one, or repeat it.

    A prompt's last token is always run, so a snapshot after it would not serve the same prompt again.
    """
    last = len(request.prompt) - 1
    return {last, *(min(position, last) for position in request.snapshot_positions.turns)}


def _after_images(request: Request, start: int) -> int:
    """Return where the last image ends if that is after `start`, or 0. Another question may follow it."""
    return request.images.end if request.images and start < request.images.end < len(request.prompt) else 0


def _before_question(request: Request, start: int) -> int:
    """Where the new text from `start` on is long, return a point before a question at its end, or 0."""
    length = len(request.prompt) - start
    if length < max(MIN_DOCUMENT_TOKENS, start):
        return 0
    question = min(max(length // QUESTION_SHARE, MIN_QUESTION_TOKENS), MAX_QUESTION_TOKENS)
    return (len(request.prompt) - question) // PAGE_TOKENS * PAGE_TOKENS
