"""A small chunk-causal flow model."""

import math

import mlx.core as mx
import mlx.nn as nn

from mlx_cache.diffusion.chunk_context import Attend

CHUNK_ROWS, CHANNELS = 8, 8
_WIDTH, _HEADS, _LAYERS = 64, 2, 2


class WaveModel(nn.Module):
    """A ``ChunkModel``. ``time`` may have an entry for each row."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(CHANNELS, _WIDTH, bias=False)
        self.embed_time = nn.Linear(4, _WIDTH)
        self.layers = [_Layer() for _ in range(_LAYERS)]
        self.head = nn.Sequential(nn.RMSNorm(_WIDTH), nn.Linear(_WIDTH, CHANNELS))

    def __call__(self, x: mx.array, time: float | mx.array, chunk: int, attend: Attend) -> mx.array:
        h = self.embed(x) + self.embed_time(mx.cos(time * mx.arange(1, 5) * math.pi / 2))
        for index, layer in enumerate(self.layers):
            h = layer(h, index, chunk * CHUNK_ROWS, attend)
        velocity: mx.array = self.head(h)
        return velocity


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.RMSNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH, bias=False))
        self.rope = nn.RoPE(_WIDTH // _HEADS, base=100)
        self.out = nn.Linear(_WIDTH, _WIDTH, bias=False)
        self.mlp = nn.Sequential(
            nn.RMSNorm(_WIDTH),
            nn.Linear(_WIDTH, 2 * _WIDTH),
            lambda x: mx.maximum(x, 0),  # nn.relu would wait for the C++ compiler on a CPU
            nn.Linear(2 * _WIDTH, _WIDTH),
        )

    def __call__(self, h: mx.array, index: int, offset: int, attend: Attend) -> mx.array:
        heads = mx.unflatten(self.project(h), -1, (3 * _HEADS, -1)).swapaxes(1, 2)
        queries, keys, values = mx.split(heads, 3, axis=1)
        mixed = attend(index, self.rope(queries, offset), self.rope(keys, offset), values)
        h = h + self.out(mixed.swapaxes(1, 2).flatten(2))
        output: mx.array = h + self.mlp(h)
        return output
