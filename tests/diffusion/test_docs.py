import re
from pathlib import Path

import mlx.core as mx

from tests.diffusion import tiny

PAGE = Path(__file__).parents[2] / "docs" / "diffusion.md"


def test_the_pages_examples_run(llada2):
    transformer, inputs = tiny.flux2()
    names = {
        "model": llada2,
        "prompt": [1, 2, 3],
        "transformer": transformer,
        "latents": mx.random.normal((1, 16, 8)),
        "text": inputs.pop("encoder_hidden_states"),
        **inputs,
    }
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL):
        exec(block, names)
    assert len(names["response"]) == 64
    assert names["features"].rows_computed < names["features"].rows_total
    assert names["outputs"].steps_computed < names["outputs"].steps_total
    assert len(names["chunks"]) == 10
