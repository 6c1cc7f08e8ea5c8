"""The families of mlx-vlm's models that are cached, and how each takes its pictures.

A family belongs here only if its vision tower embeds each picture on its own, and its text before
a picture does not depend on that picture. tests/vision holds each one to stock mlx-vlm.
"""

import math
from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_cache.inputs.tokens import Tokens
from mlx_cache.runners import vlm_compat

Inputs = dict[str, Any]  # the keywords of a model's ``get_input_embeddings``

TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")


class Picture(NamedTuple):
    """What the vision tower embeds on its own: a picture, or one tile of it."""

    inputs: dict[str, mx.array]
    num_tokens: int


class Family:
    """Pictures of one size, stacked along the first axis."""

    picture_inputs: tuple[str, ...] = ("pixel_values",)
    axis = 0

    def __init__(self, model: Any) -> None:
        self.model, self.config = model, model.config

    @property
    def image_token(self) -> int:
        return int(self.config.image_token_index)

    def split(self, inputs: Inputs) -> list[Picture]:
        count = inputs["pixel_values"].shape[self.axis]
        pieces = [mx.split(array, count, self.axis) for array in inputs.values()]
        each = [dict(zip(inputs, arrays, strict=True)) for arrays in zip(*pieces, strict=True)]
        return [Picture(own, self.count_tokens(own["pixel_values"])) for own in each]

    def join(self, pictures: list[Picture]) -> Inputs:
        return {
            name: mx.concatenate([picture.inputs[name] for picture in pictures], self.axis)
            for name in pictures[0].inputs
        }

    def count_tokens(self, pixels: mx.array) -> int:
        """How many embeddings the model makes of one picture. Here, one for each patch."""
        return math.prod(side // self.config.vision_config.patch_size for side in pixels.shape[-2:])

    def refusal(self, ids: Tokens, starts: list[int]) -> str | None:
        """Why a prompt whose pictures begin at those positions cannot be cached, if it cannot."""
        return None

    def token_types(self, prepared: Inputs) -> mx.array | None:
        """The processor's marks on the pictures' tokens, if the model reads them."""
        return None

    def is_bidirectional(self, prepared: Inputs) -> bool:
        """Whether a picture's tokens see the later ones too."""
        return False

    def adapt(self, language_model: Any) -> None:
        """Change a request's own copy of the language model, so that it can resume."""

    def positions(self, language_model: Any, ids: mx.array, inputs: Inputs) -> Inputs:
        """The language model's keywords that only the whole prompt decides."""
        return {}


class Llava(Family):
    def count_tokens(self, pixels: mx.array) -> int:
        keeps_class_token = self.config.vision_feature_select_strategy != "default"
        return super().count_tokens(pixels) + int(keeps_class_token)


class Idefics3(Family):
    picture_inputs = ("pixel_values", "pixel_attention_mask")
    axis = 1

    def count_tokens(self, pixels: mx.array) -> int:
        return super().count_tokens(pixels) // int(self.config.scale_factor) ** 2


class Qwen(Family):
    """One row a patch. A picture's tokens have positions in its grid, and shift all later ones."""

    picture_inputs = ("pixel_values", "image_grid_thw")

    @property
    def image_token(self) -> int:
        return int(self.config.image_token_id)

    def split(self, inputs: Inputs) -> list[Picture]:
        pixels, grids = inputs["pixel_values"], inputs["image_grid_thw"]
        sizes = [math.prod(grid) for grid in grids.tolist()]
        merged = self.config.vision_config.spatial_merge_size**2
        pieces = mx.split(pixels, list(accumulate(sizes[:-1])))
        return [
            Picture({"pixel_values": rows, "image_grid_thw": grid[None]}, size // merged)
            for rows, grid, size in zip(pieces, grids, sizes, strict=True)
        ]

    def refusal(self, ids: Tokens, starts: list[int]) -> str | None:
        if all(start and ids[start - 1] == self.config.vision_start_token_id for start in starts):
            return None
        return "a picture does not follow the token that opens one, so its positions are unknown"

    def positions(self, language_model: Any, ids: mx.array, inputs: Inputs) -> Inputs:
        position_ids, deltas = language_model.get_rope_index(ids, inputs.get("image_grid_thw"))
        return {"position_ids": position_ids, "rope_deltas": deltas}


class Qwen2(Qwen):
    def refusal(self, ids: Tokens, starts: list[int]) -> str | None:
        tower, text = self.model.vision_tower.patch_embed.proj, self.model.language_model.model.norm
        if starts and tower.weight.dtype != text.weight.dtype:
            return "the vision tower has another dtype, to which a picture promotes the text too"
        return super().refusal(ids, starts)


class Gemma3(Family):
    def count_tokens(self, pixels: mx.array) -> int:
        return int(self.config.text_config.mm_tokens_per_image)

    def refusal(self, ids: Tokens, starts: list[int]) -> str | None:
        if starts and np.any(ids == (self.config.pad_token_id or 0)):
            return "the model embeds the padding token differently in a prompt with a picture"
        return None

    def is_bidirectional(self, prepared: Inputs) -> bool:
        return True


class Gemma4(Family):
    """Pictures of several sizes come as a list."""

    @property
    def image_token(self) -> int:
        return int(self.config.image_token_id)

    def split(self, inputs: Inputs) -> list[Picture]:
        each = [mx.array(pixels) for pixels in inputs["pixel_values"]]
        return [Picture({"pixel_values": pixels}, self.count_tokens(pixels)) for pixels in each]

    def join(self, pictures: list[Picture]) -> Inputs:
        return {"pixel_values": [picture.inputs["pixel_values"] for picture in pictures]}

    def count_tokens(self, pixels: mx.array) -> int:
        pooled = int(self.config.vision_config.pooling_kernel_size) ** 2
        return super().count_tokens(pixels) // pooled

    def token_types(self, prepared: Inputs) -> mx.array | None:
        if self.config.text_config.use_bidirectional_attention != "vision":
            return None
        return next((prepared[n] for n in TOKEN_TYPES if prepared.get(n) is not None), None)

    def is_bidirectional(self, prepared: Inputs) -> bool:
        return self.token_types(prepared) is not None

    def adapt(self, language_model: Any) -> None:
        vlm_compat.let_pictures_follow_a_prefix(language_model)


FAMILIES: dict[str, type[Family]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": Idefics3,
    "llava": Llava,
    "qwen2_5_vl": Qwen2,
    "qwen2_vl": Qwen2,
    "qwen3_5": Qwen,
    "qwen3_5_moe": Qwen,
    "qwen3_vl": Qwen,
    "qwen3_vl_moe": Qwen,
    "smolvlm": Idefics3,
}


def family_of(model: Any) -> Family | None:
    """By the exact class, since a subclass may embed its pictures in another way."""
    for name, family in FAMILIES.items():
        if type(model).__module__ == f"mlx_vlm.models.{name}.{name}":
            return family(model) if type(model).__name__ == "Model" else None
    return None
