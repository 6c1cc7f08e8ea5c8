"""A small chunk-causal flow model of travelling waves, which trains in seconds."""

import math

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from mlx_cache.diffusion.chunk_context import Attend

NUM_CHUNKS, CHUNK_ROWS, CHANNELS = 4, 8, 8
_WIDTH, _HEADS, _LAYERS = 64, 2, 2


class WaveModel(nn.Module):
    """A ``ChunkModel``. In training, ``time`` has an entry for each row."""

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


def waves(batch_size: int) -> mx.array:
    """Draw ``(batch, rows, channels)`` of sine waves that move from row to row."""
    speed, pitch, phase = mx.random.uniform(shape=(3, batch_size, 1, 1))
    rows, channels = mx.arange(NUM_CHUNKS * CHUNK_ROWS)[:, None], mx.arange(CHANNELS)
    angle = (0.1 + 0.4 * speed) * rows + (0.3 + 0.6 * pitch) * channels + 2 * math.pi * phase
    return math.sqrt(2) * mx.sin(angle)


def loss(model: WaveModel, data: mx.array) -> mx.array:
    """Return the flow-matching loss, with later chunks noisier, as they are when sampling."""
    chunks = mx.arange(data.shape[1]) // CHUNK_ROWS

    def attend(layer: int, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
        return mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=queries.shape[-1] ** -0.5, mask=chunks[:, None] >= chunks
        )

    times = mx.sort(mx.random.uniform(-0.3, 1, (data.shape[0], NUM_CHUNKS)), axis=1)
    time = mx.maximum(times, 0)[:, chunks, None]
    velocity = mx.random.normal(data.shape) - data
    return mx.square(model(data + time * velocity, time, 0, attend) - velocity).mean()


def train(seed: int, num_updates: int) -> WaveModel:
    mx.random.seed(seed)
    model = WaveModel()
    optimizer = optim.Adam(optim.cosine_decay(3e-3, num_updates), bias_correction=True)
    loss_and_gradients = nn.value_and_grad(model, loss)
    for _ in range(num_updates):
        _, gradients = loss_and_gradients(model, waves(16))
        optimizer.update(model, gradients)
        mx.eval(model.parameters(), optimizer.state)
    return model
