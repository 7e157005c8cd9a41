"""Where a text may be cut: between sentences and, in long ones, at the best place in every few tokens."""

import unicodedata

import numpy as np

CELL = 32  # tokens; every so many hold a cut, unless they are all one character

# What a character is.
OTHER, SPACE, NEWLINE, STOP, WIDE_STOP, CLOSER, ATTACHED, JOINER, FLAG_HALF = range(9)
# How good a cut before a character is.
NEVER, CHARACTER, WORD, LINE, SENTENCE = range(5)

_KINDS = {
    **dict.fromkeys("\n\r\u2028\u2029", NEWLINE),
    **dict.fromkeys(".!?\u061f\u0964", STOP),
    **dict.fromkeys("\u3002\uff01\uff1f", WIDE_STOP),
    **dict.fromkeys("\"')\u2019\u201d\u300d\u300f\uff09", CLOSER),
    **dict.fromkeys("\u00a0\u2007\u202f", OTHER),  # spaces that must not break
    "\u200d": JOINER,
}
_FLAG_HALVES = range(0x1F1E6, 0x1F200)
_ATTACHED = (range(0x1160, 0x1200), range(0x1F3FB, 0x1F400), range(0xE0020, 0xE0080))  # jamo, tones, tags


def segment(text: str, starts: np.ndarray) -> np.ndarray:
    """The characters at which segments start, 0 first, for a text whose tokens start at `starts`.

    Whitespace goes with the segment after it, so that a line keeps its indentation.
    """
    grades = _grades(text, starts)
    places = np.flatnonzero(grades)
    grades = grades[places]
    cells = np.searchsorted(starts, places) // CELL
    best = np.zeros(len(starts) // CELL + 1, np.int64)
    np.maximum.at(best, cells, grades.astype(np.int64) * len(text) + places)
    return np.unique(np.concatenate([[0], best % len(text), places[grades == SENTENCE]]))


def _grades(text: str, starts: np.ndarray) -> np.ndarray:
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    kinds = _kinds(codes)
    blank = (kinds == SPACE) | (kinds == NEWLINE)
    grades = np.zeros(len(text), np.uint8)

    at = starts[(starts > 0) & (starts < len(text))]
    before, after = kinds[at - 1], kinds[at]
    joined = (after == ATTACHED) | (after == JOINER) | (before == JOINER)
    joined |= (before == after) & (after == FLAG_HALF) | (codes[at - 1] == ord("\r")) & (after == NEWLINE)
    grades[at[~joined]] = CHARACTER

    ended = kinds == WIDE_STOP
    ended[1:] |= ended[:-1] & (kinds[1:] == CLOSER)
    grades[1:][ended[:-1] & (kinds[1:] == OTHER)] = SENTENCE

    gaps = np.flatnonzero(blank[1:] & ~blank[:-1]) + 1
    breaks = np.flatnonzero(codes == ord("\n"))
    lines = np.bincount(np.searchsorted(gaps, breaks, "right"), minlength=len(gaps) + 1)[1:]
    last = kinds[np.where(kinds[gaps - 1] == CLOSER, np.maximum(gaps - 2, 0), gaps - 1)]
    stopped = (last == STOP) | (last == WIDE_STOP)
    grades[gaps] = np.select([stopped | (lines > 1), lines > 0], [SENTENCE, LINE], WORD)
    return grades


def _kinds(codes: np.ndarray) -> np.ndarray:
    table = np.zeros(int(codes.max()) + 1, np.uint8)
    table[codes] = True
    present = np.flatnonzero(table)
    table[present] = [_kind(code) for code in present.tolist()]
    return table[codes]


def _kind(code: int) -> int:
    character = chr(code)
    if character in _KINDS:
        return _KINDS[character]
    if character.isspace():
        return SPACE
    if unicodedata.category(character)[0] == "M" or any(code in codes for codes in _ATTACHED):
        return ATTACHED
    return FLAG_HALF if code in _FLAG_HALVES else OTHER
