"""The pre-tokenizers of byte-level BPE, which a GGUF only names, under `tokenizer.ggml.pre`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class PreTokenizer:
    """A family's way to cut text into words before merging. Each pattern splits what the last one left."""

    patterns: tuple[str, ...]
    nfc: bool = False  # the default for composing accents, which a file may override
    whole_words: bool = False  # True if a word that is a token skips merging (`ignore_merges`).
    bos: bool = False  # the default for adding a BOS, which a file may override


def _either(*alternatives: str) -> str:
    return "|".join(alternatives)


def _cased_word(upper: str, lower: str) -> str:
    return f"{_LEAD}{upper}*{lower}+|{_LEAD}{upper}+{lower}*"


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_SUFFIX = f"(?i:{_CONTRACTION})"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = rf"{_SUFFIX}|{_LEAD}\p{{L}}+"
_CASED_WORD = _cased_word(_UPPER, _LOWER)
_SUFFIXED_WORD = f"(?:{_CASED_WORD}){_SUFFIX}?"
_DIGIT, _DIGITS, _NUMBER = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
# These groups of three digits are counted from the right. Looking ahead only once keeps the time linear.
_THOUSANDS = r"(?<!\p{N})\p{N}{1,2}(?=(?:\p{N}{3})+(?!\p{N}))|\p{N}{1,3}"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_PUNCTUATION = r" ?[\p{P}\p{S}]+"
_BREAKS = r"[\r\n]*"
_SPACES = r"\s+(?!\S)|\s+"
_LINES = rf"\s*[\r\n]+|{_SPACES}"
_REST = _either(_SYMBOLS + _BREAKS, _LINES)
_REST_WITH_SLASHES = _either(_SYMBOLS + r"[\r\n/]*", _LINES)

_HAN_OR_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
_ASIAN = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_GPT2 = _either(_CONTRACTION, r" ?\p{L}+", r" ?\p{N}+", _SYMBOLS, _SPACES)
_BLOOM = r" ?[^()\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c]+"
_LLAMA3 = _either(_WORD, _DIGITS, _REST)
_QWEN2 = _either(_WORD, _DIGIT, _REST)
_QWEN35 = _either(_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+" + _BREAKS, _LINES)
_GPT4O = _either(_SUFFIXED_WORD, _DIGITS, _REST_WITH_SLASHES)
_KIMI_WORD = _cased_word(*(rf"[{letters}&&\P{{Han}}]" for letters in (_UPPER, _LOWER)))
_DEEPSEEK_WORD = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
_DEEPSEEK_V3 = (_DIGITS, _HAN_OR_KANA, _either(_DEEPSEEK_WORD, _PUNCTUATION + _BREAKS, _LINES))
# DeepSeek LLM lists the letters that have a case, and leaves out these blocks of them.
_UNLISTED = (
    r"\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab68"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{16edf}\x{1d400}-\x{1dfff}"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_UNLISTED}]]+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _ASIAN,
    _NUMBER,
)
_UP_TO_THOUSANDS = rf"\P{{N}}*(?:{_THOUSANDS})?"  # This cuts after each group, but not before it.
# SuperBPE cuts only before each full group of three digits. This matches whatever is not in such a group.
_UNGROUPED = r"(?:[^0-9]+|(?<![0-9])[0-9]{1,2}(?=(?:[0-9]{3})*(?![0-9])))"
_AFMOE_SCRIPTS = (
    r"[\u0e40-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u2f00-\u2fdf\u3040-\u30ff\u3400-\u4dbf"
    r"\u4e00-\ufaff\uff65-\uff9f]+"
)
_YOUTU_SCRIPTS = _either(
    r"[\uac00-\ud7a3\u3131-\u318e]+",
    r"[\u2014\u2018\u2019\u201c\u201d\u2026\u3001-\u303f\ufe30-\ufe4f\uff01\uff0c\uff1a\uff1b]+",
    r"[\u3105-\u312f]+",
    _HAN_OR_KANA,
)
_HALVED_SPACES = _either(*(rf"\s{{{1 << power}}}(?!\S)" for power in range(9, 1, -1)), r"\s{1,2}(?!\S)|\s")
_PHRASE = r"\p{L}\p{M}*(?: ?\p{L}\p{M}*)*"


def _one_pass(*alternatives: str) -> PreTokenizer:
    return PreTokenizer((_either(*alternatives),))


def _like_llama3(*alternatives: str) -> PreTokenizer:
    return replace(_one_pass(*alternatives), whole_words=True, bos=True)


# Each key holds the names of one family. Where several would do, `convert` writes the first.
_FAMILIES = {
    (
        "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4 modern-bert "
        "roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code"
    ): _one_pass(_GPT2),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": _like_llama3(_LLAMA3),
    "smaug-bpe dbrx chatglm-bpe": _one_pass(_LLAMA3),
    "glm4 glm5": PreTokenizer((_LLAMA3,), whole_words=True),
    "qwen2 deepseek-r1-qwen f2llmv2": PreTokenizer((_QWEN2,), nfc=True),
    (
        "stablelm2 megrez kormo hunyuan solar-open grok-2 domyn-edge bailingmoe bailingmoe2 llada-moe"
    ): _one_pass(_QWEN2),
    "qwen35": PreTokenizer((_QWEN35,), nfc=True),
    "deepseek-v3": PreTokenizer(_DEEPSEEK_V3, bos=True),
    "hunyuan-dense joyai-llm hy_v4": PreTokenizer(_DEEPSEEK_V3),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT)),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "kimi-k2": PreTokenizer(
        (_either(r"\p{Han}+", f"(?:{_KIMI_WORD}){_SUFFIX}?", _DIGITS, _REST),), whole_words=True
    ),
    "tekken pixtral": _like_llama3(_CASED_WORD, _DIGIT, _REST_WITH_SLASHES),
    "tekken-num3": _like_llama3(_CASED_WORD, _THOUSANDS, _REST_WITH_SLASHES),
    "gpt-4o llama4 kanana2 talkie minimax-m2": _one_pass(_GPT4O),
    "granite-embed-multi-97m inkling2": PreTokenizer((_GPT4O,), whole_words=True),
    "poro-chat bloom gpt3-finnish": _one_pass(_BLOOM),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "seed-coder": _one_pass(_WORD, _DIGIT, _SYMBOLS, _LINES),
    "ufakzeka": _one_pass(_LEAD + r"\p{L}+", _DIGIT, _REST),
    "minicpm5": PreTokenizer((_DIGITS, _either(_WORD, _NUMBER, _REST)), whole_words=True),
    "laguna": PreTokenizer((r"\n+", _QWEN2)),
    "k2-horizon": _one_pass(_SUFFIX, _LEAD + r"[\p{L}\p{M}\u200c\u200d]+", _DIGITS, _REST),
    "jais-2": _one_pass(_WORD, _DIGITS, _SYMBOLS + _BREAKS, r"\s*[\r\n]+", _HALVED_SPACES),
    "exaone-moe": _one_pass(_SUFFIX, _LEAD + _PHRASE, _DIGIT, _SYMBOLS + r"[\r\n/]?", _LINES),
    "youtu": PreTokenizer(
        (_YOUTU_SCRIPTS, _either(_SUFFIXED_WORD, _DIGIT, _REST_WITH_SLASHES)), whole_words=True
    ),
    "flint": PreTokenizer((_DIGITS, _HAN_OR_KANA, _either(_SUFFIXED_WORD, _PUNCTUATION + _BREAKS, _LINES))),
    "spark2_5": PreTokenizer(
        (_DIGITS, _HAN_OR_KANA, _either(_DEEPSEEK_WORD, _PUNCTUATION, r"[\r\n]", _SPACES), _DIGIT)
    ),
    "tiny_aya cohere2moe": PreTokenizer((_UP_TO_THOUSANDS, _GPT4O)),
    "afmoe": PreTokenizer((_UP_TO_THOUSANDS, _AFMOE_SCRIPTS, _DEEPSEEK_V3[-1])),
    "superbpe": PreTokenizer((_NUMBER, f"{_UNGROUPED}+|[0-9]{{3}}{_UNGROUPED}*")),
    "zonos3": _one_pass(_DIGITS, r" ?[^\s\p{L}\p{N}]{2,}[\r\n/]*", r" +(?!\S)"),
    "chameleon": PreTokenizer(
        (
            *("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}"),
            *(_DIGIT, r"[\p{P}!-/:-@\[-`{-~]", _GPT2),
        ),
        bos=True,
    ),
}
PRE_TOKENIZERS = {name: pre_tokenizer for names, pre_tokenizer in _FAMILIES.items() for name in names.split()}

# Ollama's converter writes `default` for any family that it does not know. llama.cpp then splits like this.
DEFAULT_PRE_TOKENIZER = PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, _NUMBER, "[0-9]{3}"))

# Each family is known by a token and its id, which its fine-tunes keep and no other family has.
_SIGNS = {
    "llama-bpe": ("<|begin_of_text|>", 128000),
    "qwen2": ("<|endoftext|>", 151643),
    "qwen35": ("<|im_start|>", 248045),
    "tekken": ("[INST]", 3),
    "deepseek-v3": ("<｜User｜>", 128803),
    "smollm": ("<repo_name>", 3),
    "refact": ("<fim_prefix>", 1),
    "gpt-4o": ("<|return|>", 200002),
}


def recognized_family(tokens: Sequence[str]) -> str | None:
    """Return the name of a well-known vocabulary's pre-tokenizer, for a file that does not state it."""
    return next((name for name, sign in _SIGNS.items() if holds(tokens, *sign)), None)


def holds(tokens: Sequence[str], token: str, index: int) -> bool:
    return token in tokens[index : index + 1]
