"""Tiny transformers models, and their own answers as the oracle."""

import numpy as np
import transformers

from tests.store.backends.support import torch_on

SIZE = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
}


def tiny(device="cpu", arch="llama", **changes):
    torch_on(device).manual_seed(0)
    config = transformers.AutoConfig.for_model(
        arch, **SIZE | {"eos_token_id": None, "sliding_window": None} | changes
    )
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


def check(engine, model, prompt, **options):
    """Generate through the engine, and hold the result to the model's own."""
    torch = torch_on("cpu")
    options |= {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    torch.manual_seed(1)
    ours = engine.generate(prompt, **options)
    torch.manual_seed(1)
    theirs = model.generate(torch.tensor([prompt], device=model.device), **options)
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    np.testing.assert_allclose(
        torch.cat(ours.logits).cpu(), torch.cat(theirs.logits).cpu(), atol=2e-4
    )
    return ours.sequences[0].tolist(), engine.last_reuse
