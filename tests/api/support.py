"""What the tests of batches share."""

import numpy as np

OPTIONS = {"max_tokens": [3, 5, 4, 2], "return_token_ids": True, "return_logprobs": True}


def assert_same_batch(ours, theirs):
    assert (ours.texts, ours.token_ids) == (theirs.texts, theirs.token_ids)
    np.testing.assert_allclose(
        np.concatenate(ours.logprobs), np.concatenate(theirs.logprobs), atol=2e-4
    )
