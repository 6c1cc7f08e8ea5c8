"""The server gives stock mlx-vlm's logprobs for pictures, and stock mlx-lm's for text."""

import asyncio
import contextlib
import functools
import gc
import http.client
import itertools
import json
import shutil
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import mlx.core as mx
import mlx_lm
import mlx_vlm
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlx_cache import CacheEngine, vlm
from mlx_cache.chat.templates import picture_files, pictures
from mlx_cache.engine import policy
from mlx_cache.engine.decoding import BatchDecoder
from mlx_cache.engine.thread import EngineThread
from mlx_cache.errors import CacheError, InputError
from mlx_cache.models.batching.batches import Batching, MixedBatch, batching_verdict
from mlx_cache.models.loading.models import LoadSettings
from mlx_cache.models.loading.served import ModelKey, load_replacing
from mlx_cache.models.vision import reader
from mlx_cache.models.vision.prompt import Embedded
from mlx_cache.reuse.ranks import Ranks
from tests.engine.drafts.support import with_cheap_passes
from tests.models.vision import tiny
from tests.models.vision.serving import BIAS, TEMPLATE, ask, body, logprobs, parts, stock, url_of
from tests.models.vision.tiny import picture
from tests.picture_host import hosting
from tests.server.support import ROUTES, running, until, user
from tests.support import in_4_bits, save_model

pytestmark = pytest.mark.slow

A, B, C = picture(1), picture(2, (16, 32)), picture(3, (40, 40))
TEXT = "Some words that come before any picture. "
CHEAP = ("idefics3", "qwen3_5", "gemma3")
FAMILIES = [n if n in CHEAP else pytest.param(n, marks=pytest.mark.full) for n in tiny.CACHED]
# mlx-lm has no model for the first two, and the last lacks a field that its config needs.
ONLY_MLX_VLM = ("idefics3", "smolvlm", "qwen3_vl_moe")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mlx_vlm.utils, "load_processor", tiny.load_processor)
        yield functools.cache(lambda name: tiny.save(name, root / name, TEMPLATE))


def record(monkeypatch, owner, name, note):
    """A list that gets ``note`` of each call's result and arguments."""
    function, notes = getattr(owner, name), []

    def recorded(*args, **kwargs):
        result = function(*args, **kwargs)
        notes.append(note(result, *args))
        return result

    monkeypatch.setattr(owner, name, recorded)
    return notes


def together(server, monkeypatch, bodies):
    """The replies to requests that reach the scheduler at one moment."""
    jobs, submit = [], EngineThread.submit
    barrier = threading.Barrier(len(bodies), lambda: submit(server.scheduler, *jobs), 60)

    def wait(_, job):
        jobs.append(job)
        barrier.wait()

    with monkeypatch.context() as patch, ThreadPoolExecutor(len(bodies)) as pool:
        patch.setattr(EngineThread, "submit", wait)
        return list(pool.map(functools.partial(server.call, "POST", ROUTES["chat"]), bodies))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_is_served_beside_other_requests_and_hits_after_a_restart(
    name, saved, tmp_path, monkeypatch
):
    folder, oracle = saved(name), stock(saved(name))
    asked = [(TEXT, A, "What?"), ("See ", B, " and ", C, "."), (TEXT, A, "Why, then?"), ("Hi.",)]
    widths = record(monkeypatch, MixedBatch, "step", lambda logits, *_: len(logits))
    monkeypatch.setattr(policy, "_is_decode_due", lambda *_: False)  # so that all decode together
    # With so short a stall, each step has 16 tokens, and most would end inside a picture.
    with running(folder, "--max-stall", 0.001, cache_dir=tmp_path, block_size=8) as server:
        replies = together(server, monkeypatch, [body(*each, max_tokens=12) for each in asked])
        shared_tokens = server.scheduler.stats()["shared_tokens"]
        runner, vision = server.scheduler.runner, server.scheduler._parts.vision
        assert (runner is vision) == (name in ONLY_MLX_VLM)
        assert vision.footprint.needs_segments(2048, 1 << 20)
        assert {batching_verdict(each).batching for each in (runner, vision)} == {Batching.UNPADDED}
    assert max(widths) == len(asked)
    assert shared_tokens > len(TEXT)
    for reply, items in zip(replies, asked[: 4 if name in ONLY_MLX_VLM else 3], strict=False):
        oracle.check(reply, *items)

    asked = ("See ", B, " and ", C, " again.")
    end = tiny.shared(name).spans("<|start|>user:See @ and @", [B, C])[-1][1]
    with running(folder, cache_dir=tmp_path, block_size=8) as server:
        reply = ask(server, *asked)
    oracle.check(reply, *asked)
    assert reply["cache"]["tier"] == "disk"
    assert reply["cache"]["cached_tokens"] >= end

    with CacheEngine(oracle.model, oracle.processor, cache_dir=tmp_path, block_size=8) as engine:
        how = {"max_tokens": 1, "engine": engine}
        result = vlm.generate(oracle.model, oracle.processor, *oracle.prompt(*asked), **how)
    assert result.reuse.cached_tokens == result.prompt_tokens - 1


@pytest.mark.parametrize(
    "name",
    [
        n if n == "qwen3_5" else pytest.param(n, marks=pytest.mark.full)
        for n in tiny.CACHED
        if n not in ONLY_MLX_VLM
    ],
)
def test_text_keeps_mlx_lms_model_and_entries_and_no_weight_is_held_twice(name, saved, tmp_path):
    folder = saved(name)
    model, tokenizer = mlx_lm.load(str(folder))
    prompt = tokenizer.encode(stock(folder).prompt(TEXT)[0])
    with CacheEngine(model, tokenizer, cache_dir=tmp_path) as engine:
        engine.prefill(prompt)
    with running(folder, cache_dir=tmp_path) as server:
        reply = ask(server, TEXT)
        held = server.scheduler.stats()["weights_bytes"]
    assert reply["cache"]["cached_tokens"] == len(prompt) - 1
    biased = mlx_lm.sample_utils.make_logits_processors({int(t): b for t, b in BIAS.items()})
    steps = mlx_lm.generate.__globals__["generate_step"](
        mx.array(prompt), model, max_tokens=4, logits_processors=biased
    )
    np.testing.assert_allclose(logprobs(reply), [p[t].item() for t, p in steps], atol=3e-4)
    once = sum(weight.nbytes for _, weight in tree_flatten(model.parameters()))
    assert held == pytest.approx(once, rel=0.01)


def test_a_weight_that_the_libraries_convert_differently_is_not_shared(saved, monkeypatch):
    folder, kind = saved("qwen3_5"), mlx_lm.models.qwen3_5.Model
    sanitize = kind.sanitize

    def doubled(self, weights):
        return {k: 2 * w if "mlp" in k else w for k, w in sanitize(self, weights).items()}

    monkeypatch.setattr(kind, "sanitize", doubled)
    with running(folder) as server:
        stock(folder).check(ask(server, A, "What?"), A, "What?")


@pytest.mark.parametrize("name", ["qwen3_5", pytest.param("gemma3", marks=pytest.mark.full)])
@pytest.mark.parametrize("stores", [True, False])
def test_a_suspended_request_goes_on_with_its_own_answer(name, stores, saved, monkeypatch):
    next_step, positions = policy.next_step, [32, 80]

    def suspending(board):
        for each in board.running:
            if positions and each.position >= positions[0]:
                del positions[0]
                return policy.Suspend(each.id)
        return next_step(board)

    monkeypatch.setattr(policy, "next_step", suspending)
    asked = ("See ", C, " and ", B, ".")
    with running(saved(name), "--prefill-step-size", 16) as server:
        reply = ask(server, *asked, max_tokens=40, cache_store=stores)
        assert server.scheduler.stats()["suspensions"] == 2
    assert reply["usage"]["prompt_tokens"] < 80
    stock(saved(name)).check(reply, *asked)


def screenshots(route, images):
    """An agent's history, in which a tool has returned each of these pictures."""
    history = [user("Look.")]
    for number, image in enumerate(images):
        call, url = f"call{number}", url_of(image)
        if route == "chat":
            function = {"name": "look", "arguments": "{}"}
            history += [
                {"role": "assistant", "tool_calls": [{"id": call, "function": function}]},
                {"role": "tool", "tool_call_id": call, "content": parts("Here:", image)},
            ]
        elif route == "messages":
            source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
            blocks = [{"type": "text", "text": "Here:"}, {"type": "image", "source": source}]
            use = {"type": "tool_use", "id": call, "name": "look", "input": {}}
            history += [
                {"role": "assistant", "content": [use]},
                user([{"type": "tool_result", "tool_use_id": call, "content": blocks}]),
            ]
        else:
            output = [
                {"type": "input_text", "text": "Here:"},
                {"type": "input_image", "image_url": url},
            ]
            history += [
                {"type": "function_call", "call_id": call, "name": "look", "arguments": "{}"},
                {"type": "function_call_output", "call_id": call, "output": output},
            ]
    return history


def test_each_turn_processes_and_embeds_only_the_new_screenshot(saved, monkeypatch):
    seen = record(monkeypatch, Embedded, "see_next", lambda has_seen, *_: has_seen)
    threads = record(monkeypatch, pictures, "decode", lambda *_: threading.current_thread().name)
    monkeypatch.setattr(reader, "_MAX_PIXEL_NBYTES", 1)  # only the latest pixels are kept
    images = [A, B, C]
    with running(saved("qwen3_5")) as server:
        chat = server.openai.chat.completions.create(
            model="x", max_tokens=1, messages=screenshots("chat", images[:1])
        )
        assert (sum(seen), len(threads)) == (1, 1)
        history = screenshots("messages", images[:2])
        message = server.anthropic.messages.create(model="x", max_tokens=1, messages=history)
        count = server.anthropic.messages.count_tokens(model="x", messages=history)
        assert (sum(seen), len(threads)) == (2, 2)
        response = server.openai.responses.create(
            model="x", max_output_tokens=1, input=screenshots("responses", images)
        )
        assert (sum(seen), len(threads)) == (3, 3)
        # The store has lost them, so the tower needs pixels that are no longer at hand.
        server.call("DELETE", "/cache")
        messages = screenshots("chat", images)
        again = server.call("POST", ROUTES["chat"], body() | {"messages": messages})
        assert sum(seen) == 6
    assert all(name.startswith("mlx-cache-pictures") for name in threads)
    assert count.input_tokens == message.cache["prompt_tokens"]
    assert message.cache["cached_tokens"] >= chat.usage.prompt_tokens - len("assistant:") - 2
    assert response.cache["cached_tokens"] >= count.input_tokens - len("assistant:") - 2
    oracle = stock(saved("qwen3_5"))
    turn = f"<|start|>assistant:<|end|><|start|>tool:Here:{oracle.mark}<|end|>"
    oracle.check_prompt(again, f"<|start|>user:Look.<|end|>{3 * turn}<|start|>assistant:", images)


@pytest.fixture(scope="module")
def server(saved):
    with running(saved("idefics3")) as clients:
        yield clients


def refusal(server, *items):
    response = server.http("POST", ROUTES["chat"], body(*items))
    assert response.status == 400
    return json.loads(response.text)["error"]["message"]


def test_text_that_names_a_pictures_token_stays_text(server, saved):
    reply = ask(server, A, "What is <image>?")
    stock(saved("idefics3")).check(reply, A, "What is <\u200bimage>?")
    schema = {"type": "object", "properties": {"<image>": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    assert server.http("POST", ROUTES["chat"], body(A, "?") | {"tools": tools}).status == 200


def test_a_picture_is_turned_upright_as_by_mlx_vlm(server, saved):
    exif = B.getexif()
    exif[0x0112] = 6  # the orientation
    url, oracle = url_of(B, "jpeg", exif=exif), stock(saved("idefics3"))
    oracle.check_prompt(ask(server, (url,), "?"), oracle.prompt(B, "?")[0], [url])


def test_slow_picture_hosts_hold_up_nobody_and_are_left_when_their_clients_hang_up(server):
    def trickle():
        return itertools.chain([b"HTTP/1.0 200 OK\r\n\r\n"], itertools.repeat(b"x"))

    with hosting() as host:
        with contextlib.ExitStack() as stack:
            for _ in range(40):
                client = http.client.HTTPConnection("127.0.0.1", server.port)
                stack.callback(client.close)
                client.request("POST", ROUTES["chat"], json.dumps(body((host.answer(trickle()),))))
            until(lambda: len(host.paths) == 40, 20)
            assert ask(server, TEXT)["choices"]
            assert ask(server, A, "?")["choices"]
            assert not host.abandoned
        until(lambda: len(host.abandoned) == 40, 20)


def test_a_users_bad_picture_is_refused_and_a_tools_gets_a_note(server, saved, monkeypatch):
    bad = ("data:image/png;base64,AAAA",)
    why = "cannot read an image: it is none of PNG, JPEG, WEBP, GIF, BMP, TIFF"
    assert refusal(server, bad) == why
    messages = [{"role": "tool", "content": parts(bad)}]
    reply = server.call("POST", ROUTES["chat"], body() | {"messages": messages})
    prompt = f"<|start|>tool:[image omitted: {why}]<|end|><|start|>assistant:"
    stock(saved("idefics3")).check_prompt(reply, prompt, None)
    assert "may have 256" in refusal(server, *[bad] * (picture_files.MAX_PICTURES + 1))


def test_a_flag_turns_picture_urls_off(server, saved):
    with hosting() as host, running(saved("idefics3"), "--no-picture-urls") as closed:
        url = host.serve(A)
        stock(saved("idefics3")).check(ask(server, (url,), "?"), A, "?")
        assert "--no-picture-urls" in refusal(closed, (url,))
        assert logprobs(ask(closed, A, "?"))
        assert len(host.paths) == 1


def test_replies_go_on_between_two_pictures(saved, monkeypatch):
    steps = record(monkeypatch, policy, "next_step", lambda step, *_: type(step))
    see_next = Embedded.see_next

    def noted(*args):
        if has_seen := see_next(*args):
            steps.append("tower")
        return has_seen

    monkeypatch.setattr(Embedded, "see_next", noted)
    with running(saved("idefics3"), "--max-stall", 0.001) as server:
        together(server, monkeypatch, [body("Hi.", max_tokens=60), body(TEXT, A, B, C, "?")])
    towers = [at for at, step in enumerate(steps) if step == "tower"]
    assert len(towers) >= 3  # and one for each block that outlasts the stall
    assert all(policy.Decode in steps[a:b] for a, b in itertools.pairwise(towers))


def test_quantized_state_is_as_in_mlx_vlm(saved):
    flags = "--kv-bits", 8, "--kv-group-size", 32, "--quantized-kv-start", 0
    flags += "--prefill-step-size", 32
    options = {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 0, "prefill_step_size": 32}
    oracle = stock(saved("qwen3_5"))
    with running(saved("qwen3_5"), *flags) as server:
        for question in ("What?", "Why?"):
            reply = ask(server, TEXT, C, question)
            oracle.check_prompt(reply, *oracle.prompt(TEXT, C, question), **options)
    assert reply["cache"]["cached_tokens"] > len(TEXT)


def test_a_prompt_in_one_pass_is_charged_plain_and_then_quantized(saved, monkeypatch):
    flags = "--kv-bits", 8, "--kv-group-size", 32, "--quantized-kv-start", 0
    kinds = record(
        monkeypatch, BatchDecoder, "leave", lambda _, __, s: set(map(type, s.request.cache))
    )
    prompts = record(monkeypatch, pictures, "require_room", lambda _, prompt, __: prompt.vision)
    flags += "--prefill-step-size", 32, "--total-memory", "100MB"
    with running(saved("gemma3"), *flags) as server:
        assert logprobs(ask(server, TEXT, A, "What?"))
        server.scheduler.await_commits()
        fitting = server.scheduler.fitting_length
        assert fitting(prompts[0]) < fitting() / 2
    assert "QuantizedKVCache" in {kind.__name__ for kind in kinds[0]}


@pytest.mark.parametrize("name", ["gemma3", pytest.param("qwen3_5", marks=pytest.mark.full)])
def test_attention_in_segments_sees_pictures_alike(name, saved):
    with running(saved(name)) as server:
        vision = server.scheduler._parts.vision
        vision.footprint = replace(vision.footprint, segments_nbytes=1, segment_key_nbytes=0)
        assert vision.footprint.needs_segments(2, 2)
        stock(saved(name)).check(ask(server, TEXT, C, "What?"), TEXT, C, "What?")


def test_the_tower_is_within_the_memory_bound(saved):
    large = picture(4, (64, 64))
    with running(saved("qwen3_5")) as server:
        ask(server, "Hi.")
        without = server.scheduler.stats()["predicted_peak_bytes"]
        ask(server, large, "?")
        stats = server.scheduler.stats()
    assert without < stats["predicted_peak_bytes"]
    assert stats["measured_peak_bytes"] <= stats["predicted_peak_bytes"]
    with running(saved("qwen3_5"), "--total-memory", "4MB") as server:
        assert logprobs(ask(server, A, "?"))
        assert "--total-memory is 4 MB: send smaller images" in refusal(server, large, "?")


def test_the_tower_comes_with_a_picture_and_gives_way_to_text(saved, tmp_path):
    folder = shutil.copytree(saved("qwen3_5"), tmp_path / "model")
    with running(folder) as server:
        core, tower = server.scheduler._model, server.scheduler._parts.vision.tower
        assert logprobs(ask(server, "Hi."))
        assert not tower.is_loaded
        for image in (A, B):
            stock(folder).check(ask(server, image, "?"), image, "?")
            assert logprobs(ask(server, "There is room."))
            assert tower.is_loaded
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(tower, "nbytes", core.bound.shared_nbytes)
                assert logprobs(ask(server, "Now there is none."))
            assert not tower.is_loaded
            assert not any(w.size for _, w in tree_flatten(tower._model.vision_tower.parameters()))
        weights = mx.load(str(saved("qwen3_5") / "model.safetensors"))
        weights["vision_tower.blocks.0.norm1.weight"] += 1
        mx.save_safetensors(str(tmp_path / "new.safetensors"), weights, {"format": "mlx"})
        (tmp_path / "new.safetensors").replace(folder / "model.safetensors")
        with pytest.raises(CacheError, match="files have changed"):
            server.scheduler.call(tower.load)


def test_a_4_bit_bfloat16_model_sees_as_in_mlx_vlm_and_hits(saved, tmp_path):
    folder = in_4_bits(shutil.copytree(saved("qwen3_5"), tmp_path / "model"))
    oracle = stock(folder)
    with running(folder, "--dtype", "bfloat16") as server:
        for question in ("What?", "Why?"):
            reply = ask(server, TEXT, A, question, max_tokens=1)
            oracle.check_prompt(reply, *oracle.prompt(TEXT, A, question), tolerance=0.07)
    assert reply["cache"]["cached_tokens"] > len(TEXT)


def test_a_model_whose_vision_fails_to_load_is_served_for_text(saved, tmp_path, caplog):
    folder = shutil.copytree(saved("qwen3_5"), tmp_path / "blind")
    weights = mx.load(str(saved("qwen3_5") / "model.safetensors"))
    del weights["vision_tower.blocks.0.norm1.weight"]
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    with running(folder) as server:
        noted = ask(server, "[image omitted: this model cannot read it]")
        assert logprobs(ask(server, A)) == pytest.approx(logprobs(noted), abs=3e-4)
    assert "for text only: Missing 1 parameters" in caplog.text


def test_a_tower_that_does_not_fit_is_left_out(saved, caplog):
    def make_room(nbytes):
        if nbytes > text_nbytes:
            raise InputError("there is no room")

    folder = saved("qwen3_5")
    text_nbytes = sum(w.nbytes for _, w in tree_flatten(mlx_lm.load(str(folder))[0].parameters()))
    assert load_replacing(ModelKey("x", folder), LoadSettings(), make_room, Ranks()).vision is None
    assert "for text only: there is no room" in caplog.text


def test_another_model_frees_both_models(saved, tmp_path):
    with running(saved("qwen3_5")) as server:
        ask(server, A, "?")
        renderer = server.service.models.loaded()  # as a request that is being rendered holds it
        tower = weakref.ref(server.scheduler._parts.vision.original.vision_tower)
        server.chat([user("Hi.")], max_tokens=1, model=str(save_model("llama", tmp_path)))
        gc.collect()
        assert tower() is None
        assert renderer.info.vision_processor


def test_without_the_extra_the_error_names_it(saved, monkeypatch, caplog):
    folders = saved("idefics3"), saved("qwen3_5")
    for module in [name for name in sys.modules if name.startswith("mlx_cache.models.vision.")]:
        monkeypatch.delitem(sys.modules, module)
        monkeypatch.delattr(module)
    monkeypatch.setitem(sys.modules, "mlx_vlm", None)
    with pytest.raises(ValueError, match=r"pip install '\.\[vlm\]'"), running(folders[0]):
        pass
    with running(folders[1]) as server:
        assert server.chat([user("Hi.")], max_tokens=1)
    assert "pip install '.[vlm]'" in caplog.text


@pytest.mark.parametrize("name", FAMILIES)
def test_the_librarys_chats_see_pictures(name, saved):
    async def cell(*items):
        """As in a notebook, whose loop is running."""
        return engine.chat(**body(*items))

    oracle, asked = stock(saved(name)), [(TEXT, A, "What?"), (TEXT, A, "Why, then?"), ("Hi.",)]
    with CacheEngine(oracle.model, oracle.processor) as engine:
        replies = [asyncio.run(cell(*asked[0]))]
        replies += [asyncio.run(engine.achat(**body(*items))) for items in asked[1:]]
    for reply, items in zip(replies, asked, strict=True):
        choice = {"logprobs": {"content": list(map(vars, reply.logprobs))}}
        oracle.check({"choices": [choice], "usage": vars(reply.reuse)}, *items)
    assert replies[1].reuse.cached_tokens > len(TEXT)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_to_a_picture_is_drafted(name, saved):
    with with_cheap_passes(), running(saved(name)) as server:
        replies = [ask(server, TEXT, A, "What?", max_tokens=length) for length in (15, 30)]
    assert replies[1]["cache"]["drafted_tokens"] >= 10
    for reply in replies:
        stock(saved(name)).check(reply, TEXT, A, "What?")


@pytest.mark.full
def test_an_adapter_gets_the_same_text_and_the_base_sees_pictures_again_after_it(saved, tmp_path):
    folder = saved("gemma3")
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), {})
    (tmp_path / "adapter_config.json").write_text('{"fine_tune_type": "full"}')
    with running(folder) as server:
        text = logprobs(ask(server, TEXT))
        assert logprobs(ask(server, TEXT, adapters=str(tmp_path))) == pytest.approx(text, abs=1e-4)
        assert server.scheduler.info.vision_processor is None
        stock(folder).check(ask(server, TEXT, A, "What?"), TEXT, A, "What?")
