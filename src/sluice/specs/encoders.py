"""The specs of encoders, whose tokens attend both ways and which give one vector for a whole input.

An attention block's `window` here is the number of tokens that it sees on each side.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from sluice.kernels.encoding import Unary
from sluice.specs import readers
from sluice.specs.blocks import Attention, Block, Shapes
from sluice.specs.config import OUTPUT, OUTPUT_NORM, ModelConfig
from sluice.specs.family import Family
from sluice.util.fields import Fields

POSITIONS, TOKEN_TYPES, EMBEDDING_NORM = "position_embd.weight", "token_types.weight", "token_embd_norm"
ATTENTION_NORM, MLP_NORM = "attn_output_norm", "layer_output_norm"
POOLER, CLASSIFIER = "cls", "cls.output"  # the two matrices of a reranker's head


@dataclass(frozen=True, kw_only=True)
class PostNormAttention(Attention):
    """BERT's attention. It reads the stream as it is, and a LayerNorm follows the addition."""

    biased: bool

    def tensors(self, hidden: int) -> Shapes:
        sizes = {"attn_q": (self.query_width, hidden), "attn_output": (hidden, self.query_width)}
        sizes |= dict.fromkeys(("attn_k", "attn_v"), (self.key_width, hidden))
        return _matrices(sizes, self.biased) | _layer_norm(ATTENTION_NORM, hidden)


@dataclass(frozen=True, kw_only=True)
class PostNormMlp(Block):
    """BERT's feed-forward block, normed as its attention is. It has GELU and biases, or else SwiGLU."""

    width: int
    gated: bool

    def tensors(self, hidden: int) -> Shapes:
        sizes = {"ffn_up": (self.width, hidden), "ffn_down": (hidden, self.width)}
        sizes |= {"ffn_gate": (self.width, hidden)} if self.gated else {}
        return _matrices(sizes, not self.gated) | _layer_norm(MLP_NORM, hidden)


@dataclass(frozen=True)
class Projection:
    """A matrix that follows the pooling. It may have a bias."""

    name: str
    rows: int
    unary: Unary = Unary.NONE


@dataclass(frozen=True)
class EncoderConfig(ModelConfig):
    post_norm: bool = False  # whether a LayerNorm follows the embedding, in place of the last RMSNorm
    positions: int = 0  # the rows of its table of learned positions, if it has one
    unused_positions: int = 0  # the rows that safetensors have before those
    token_types: int = 0
    head: tuple[Projection, ...] = ()

    @property
    def output_size(self) -> int:
        return self.head[-1].rows if self.head else self.hidden_size

    def tensors(self) -> Shapes:
        shapes, columns = super().tensors(), self.hidden_size
        del shapes[OUTPUT]
        if self.post_norm:
            del shapes[OUTPUT_NORM]
            shapes |= _layer_norm(EMBEDDING_NORM, columns)
        tables = {POSITIONS: self.positions, TOKEN_TYPES: self.token_types}
        shapes |= {name: (rows, columns) for name, rows in tables.items() if rows}
        for each in self.head:
            shapes[f"{each.name}.weight"], columns = (each.rows, columns), each.rows
        return shapes


@dataclass(frozen=True, kw_only=True)
class EncoderFamily(Family):
    """Its `configure` gives an `EncoderConfig`."""

    mark: Callable[[Fields], object] = lambda stated: True  # what tells it from decoders of its `model_type`


def post_norm_encoder(stated: Fields, attention: Attention, *, gated: bool) -> EncoderConfig:
    """Read a model like BERT. One whose feed-forward blocks are `gated` has no biases on its matrices."""
    blocks = (
        PostNormAttention(**vars(replace(attention, causal=False)), biased=not gated),
        PostNormMlp(width=stated.integer("intermediate_size"), gated=gated),
    )
    usual = stated.updated({"hidden_act": None, "rms_norm_eps": stated.number("layer_norm_eps")})
    return EncoderConfig(**vars(readers.uniform(usual, *blocks)), post_norm=True)


def _matrices(sizes: dict[str, tuple[int, int]], biased: bool) -> Shapes:
    biases: Shapes = {f"{name}.bias": size[:1] for name, size in sizes.items() if biased}
    return biases | {f"{name}.weight": size for name, size in sizes.items()}


def _layer_norm(name: str, hidden: int) -> Shapes:
    return {f"{name}.weight": (hidden,), f"{name}.bias": (hidden,)}
