"""Keeping a control token's spelling as plain text.

A secret marker goes in after the spelling's first character. The tokenizer looks for control tokens first and
finds none there, then removes the marker, so the text splits into words just as if it had never been touched.
"""

import re
import secrets
from collections.abc import Collection
from itertools import groupby

import tokenizers
from tokenizers import normalizers


class Escaper:
    def __init__(self, backend: tokenizers.Tokenizer, controls: Collection[tokenizers.AddedToken]) -> None:
        """Teaches `backend` to remove the marker."""
        self._marker = f"{secrets.randbits(128):039}"  # digits survive a template's tojson, upper and trim
        removal = normalizers.Replace(self._marker, "")
        backend.normalizer = normalizers.Sequence([removal, *filter(None, [backend.normalizer])])
        late = [token for token in controls if token.normalized]  # these would be sought after the removal
        backend.add_tokens([_unnormalized(token) for token in late])

        spellings = sorted(token.content for token in controls)
        starts = [
            f"{re.escape(first)}(?={'|'.join(re.escape(spelling[1:]) for spelling in group)})"
            for first, group in groupby(spellings, lambda spelling: spelling[0])
        ]
        self._starts = re.compile("|".join(starts) or "(?!)")
        self._beginnings = {spelling[:end] for spelling in spellings for end in range(1, len(spelling))}
        self._longest = max(map(len, spellings), default=0)

    def escape(self, text: str) -> str:
        """Also breaks a spelling begun at the end of `text`, which a template might join to its rest."""
        text = self._starts.sub(rf"\g<0>{self._marker}", text)
        end = len(text.rstrip())
        if any(text[start:end] in self._beginnings for start in range(max(0, end - self._longest), end)):
            return text[:end] + self._marker + text[end:]
        return text


def _unnormalized(token: tokenizers.AddedToken) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(
        token.content, lstrip=token.lstrip, rstrip=token.rstrip, special=token.special, normalized=False
    )
