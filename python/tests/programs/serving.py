"""What the engines' programs share: a small random Qwen3, prompts, and a look inside an engine."""

import json
import os
import random
from functools import cache
from pathlib import Path

import torch
from reporting import report
from safetensors.torch import save_file

LAYERS, WIDTH, INNER_WIDTH, VOCABULARY = 4, 2048, 6144, 16384
HEADS, KV_HEADS, HEAD_WIDTH = 16, 8, 128
CACHE_BYTES = 4 << 30
# Each layer keeps a key and a value of 2-byte numbers for a token.
CACHE_TOKENS = CACHE_BYTES // (LAYERS * 2 * KV_HEADS * HEAD_WIDTH * 2)
CONTEXT_TOKENS, REPLY_TOKENS, PROMPTS = 512, 32, 16

LAYER_SHAPES = {
    "input_layernorm": (WIDTH,),
    "self_attn.q_proj": (HEADS * HEAD_WIDTH, WIDTH),
    "self_attn.k_proj": (KV_HEADS * HEAD_WIDTH, WIDTH),
    "self_attn.v_proj": (KV_HEADS * HEAD_WIDTH, WIDTH),
    "self_attn.q_norm": (HEAD_WIDTH,),
    "self_attn.k_norm": (HEAD_WIDTH,),
    "self_attn.o_proj": (WIDTH, HEADS * HEAD_WIDTH),
    "post_attention_layernorm": (WIDTH,),
    "mlp.gate_proj": (INNER_WIDTH, WIDTH),
    "mlp.up_proj": (INNER_WIDTH, WIDTH),
    "mlp.down_proj": (WIDTH, INNER_WIDTH),
}
SHAPES = {
    "model.embed_tokens": (VOCABULARY, WIDTH),
    **{
        f"model.layers.{layer}.{name}": shape
        for layer in range(LAYERS)
        for name, shape in LAYER_SHAPES.items()
    },
    "model.norm": (WIDTH,),
    "lm_head": (VOCABULARY, WIDTH),
}
WEIGHT_BYTES = sum(2 * torch.Size(shape).numel() for shape in SHAPES.values())


@cache
def weights(seed: int) -> dict[str, torch.Tensor]:
    """The engines' own dummy weights are so small that the tokens do not depend on them."""
    generator = torch.Generator().manual_seed(seed)

    def draw(shape: tuple[int, ...]) -> torch.Tensor:
        mean = 1.0 if len(shape) == 1 else 0.0
        return torch.empty(shape).normal_(mean, 0.02, generator=generator)

    return {f"{name}.weight": draw(shape).bfloat16() for name, shape in SHAPES.items()}


def save_model(folder: str) -> None:
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "num_hidden_layers": LAYERS,
        "hidden_size": WIDTH,
        "intermediate_size": INNER_WIDTH,
        "vocab_size": VOCABULARY,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_WIDTH,
        "max_position_embeddings": CONTEXT_TOKENS,
        "tie_word_embeddings": False,
    }
    Path(folder, "config.json").write_text(json.dumps(config))
    save_file(weights(0), Path(folder, "model.safetensors"))


def batches() -> list[list[list[int]]]:
    """A large batch, one that a graph must pad, and a single prompt short enough for a graph."""
    draw = random.Random(0)
    lengths = [[draw.randrange(8, 120) for _ in range(count)] for count in (PROMPTS, 3)] + [[7]]
    return [[draw.choices(range(VOCABULARY), k=length) for length in each] for each in lengths]


class Probe:
    """Made inside an engine's process, where it counts the replays of graphs from then on."""

    def __init__(self) -> None:
        self.replays = 0
        replay = torch.cuda.CUDAGraph.replay

        def count_and_replay(graph: torch.cuda.CUDAGraph) -> None:
            self.replays += 1
            replay(graph)

        torch.cuda.CUDAGraph.replay = count_and_replay

    def read(self) -> dict[str, object]:
        return {
            "pid": os.getpid(),
            "backend": torch.cuda.get_allocator_backend(),
            "allocated_bytes": torch.cuda.memory_allocated(),
            "peak_bytes": torch.cuda.max_memory_allocated(),
            "reserved_bytes": torch.cuda.memory_reserved(),
            "replays": self.replays,
        }


def report_engine(same: dict[str, object], probed: dict[str, object], **others: object) -> None:
    report(same, engine=probed, pid=os.getpid(), model_bytes=WEIGHT_BYTES + CACHE_BYTES, **others)
