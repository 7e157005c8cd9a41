"""The dimensions of published models."""

from dataclasses import dataclass, replace

from sluice.kernels.shapes import DeltaShape, ExpertShape, MlaShape
from sluice.util.rounding import round_up

GEMMA_3, GEMMA_4, GPT_OSS, GLIMMER = "gemma3", "gemma4", "gpt-oss", "muse-glimmer"
GEMMAS = (GEMMA_3, GEMMA_4)


@dataclass(frozen=True, kw_only=True)
class Scales:
    """Granite's multipliers. `logits` is a divisor."""

    embedding: float
    attention: float
    residual: float
    logits: float


@dataclass(frozen=True, kw_only=True)
class Yarn:
    factor: float
    original_context: int


@dataclass(frozen=True, kw_only=True)
class Sliding:
    """The layers with a sliding window. Where a size is 0, they have that of the global layers."""

    window: int
    rope_base: float = 0
    head_size: int = 0
    kv_heads: int = 0


@dataclass(frozen=True, kw_only=True)
class Shape:
    """`architecture` is GGUF's name for it; `tied` models use their embedding as the output matrix."""

    architecture: str
    layers: int
    hidden: int
    feed_forward: int = 0  # the width of dense layers
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    rope_base: float
    norm_epsilon: float = 1e-5
    tied: bool = False
    rope_sections: tuple[int, ...] = ()  # the pairs that each position axis rotates, if RoPE is partial
    experts: ExpertShape | None = None
    delta: DeltaShape | None = None
    sliding: Sliding | None = None
    attention_interval: int = 1  # The last of every so many layers is global. The rest slide or are DeltaNet.
    shared_kv_layers: int = 0  # the number of last layers that read an earlier layer's KV cache
    keys_as_values: bool = False  # whether the global layers have no matrix for their values
    layer_input: int = 0  # the width of each layer's share of the per-layer embeddings
    logit_scale: float = 0
    logit_cap: float = 0
    linear_rope: float = 0  # the factor of linear RoPE scaling
    scales: Scales | None = None
    latent: MlaShape | None = None  # With MLA, `head_size` is its `query_size` and `kv_heads` is 1.
    dense_layers: int = 0  # the number of dense layers before the MoE layers
    yarn: Yarn | None = None
    even_routing: bool = False  # whether weights are scaled so that even deep layers use all their experts

    @property
    def expert_layers(self) -> range:
        """The layers with experts. A model that is cut short keeps at least one."""
        return range(min(self.dense_layers, self.layers - 1), self.layers) if self.experts else range(0)

    @property
    def own_kv_layers(self) -> int:
        """The number of layers with a KV cache. A model that is cut short keeps a whole period of them."""
        period = self.attention_interval
        return min(self.layers, round_up(max(period, self.layers - self.shared_kv_layers), period))

    def is_global(self, layer: int) -> bool:
        return (layer + 1) % self.attention_interval == 0


@dataclass(frozen=True, kw_only=True)
class DraftShape:
    """A DFlash draft, all of whose layers but the last have a sliding window."""

    body: Shape
    target_layers: int
    taps: tuple[int, ...]
    block: int
    mask_token: int
    window: int

    @property
    def sliding(self) -> list[bool]:
        return [True] * (self.body.layers - 1) + [False]


QWEN35_DELTA = DeltaShape(key_heads=16, value_heads=32, key_size=128, value_size=128, taps=4)
DEEPSEEK_MLA = MlaShape(heads=128, query_rank=1536, rank=512, nope_size=128, rotary_size=64, value_size=128)
GEMMA_4_31B = Shape(
    architecture=GEMMA_4,
    layers=60,
    hidden=5376,
    feed_forward=21504,
    heads=32,
    kv_heads=4,
    head_size=512,
    vocabulary=262144,
    context=262144,
    rope_base=1e6,
    norm_epsilon=1e-6,
    tied=True,
    sliding=Sliding(window=1024, rope_base=1e4, head_size=256, kv_heads=16),
    attention_interval=6,
    keys_as_values=True,
    logit_cap=30,
)
GEMMA_4_12B = replace(
    GEMMA_4_31B,
    layers=48,
    hidden=3840,
    feed_forward=15360,
    heads=16,
    kv_heads=1,
    sliding=Sliding(window=1024, rope_base=1e4, head_size=256, kv_heads=8),
)
GPT_OSS_20B = Shape(
    architecture=GPT_OSS,
    layers=24,
    hidden=2880,
    heads=64,
    kv_heads=8,
    head_size=64,
    vocabulary=201088,
    context=131072,
    rope_base=1.5e5,
    experts=ExpertShape(count=32, used=4, width=2880),
    sliding=Sliding(window=128),
    attention_interval=2,
    yarn=Yarn(factor=32, original_context=4096),
    even_routing=True,
)

SHAPES = {
    "deepseek-v3": Shape(
        architecture="deepseek2",
        layers=61,
        hidden=7168,
        feed_forward=18432,
        heads=128,
        kv_heads=1,
        head_size=192,
        vocabulary=129280,
        context=163840,
        rope_base=1e4,
        norm_epsilon=1e-6,
        experts=ExpertShape(
            count=256, used=8, width=2048, shared_width=2048, sigmoid=True, scale=2.5, groups=8, used_groups=4
        ),
        latent=DEEPSEEK_MLA,
        dense_layers=3,
        yarn=Yarn(factor=40, original_context=4096),
        even_routing=True,
    ),
    "gemma-3-27b": Shape(
        architecture=GEMMA_3,
        layers=62,
        hidden=5376,
        feed_forward=21504,
        heads=32,
        kv_heads=16,
        head_size=128,
        vocabulary=262208,
        context=131072,
        rope_base=1e6,
        norm_epsilon=1e-6,
        tied=True,
        sliding=Sliding(window=1024, rope_base=1e4),
        attention_interval=6,
        linear_rope=8,
    ),
    "gemma-4-e4b": replace(
        GEMMA_4_31B,
        layers=42,
        hidden=2560,
        feed_forward=10240,
        heads=8,
        kv_heads=2,
        context=131072,
        sliding=Sliding(window=512, rope_base=1e4, head_size=256),
        shared_kv_layers=18,
        keys_as_values=False,
        layer_input=256,
    ),
    "gemma-4-12b": GEMMA_4_12B,
    "gemma-4-26b-a4b": replace(
        GEMMA_4_12B,
        layers=30,
        hidden=2816,
        feed_forward=2112,
        kv_heads=2,
        experts=ExpertShape(count=128, used=8, width=704),
        even_routing=True,
    ),
    "gemma-4-31b": GEMMA_4_31B,
    "gpt-oss-20b": GPT_OSS_20B,
    "gpt-oss-120b": replace(GPT_OSS_20B, layers=36, experts=ExpertShape(count=128, used=4, width=2880)),
    "granite-3.1-1b-a400m": Shape(
        architecture="granitemoe",
        layers=24,
        hidden=1024,
        heads=16,
        kv_heads=8,
        head_size=64,
        vocabulary=49155,
        context=131072,
        rope_base=1.5e6,
        norm_epsilon=1e-6,
        tied=True,
        experts=ExpertShape(count=32, used=8, width=512),
        scales=Scales(embedding=12, attention=1 / 64, residual=0.22, logits=6),
    ),
    "kimi-k2.5": Shape(
        architecture="deepseek2",
        layers=61,
        hidden=7168,
        feed_forward=18432,
        heads=64,
        kv_heads=1,
        head_size=192,
        vocabulary=163840,
        context=262144,
        rope_base=5e4,
        experts=ExpertShape(count=384, used=8, width=2048, shared_width=2048, sigmoid=True, scale=2.827),
        latent=replace(DEEPSEEK_MLA, heads=64),
        dense_layers=1,
        yarn=Yarn(factor=64, original_context=4096),
        even_routing=True,
    ),
    "llama-2-7b": Shape(
        architecture="llama",
        layers=32,
        hidden=4096,
        feed_forward=11008,
        heads=32,
        kv_heads=32,
        head_size=128,
        vocabulary=32000,
        context=4096,
        rope_base=1e4,
    ),
    "llama-3.1-8b": Shape(
        architecture="llama",
        layers=32,
        hidden=4096,
        feed_forward=14336,
        heads=32,
        kv_heads=8,
        head_size=128,
        vocabulary=128256,
        context=131072,
        rope_base=5e5,
    ),
    "llama-3.3-70b": Shape(
        architecture="llama",
        layers=80,
        hidden=8192,
        feed_forward=28672,
        heads=64,
        kv_heads=8,
        head_size=128,
        vocabulary=128256,
        context=131072,
        rope_base=5e5,
    ),
    "muse-glimmer-30b": Shape(
        architecture=GLIMMER,
        layers=52,
        hidden=6656,
        feed_forward=19968,
        heads=32,
        kv_heads=2,
        head_size=128,
        vocabulary=202048,
        context=131072,
        rope_base=5e5,
        sliding=Sliding(window=2048),
        attention_interval=4,
        logit_scale=26**-0.5,
        logit_cap=20,
    ),
    "qwen3-0.6b": Shape(
        architecture="qwen3",
        layers=28,
        hidden=1024,
        feed_forward=3072,
        heads=16,
        kv_heads=8,
        head_size=128,
        vocabulary=151936,
        context=40960,
        rope_base=1e6,
        norm_epsilon=1e-6,
        tied=True,
    ),
    "qwen3.5-9b": Shape(
        architecture="qwen35",
        layers=32,
        hidden=4096,
        feed_forward=12288,
        heads=16,
        kv_heads=4,
        head_size=256,
        vocabulary=248320,
        context=262144,
        rope_base=1e7,
        norm_epsilon=1e-6,
        rope_sections=(11, 11, 10, 0),
        delta=QWEN35_DELTA,
        attention_interval=4,
    ),
    "qwen3.5-397b-a17b": Shape(
        architecture="qwen35moe",
        layers=60,
        hidden=4096,
        heads=32,
        kv_heads=2,
        head_size=256,
        vocabulary=248320,
        context=262144,
        rope_base=1e7,
        norm_epsilon=1e-6,
        rope_sections=(11, 11, 10, 0),
        experts=ExpertShape(count=512, used=10, width=1024, shared_width=1024),
        delta=replace(QWEN35_DELTA, value_heads=64),
        attention_interval=4,
        even_routing=True,
    ),
    "qwen3.6-35b-a3b": Shape(
        architecture="qwen35moe",
        layers=40,
        hidden=2048,
        heads=16,
        kv_heads=2,
        head_size=256,
        vocabulary=248320,
        context=262144,
        rope_base=1e7,
        norm_epsilon=1e-6,
        rope_sections=(11, 11, 10, 0),
        experts=ExpertShape(count=256, used=8, width=512, shared_width=512),
        delta=QWEN35_DELTA,
        attention_interval=4,
    ),
    "qwen3.8-27b": Shape(
        architecture="qwen35",
        layers=64,
        hidden=5120,
        feed_forward=17408,
        heads=24,
        kv_heads=4,
        head_size=256,
        vocabulary=248320,
        context=262144,
        rope_base=1e7,
        norm_epsilon=1e-6,
        rope_sections=(11, 11, 10, 0),
        delta=replace(QWEN35_DELTA, value_heads=48),
        attention_interval=4,
    ),
    "smollm2-135m": Shape(
        architecture="llama",
        layers=30,
        hidden=576,
        feed_forward=1536,
        heads=9,
        kv_heads=3,
        head_size=64,
        vocabulary=49152,
        context=8192,
        rope_base=1e5,
        tied=True,
    ),
}
# These have sliding and global layers by turns, and fit a card of 24 GB.
WINDOWED = tuple(name for name, shape in SHAPES.items() if shape.sliding and name != "gpt-oss-120b")

DRAFTS = {
    "qwen3.5-9b-dflash": DraftShape(
        body=Shape(
            architecture="dflash",
            layers=6,
            hidden=4096,
            feed_forward=12288,
            heads=32,
            kv_heads=8,
            head_size=128,
            vocabulary=248320,
            context=262144,
            rope_base=1e7,
            norm_epsilon=1e-6,
        ),
        target_layers=32,
        taps=(1, 5, 9, 13, 17, 21, 25, 29),
        block=16,
        mask_token=248077,
        window=4096,
    ),
    # These are the sizes that `sluice train-draft` chooses.
    "smollm2-135m-dflash": DraftShape(
        body=replace(
            SHAPES["smollm2-135m"],
            architecture="dflash",
            layers=5,
            feed_forward=1792,
            heads=12,
            kv_heads=4,
            tied=False,
        ),
        target_layers=30,
        taps=(1, 6, 12, 17, 23, 28),
        block=16,
        mask_token=49151,
        window=1024,
    ),
}
