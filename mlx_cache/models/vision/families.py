"""The families of mlx-vlm's models that are cached, and how each takes its pictures.

A family belongs here only if its vision tower embeds each picture on its own, and its text before
a picture does not depend on that picture. tests/models/vision holds each one to stock mlx-vlm.
"""

import math
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_cache.models.vision import compat
from mlx_cache.models.vision.picture import Inputs, Picture
from mlx_cache.tokens import Tokens

TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")

_FLOAT32_NBYTES = 4
_FUSED_HEAD_SIZES = (64, 80, 128)  # for these, Metal's attention never makes the matrix of scores
_SCORE_COPIES = 3  # the scores, the masked scores and their softmax
_WIDE_COPIES = 4  # copies of a layer's widest activation
_HIDDEN_COPIES = 16  # of its hidden state: the residual, queries, keys, values and their rotations


class Family:
    """Pictures of one size, stacked along the first axis. It does not keep the model alive."""

    picture_inputs: tuple[str, ...] = ("pixel_values",)
    axis = 0
    pads_heads = False  # the tower pads its heads to a size for which attention is fused

    def __init__(self, model: Any) -> None:
        self.config = model.config

    @property
    def image_token(self) -> int:
        return int(self.config.image_token_index)

    def mark(self, processor: Any) -> str:
        """Return the text that the processor expands into a picture's tokens."""
        return str(processor.image_token)

    def reserved_ids(self) -> set[Any]:
        """Return the tokens that the text of a prompt with pictures must not hold."""
        names = ("audio_token_id", "video_token_id", "vision_start_token_id")
        return {self.image_token, *(getattr(self.config, name, None) for name in names)}

    def pictures(self, prepared: Inputs) -> list[Picture]:
        """Return the pictures in the processor's output."""
        inputs = {n: prepared[n] for n in self.picture_inputs if prepared.get(n) is not None}
        return self._split(inputs) if "pixel_values" in inputs else []

    def as_keywords(self, inputs: Inputs) -> Inputs:
        """Return one picture's inputs, as the model takes them."""
        return {name: mx.asarray(array) for name, array in inputs.items()}

    def scratch_nbytes(self, picture: Picture) -> int:
        """Return a bound on what the tower holds while it embeds that picture."""
        tower, patches = self.config.vision_config, picture.num_patches
        width = getattr(tower, "embed_dim", tower.hidden_size)
        heads = getattr(tower, "num_attention_heads", None) or tower.num_heads
        wide = max(4 * width, getattr(tower, "intermediate_size", 0))
        pixels = 2 * 3 * tower.patch_size**2  # Qwen has each colour twice
        is_fused = mx.default_device() == mx.Device(mx.gpu) and (
            self.pads_heads or width // heads in _FUSED_HEAD_SIZES
        )
        scores = patches * (1 if is_fused else _SCORE_COPIES * heads)  # or just a mask
        by_patch = _HIDDEN_COPIES * width + _WIDE_COPIES * (wide + pixels) + scores
        return int(_FLOAT32_NBYTES * patches * by_patch)

    def embedding_nbytes(self) -> int:
        """Return a bound on what the model makes of one token of a picture."""
        text, tower = self.config.text_config, self.config.vision_config
        depths = 1 + len(getattr(tower, "deepstack_visual_indexes", None) or ())
        by_layer = getattr(text, "hidden_size_per_layer_input", None) or 0
        return int(
            _FLOAT32_NBYTES * (depths * text.hidden_size + by_layer * text.num_hidden_layers)
        )

    def _split(self, inputs: Inputs) -> list[Picture]:
        before = (slice(None),) * self.axis
        return [
            self._picture({name: array[*before, at : at + 1] for name, array in inputs.items()})
            for at in range(inputs["pixel_values"].shape[self.axis])
        ]

    def _picture(self, inputs: Inputs) -> Picture:
        sides = inputs["pixel_values"].shape[-2:]
        num_patches = math.prod(side // self.config.vision_config.patch_size for side in sides)
        return Picture(inputs, self.count_tokens(num_patches), num_patches)

    def count_tokens(self, num_patches: int) -> int:
        """Return how many embeddings the model makes of one picture. Here, one for each patch."""
        return num_patches

    def refusal(self, ids: Tokens, starts: list[int]) -> str | None:
        """Say why a prompt whose pictures begin at those positions cannot be cached, if it
        cannot."""
        return None

    def token_types(self, prepared: Inputs) -> mx.array | None:
        """Return the processor's marks on the pictures' tokens, if the model reads them."""
        return None

    def is_bidirectional(self, has_token_types: bool) -> bool:
        """Tell whether a picture's tokens see the later ones too."""
        return False

    def adapt(self, language_model: Any) -> None:
        """Change a request's own copy of the language model, so that it can resume."""

    def positions(self, language_model: Any, ids: mx.array, pictures: list[Picture]) -> Inputs:
        """Return the language model's keywords that only the whole prompt decides."""
        return {}


class Llava(Family):
    def count_tokens(self, num_patches: int) -> int:
        keeps_class_token = self.config.vision_feature_select_strategy != "default"
        return num_patches + int(keeps_class_token)


class Idefics3(Family):
    picture_inputs = ("pixel_values", "pixel_attention_mask")
    axis = 1

    def count_tokens(self, num_patches: int) -> int:
        return num_patches // int(self.config.scale_factor) ** 2


class Qwen(Family):
    """One row a patch. A picture's tokens have positions in its grid, and shift all later ones."""

    picture_inputs = ("pixel_values", "image_grid_thw")
    pads_heads = True

    @property
    def image_token(self) -> int:
        return int(self.config.image_token_id)

    def _split(self, inputs: Inputs) -> list[Picture]:
        pixels, grids = inputs["pixel_values"], inputs["image_grid_thw"]
        edges = [0, *accumulate(math.prod(grid) for grid in grids.tolist())]
        merged = self.config.vision_config.spatial_merge_size**2
        return [
            Picture(
                {"pixel_values": pixels[start:end], "image_grid_thw": grid[None]},
                (end - start) // merged,
                end - start,
            )
            for (start, end), grid in zip(pairwise(edges), grids, strict=True)
        ]

    def refusal(self, ids: Tokens, starts: list[int]) -> str | None:
        if all(start and ids[start - 1] == self.config.vision_start_token_id for start in starts):
            return None
        return "a picture does not follow the token that opens one, so its positions are unknown"

    def positions(self, language_model: Any, ids: mx.array, pictures: list[Picture]) -> Inputs:
        grids = [each.grid for each in pictures if each.grid is not None]
        joined = mx.array(np.concatenate(grids)) if grids else None
        position_ids, deltas = language_model.get_rope_index(ids, joined)
        return {"position_ids": position_ids, "rope_deltas": deltas}


class Qwen2(Qwen):
    pads_heads = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        tower, text = model.vision_tower.patch_embed.proj, model.language_model.model.norm
        self._has_one_dtype = tower.weight.dtype == text.weight.dtype

    def refusal(self, ids: Tokens, starts: list[int]) -> str | None:
        if starts and not self._has_one_dtype:
            return "the vision tower has another dtype, to which a picture promotes the text too"
        return super().refusal(ids, starts)


class Gemma3(Family):
    def mark(self, processor: Any) -> str:
        return str(processor.boi_token)

    def reserved_ids(self) -> set[Any]:
        return super().reserved_ids() | {self.config.pad_token_id or 0}

    def count_tokens(self, num_patches: int) -> int:
        return int(self.config.text_config.mm_tokens_per_image)

    def refusal(self, ids: Tokens, starts: list[int]) -> str | None:
        if starts and np.any(ids == (self.config.pad_token_id or 0)):
            return "the model embeds the padding token differently in a prompt with a picture"
        return None

    def is_bidirectional(self, has_token_types: bool) -> bool:
        return True


class Gemma4(Family):
    """Pictures of several sizes come as a list."""

    pads_heads = True

    @property
    def image_token(self) -> int:
        return int(self.config.image_token_id)

    def _split(self, inputs: Inputs) -> list[Picture]:
        return [self._picture({"pixel_values": pixels}) for pixels in inputs["pixel_values"]]

    def as_keywords(self, inputs: Inputs) -> Inputs:
        return {"pixel_values": [mx.asarray(inputs["pixel_values"])]}

    def count_tokens(self, num_patches: int) -> int:
        pooled = int(self.config.vision_config.pooling_kernel_size) ** 2
        return num_patches // pooled

    def token_types(self, prepared: Inputs) -> mx.array | None:
        if self.config.text_config.use_bidirectional_attention != "vision":
            return None
        return next((prepared[n] for n in TOKEN_TYPES if prepared.get(n) is not None), None)

    def is_bidirectional(self, has_token_types: bool) -> bool:
        return has_token_types

    def adapt(self, language_model: Any) -> None:
        compat.let_pictures_follow_a_prefix(language_model)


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
    """Find the family by the exact class, since a subclass may embed pictures in another way."""
    for name, family in FAMILIES.items():
        if type(model).__module__ == f"mlx_vlm.models.{name}.{name}":
            return family(model) if type(model).__name__ == "Model" else None
    return None
