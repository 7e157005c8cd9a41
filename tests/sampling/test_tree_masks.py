"""Each node of a draft tree gets the mask that plain decoding from a fresh constraint has there."""

import random
import string

import numpy as np
import pytest

from sluice.engine import tree_masks
from sluice.engine.masking import fill_masks
from sluice.engine.request import Request
from sluice.engine.tree_masks import MaskedTree, fill_tree_masks
from sluice.errors import InputError
from sluice.kernels.backend import NO_TOKEN
from sluice.sampling.grammar import Constraint, GrammarVocabulary, Preamble
from sluice.sampling.masks import ALLOW_ALL, mask_words
from sluice.sampling.options import resolve_sampling
from sluice.sampling.schemas import check_form

CONTROLS = ["<stop>", "<end>", "<think>", "<call>"]
WORDS = ["\n\n", "</", "think>", "</think>", '{"', '":', '",', "ab", "ba", "12", "name", "null"]
TOKENS = [*CONTROLS, *WORDS, *string.ascii_lowercase, *string.digits, *'\n {}[]()<>/":,-']
STOPS, OPENER, CALL = frozenset({0, 1}), 2, 3
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "ab": {"type": ["integer", "null"]}},
    "required": ["name", "ab"],
    "additionalProperties": False,
}
FORMS = {
    "schema": {"json_schema": SCHEMA},
    "regex": {"regex": r"(ab|ba|a\d){1,5}"},
    "nesting": {"grammar": 'root ::= "(" root ")" | "[" root "]" | "x"'},
    "named tokens": {"grammar": f'start: (<[{CALL}]> /[ab]+/ | "12")+'},
    "counted tokens": {"grammar": 'start: word "," word\nword[max_tokens=3]: /[abc]+/'},
}
PREAMBLES = {"none": None, "begun": Preamble(b"</think>"), "optional": Preamble(b"</think>", OPENER)}
FAVOURED = [*STOPS, OPENER, *map(TOKENS.index, ["\n", "\n\n", "</", "think>", "</think>", '"'])]


def encode(text):
    ids = []
    while fits := [token for token in TOKENS[len(CONTROLS) :] if text.startswith(token)]:
        ids.append(TOKENS.index(max(fits, key=len)))
        text = text[len(TOKENS[ids[-1]]) :]
    return ids


VOCABULARY = GrammarVocabulary([token.encode() for token in TOKENS], range(len(CONTROLS)), STOPS, encode)


def new_request(form, preamble=None):
    constraint = Constraint(VOCABULARY, [check_form(form)], preamble)
    return Request([4], resolve_sampling({}, {}, len(TOKENS)), 99, STOPS, constraint=constraint)


def new_masks(rows):
    return np.full((rows, mask_words(len(TOKENS))), 5, np.int32)


def plain_mask(request, answer):
    masks, failures = new_masks(1), {}
    fill_masks(masks, {0: (request, answer)}, len(TOKENS), failures)
    assert not failures
    return masks[0]


def fresh_mask(form, preamble, answer):
    request = new_request(form, preamble)
    return [plain_mask(request, answer[:length]) for length in range(len(answer) + 1)][-1]


def allowed_by(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")[: len(TOKENS)]).tolist()


def draw(rng, mask):
    allowed = allowed_by(mask)
    favoured = [token for token in FAVOURED if token in allowed]
    return rng.choice(favoured if favoured and rng.random() < 0.5 else allowed)


def grow(rng, form, preamble, answer, size):
    """Tokens, parents, and for each node its answer and mask, or None if it cannot be reached."""
    tokens, parents, nodes = answer[-1:], [-1], [(answer, fresh_mask(form, preamble, answer))]
    for _ in range(size):
        parent = rng.choice([len(tokens) - 1, rng.randrange(len(tokens)), 0])
        above = nodes[parent]
        token = draw(rng, above[1]) if above and rng.random() < 0.85 else rng.randrange(len(TOKENS))
        if (parent, token) not in zip(parents, tokens, strict=True):
            reached = above and token in allowed_by(above[1]) and token not in STOPS
            path = [*above[0], token] if reached else None
            tokens.append(token)
            parents.append(parent)
            nodes.append(path and (path, fresh_mask(form, preamble, path)))
    return tokens, parents, nodes


def fill(trees, rows):
    masks, failures = new_masks(rows), {}
    fill_tree_masks(masks, trees, failures)
    return masks, failures


@pytest.mark.parametrize(("preamble", "slow"), [("none", 0), ("begun", 9), ("optional", 0)])
def test_random_trees_of_several_requests_between_plain_steps(monkeypatch, preamble, slow):
    monkeypatch.setattr(tree_masks, "SLOW_MASK_SECONDS", slow)
    rng, preamble, forms = random.Random(preamble), PREAMBLES[preamble], list(FORMS.values())
    requests, answers, reached = [None] * len(forms), [None] * len(forms), 0
    for _ in range(12):
        trees, grown, rows = [], [], 1
        for at, form in enumerate(forms):
            while answers[at] is None or answers[at][-1] in STOPS:
                requests[at] = new_request(form, preamble)
                answers[at] = [draw(rng, plain_mask(requests[at], []))]
            tokens, parents, nodes = grow(rng, form, preamble, answers[at], rng.randrange(24))
            trees.append(MaskedTree(requests[at], answers[at], rows, tokens, parents))
            grown.append(nodes)
            rows += len(tokens)

        masks, failures = fill(trees, rows + 1)
        expected = np.full_like(masks, ALLOW_ALL)
        for at, (tree, nodes) in enumerate(zip(trees, grown, strict=True)):
            for index, node in enumerate(nodes):
                expected[tree.first_row + index] = node[1] if node else ALLOW_ALL
            reached += sum(map(bool, nodes))
            answer, mask = rng.choice([node for node in nodes if node])
            if rng.random() < 0.3:
                assert (plain_mask(tree.request, answer) == mask).all()
            answers[at] = [*answer, draw(rng, mask)]
        assert not failures and (masks == expected).all()
    assert reached > 200


def test_requests_without_a_grammar_or_a_future_get_no_work():
    ended, stopped, idle, padded = (new_request({"regex": "a+"}) for _ in range(4))
    ended.end("cancelled")
    (a,) = encode("a")
    trees = [
        MaskedTree(ended, [a], 0, [a, a], [-1, 0]),
        MaskedTree(stopped, [a, 0], 2, [0, a], [-1, 0]),
        MaskedTree(idle, [a, NO_TOKEN], 4, [NO_TOKEN, a], [-1, 0]),
        MaskedTree(padded, [a], 6, [a, NO_TOKEN, 1 << 20], [-1, 0, 0]),
    ]
    masks, failures = fill(trees, 9)
    assert not failures and np.flatnonzero((masks != ALLOW_ALL).any(1)).tolist() == [6]


class Panic(BaseException):
    pass


@pytest.mark.parametrize("fault", ["refusal", "panic in a token", "panic in a mask"])
def test_a_fault_stays_in_its_row(monkeypatch, fault):
    form = {"regex": "[a-d][0-9][a-d]+"}
    request, (a, one, two, b) = new_request(form), [TOKENS.index(token) for token in "a12b"]
    push, compute = Constraint.push, tree_masks.compute_masks

    def faulty_push(constraint, token):
        if token == one and fault == "panic in a token":
            raise Panic
        push(constraint, CALL if token == one and fault == "refusal" else token)

    def faulty_compute(constraints, masks):
        if 2 in constraints and fault == "panic in a mask":
            raise Panic
        compute(constraints, masks)

    with monkeypatch.context() as patch:
        patch.setattr(tree_masks, "SLOW_MASK_SECONDS", 0)
        patch.setattr(Constraint, "push", faulty_push)
        patch.setattr(tree_masks, "compute_masks", faulty_compute)
        masks, failures = fill([MaskedTree(request, [a], 0, [a, two, one, b, b], [-1, 0, 0, 2, 1])], 5)
    assert list(failures) == [2] and isinstance(failures[2], InputError if fault == "refusal" else Panic)
    assert (masks[[2, 3]] == ALLOW_ALL).all()
    for row, answer in {0: [a], 1: [a, two], 4: [a, two, b]}.items():
        assert (masks[row] == fresh_mask(form, None, answer)).all()
    assert (plain_mask(request, [a, one]) == fresh_mask(form, None, [a, one])).all()


def test_an_answer_that_has_left_its_grammar_fails_at_the_root_alone():
    broken, sound = (new_request({"regex": "[a-c]+"}) for _ in range(2))
    a, z = encode("az")
    trees = [MaskedTree(broken, [z], 0, [z, a], [-1, 0]), MaskedTree(sound, [a], 2, [a, a], [-1, 0])]
    masks, failures = fill(trees, 4)
    assert list(failures) == [0] and "mid-answer" in str(failures[0])
    assert (masks[:2] == ALLOW_ALL).all() and a in allowed_by(masks[3]) and z not in allowed_by(masks[3])
