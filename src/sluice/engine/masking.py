"""The masks of one step, made on the hand-off's worker from each request's grammar and token filter."""

import numpy as np

from sluice.engine.request import Request
from sluice.kernels.backend import NO_TOKEN
from sluice.sampling.grammar import compute_masks
from sluice.sampling.masks import ALLOW_ALL, pack_mask


def fill_masks(
    masks: np.ndarray,
    answers: dict[int, tuple[Request, list[int]]],
    vocabulary: int,
    failures: dict[Request, BaseException],
) -> None:
    """`answers` has, by row, a request and its tokens so far. What goes wrong for one joins `failures`."""
    masks[:] = ALLOW_ALL
    going = {
        row: (request, answer)
        for row, (request, answer) in answers.items()
        if not (answer and (answer[-1] == NO_TOKEN or answer[-1] in request.stop_ids))
    }
    constraints = {row: request.constraint for row, (request, _) in going.items() if request.constraint}
    try:
        for row, constraint in constraints.items():
            constraint.advance(going[row][1])
        compute_masks(constraints, masks)
    except BaseException as error:  # the job must not raise, and a panic in llguidance is no Exception
        failures.update({going[row][0]: error for row in constraints})
    for row, (request, answer) in going.items():
        try:
            if request.constraint:
                request.constraint.finish_mask(masks[row])
            if request.token_filter and (allowed := request.token_filter(answer)) is not None:
                masks[row] &= pack_mask(allowed, vocabulary)
        except BaseException as error:
            failures[request] = error
