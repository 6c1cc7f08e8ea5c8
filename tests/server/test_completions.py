"""What only OpenAI's protocols have: samples, log-probabilities, plain prompts and references."""

import mlx_lm
import numpy as np
import openai
import pytest

from tests.server.support import running, user
from tests.support import cold, save_model

ASKED = {"model": "x", "messages": [user("Weather?")], "max_tokens": 5}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model("llama", tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


@pytest.fixture(scope="module")
def random_server(folder):
    with running(folder) as server:
        yield server


def choices(create, stream, **request):
    """Each choice's chunks, or the whole of it as one chunk."""
    reply, found = create(**request, stream=stream), {}
    for chunk in reply if stream else [reply]:
        for choice in chunk.choices:
            found.setdefault(choice.index, []).append(choice)
    return [found[index] for index in range(len(found))]


@pytest.mark.parametrize("stream", [False, True])
def test_n_samples_come_from_one_prefill_and_each_has_its_seeds_reply(random_server, stream):
    def texts(**options):
        found = choices(create, stream, **ASKED, temperature=2, extra_body=salt, **options)
        assert all(chunks[-1].finish_reason for chunks in found)
        said = [[c.delta if stream else c.message for c in chunks] for chunks in found]
        return ["".join(each.content or "" for each in chunks) for chunks in said]

    create, salt = random_server.openai.chat.completions.create, {"cache_salt": str(stream)}
    before = random_server.scheduler.stats()["shared_tokens"]
    three = texts(n=3, seed=1)
    length = random_server.chat(ASKED["messages"], max_tokens=1)["prompt_tokens"]
    assert random_server.scheduler.stats()["shared_tokens"] - before == 2 * (length - 1)
    assert three == [texts(seed=seed)[0] for seed in (1, 2, 3)]
    assert len(set(three)) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_are_mlx_lms_and_have_their_tokens(random_server, folder, stream):
    model, tokenizer = mlx_lm.load(folder)
    prompt = tokenizer.apply_chat_template(ASKED["messages"], add_generation_prompt=True)
    reply, logprobs = cold(model, prompt, max_tokens=5)
    create = random_server.openai.chat.completions.create
    (chunks,) = choices(create, stream, **ASKED, logprobs=True, top_logprobs=20)
    found = [entry for chunk in chunks for entry in chunk.logprobs.content]
    assert [entry.token for entry in found] == [tokenizer.decode([token]) for token in reply]
    top = [[each.logprob for each in entry.top_logprobs] for entry in found]
    np.testing.assert_allclose(top, -np.sort(-logprobs)[:, :20], atol=2e-4)
    with pytest.raises(openai.BadRequestError, match="top_logprobs"):
        create(**ASKED, logprobs=True, top_logprobs=21)


@pytest.mark.parametrize("stream", [False, True])
def test_a_text_completion_takes_ids_and_echoes(random_server, folder, stream):
    model, tokenizer = mlx_lm.load(folder)
    texts = ["Once upon", "a time"]
    expected = [text + mlx_lm.generate(model, tokenizer, text, max_tokens=5) for text in texts]
    # The SDK's type for a chunk wants a finish reason, which OpenAI's own chunks lack too.
    with openai.OpenAI(base_url=f"{random_server.url}/v1", api_key="none") as client:
        for prompt in (texts, list(map(tokenizer.encode, texts))):
            request = {"model": "x", "prompt": prompt, "max_tokens": 5, "echo": True}
            found = choices(client.completions.create, stream, **request)
            assert ["".join(chunk.text for chunk in chunks) for chunks in found] == expected
        for name, value in {"suffix": "a", "best_of": 2, "prompt": [1 << 33]}.items():
            with pytest.raises(openai.BadRequestError, match=name):
                client.completions.create(**request | {name: value}, stream=stream)


def test_the_model_list_has_the_context_length_of_the_config(random_server):
    assert random_server.openai.models.list().data[-1].context_length == 2048


def test_a_hosted_tool_is_refused_on_chat_too(server):
    with pytest.raises(openai.BadRequestError, match="Input tag 'web_search'"):
        server.openai.chat.completions.create(**ASKED, tools=[{"type": "web_search"}])


@pytest.mark.slow
def test_a_text_completion_keeps_the_space_that_it_begins_with(smollm2_folder):
    with running(smollm2_folder, "--no-drafts") as server:
        body = {"prompt": "The capital of France is", "max_tokens": 1}
        replies = [body | {"echo": True}, body | {"stop": " Paris"}]
        texts = [server.call("POST", "/v1/completions", b)["choices"][0]["text"] for b in replies]
    assert texts == ["The capital of France is Paris", ""]
