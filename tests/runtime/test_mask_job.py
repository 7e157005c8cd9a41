"""Each node of a draft tree gets the mask that plain decoding from a fresh constraint has there."""

import random
import string
import threading

import numpy as np
import pytest

from sluice.errors import InputError
from sluice.kernels.backend import NO_TOKEN
from sluice.runtime import mask_job
from sluice.runtime.mask_job import MaskedAnswer, MaskJob
from sluice.sampling import grammar
from sluice.sampling.constraint import Constraint, Preamble, compute_masks
from sluice.sampling.grammar import GrammarCompiler
from sluice.sampling.masks import ALLOW_ALL, open_masks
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
SPELLINGS = [token.encode() for token in TOKENS]
THINK = (b"<think>", b"</think>")
CLOSING = tuple(map(TOKENS.index, ["\n", "</", "think>"]))
PREAMBLES = {
    "none": None,
    "begun": Preamble(*THINK, True, SPELLINGS.__getitem__, may_stop=False),
    "optional": Preamble(*THINK, False, SPELLINGS.__getitem__, OPENER, budget=3, closing=CLOSING),
}
FAVOURED = [*STOPS, OPENER, *map(TOKENS.index, ["\n", "\n\n", "</", "think>", "</think>", '"'])]


def encode(text):
    ids = []
    while fits := [token for token in TOKENS[len(CONTROLS) :] if text.startswith(token)]:
        ids.append(TOKENS.index(max(fits, key=len)))
        text = text[len(TOKENS[ids[-1]]) :]
    return ids


GRAMMARS = GrammarCompiler(SPELLINGS, range(len(CONTROLS)), STOPS, encode)


def new_constraint(form, preamble=None):
    return Constraint(
        len(TOKENS), STOPS, form and GRAMMARS.compile([check_form(form)]), preamble, min_tokens=2
    )


def fill(constraint, answer, tokens=(), parents=()):
    """The first of `tokens` and `parents` are the root's."""
    tree = list(zip(tokens, parents, strict=True))[1:]
    # Another request comes first, and its rows must stay its own.
    other = MaskedAnswer(new_constraint({"regex": "x+"}), None, STOPS, [], [(TOKENS.index("x"), 0)])
    job = MaskJob([other, MaskedAnswer(constraint, None, STOPS, answer, tree)], len(TOKENS))
    job.run()
    assert allowed_by(job.masks[0]) == allowed_by(job.masks[1]) == encode("x")
    return job.masks[2:], {row - 2: error for row, error in job.failures.items()}


def plain_mask(constraint, answer):
    masks, failures = fill(constraint, answer)
    assert not failures
    return masks[0]


def fresh_mask(form, preamble, answer):
    constraint = new_constraint(form, preamble)
    return [plain_mask(constraint, answer[:length]) for length in range(len(answer) + 1)][-1]


def allowed_by(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")[: len(TOKENS)]).tolist()


def draw(rng, mask):
    allowed = allowed_by(mask)
    favoured = [token for token in FAVOURED if token in allowed]
    return rng.choice(favoured if favoured and rng.random() < 0.5 else allowed)


def grow(rng, form, preamble, answer, size):
    """Return tokens, parents, and each node's answer and mask, or None if it cannot be reached."""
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


@pytest.mark.parametrize(("preamble", "slow"), [("none", 0), ("begun", 9), ("optional", 0)])
def test_random_trees_between_plain_steps(monkeypatch, preamble, slow):
    monkeypatch.setattr(mask_job, "PARALLEL_SECONDS", slow)
    rng, preamble, reached = random.Random(preamble), PREAMBLES[preamble], 0
    for form in [*FORMS.values(), None]:
        answer = None
        for _ in range(12):
            while answer is None or answer[-1] in STOPS:
                constraint = new_constraint(form, preamble)
                answer = [draw(rng, plain_mask(constraint, []))]
            tokens, parents, nodes = grow(rng, form, preamble, answer, rng.randrange(24))
            masks, failures = fill(constraint, answer, tokens, parents)
            assert not failures
            for mask, node in zip(masks, nodes, strict=True):
                assert (mask == (node[1] if node else ALLOW_ALL)).all()
            reached += sum(map(bool, nodes))
            answer, mask = rng.choice([node for node in nodes if node])
            if rng.random() < 0.3:
                assert (plain_mask(constraint, answer) == mask).all()
            answer = [*answer, draw(rng, mask)]
    assert reached > 200


def test_nodes_without_a_future_get_no_work():
    (a,) = encode("a")
    for answer, tokens, masked in [
        ([a, 0], [0, a], []),
        ([a, NO_TOKEN], [NO_TOKEN, a], []),
        ([a], [a, NO_TOKEN, 1 << 20], [0]),
    ]:
        masks, failures = fill(new_constraint({"regex": "a+"}), answer, tokens, [-1, 0, 0][: len(tokens)])
        assert not failures and np.flatnonzero((masks != ALLOW_ALL).any(1)).tolist() == masked


class Panic(BaseException):
    pass


@pytest.mark.parametrize("fault", ["refusal", "panic in a token", "panic in a mask"])
def test_a_fault_stays_in_its_row(monkeypatch, fault):
    form = {"regex": "[a-d][0-9][a-d]+"}
    constraint, (a, one, two, b) = new_constraint(form), [TOKENS.index(token) for token in "a12b"]
    push, compute = Constraint.push, mask_job.compute_masks

    def faulty_push(constraint, token):
        if token == one and fault == "panic in a token":
            raise Panic
        push(constraint, CALL if token == one and fault == "refusal" else token)

    def faulty_compute(constraints, masks):
        if 4 in constraints and fault == "panic in a mask":
            raise Panic
        compute(constraints, masks)

    with monkeypatch.context() as patch:
        patch.setattr(mask_job, "PARALLEL_SECONDS", 0)
        patch.setattr(Constraint, "push", faulty_push)
        patch.setattr(mask_job, "compute_masks", faulty_compute)
        masks, failures = fill(constraint, [a], [a, two, one, b, b], [-1, 0, 0, 2, 1])
    assert list(failures) == [2] and isinstance(failures[2], InputError if fault == "refusal" else Panic)
    assert (masks[[2, 3]] == ALLOW_ALL).all()
    for row, answer in {0: [a], 1: [a, two], 4: [a, two, b]}.items():
        assert (masks[row] == fresh_mask(form, None, answer)).all()
    assert (plain_mask(constraint, [a, one]) == fresh_mask(form, None, [a, one])).all()


def test_an_answer_that_has_left_its_grammar_fails_at_the_root_alone():
    a, z = encode("az")
    masks, failures = fill(new_constraint({"regex": "[a-c]+"}), [z], [z, a], [-1, 0])
    assert list(failures) == [0] and "mid-answer" in str(failures[0]) and (masks == ALLOW_ALL).all()


@pytest.mark.parametrize(("form", "here"), [({"json_schema": SCHEMA}, True), ({"regex": '[{x]"name'}, False)])
def test_only_a_schemas_forced_text_is_tokenized_outside_the_pool(form, here):
    threads = []

    def noting(text):
        threads.append(threading.get_ident())
        return encode(text)

    compiled = GrammarCompiler(SPELLINGS, range(len(CONTROLS)), STOPS, noting).compile([check_form(form)])
    constraints = {row: Constraint(len(TOKENS), STOPS, compiled) for row in range(2)}
    for constraint in constraints.values():
        constraint.advance(encode('{"'))
    threads.clear()
    compute_masks(constraints, masks := open_masks(2, len(TOKENS)))
    assert {thread == threading.get_ident() for thread in threads} == {here}
    assert allowed_by(masks[0]) == allowed_by(masks[1]) == encode("name")


def test_slices_change_no_mask_near_the_end_of_a_string(monkeypatch):
    words = [f"{letter * length}{end}" for letter in "aé" for length in range(2, 34) for end in ("", '"')]
    spellings, masks = SPELLINGS + [word.encode() for word in words], []
    form = check_form({"json_schema": {"type": "string", "maxLength": 32}})
    for slices in (grammar.SLICES, []):
        monkeypatch.setattr(grammar, "SLICES", slices)
        matcher = (
            GrammarCompiler(spellings, range(len(CONTROLS)), STOPS, encode).compile([form]).new_matcher()
        )
        masks.append(
            [matcher.compute_bitmask() for token in encode('"' + "z" * 32) if matcher.consume_token(token)]
        )
    assert masks[0] == masks[1] and len(set(masks[0])) == 33
