"""``mlx-cache warm --repin``: pinning again what another version of mlx-lm pinned."""

import argparse
from typing import Any

from mlx_cache.api.prompts import open_prompt, warm
from mlx_cache.cli import flags, folder, prompt_forms
from mlx_cache.cli.output import counted, prefill_bar, print_json
from mlx_cache.errors import CacheError, InputError
from mlx_cache.models.tracked import TrackedModel
from mlx_cache.reuse.agreement import digest_of
from mlx_cache.reuse.manager import StoreManager
from mlx_cache.reuse.repinning import OutdatedPin, outdated_pins, unproven_pins


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--repin", action="store_true", help="pin again what another version of mlx-lm pinned")
    add("--id", help="with --repin: only this pin, on your word that it is this model's")


def run(args: argparse.Namespace) -> None:
    if prompt_forms.is_given(args):
        raise InputError("--repin takes its prompts from the pins, so give none")
    flags.cache_options(args)
    chosen_id = None if args.id is None else folder.whole_id(args)
    model, tokenizer = flags.load(args)
    options = flags.state_options(args) | flags.draft_options(args, model, tokenizer)
    with flags.open_cache(args, model, tokenizer, memory_limit=0) as (manager, tracked):
        store, runner = manager.store, open_prompt(manager, tracked, [0], options).runner
        pins = outdated_pins(store, runner, args.salt)
        unproven = unproven_pins(store, runner, args.salt)
        if chosen_id is not None:
            pins, unproven = [pin for pin in (*pins, *unproven) if pin.id == chosen_id], []
            if not pins:
                raise InputError(
                    f"the prompt {chosen_id} is not one that another version of mlx-lm pinned "
                    "for a model of this name and dtype, under this --salt"
                )
        held = runner.ranks.gather([digest_of(pin.tokens) for pin in pins])
        pins = [pin for pin in pins if all(digest_of(pin.tokens) in own for own in held)]
        pins.sort(key=lambda pin: digest_of(pin.tokens))  # each rank must take them in one order
        failures = [failure for pin in pins if (failure := _repin(manager, tracked, pin, options))]
        if failures:
            raise CacheError(
                f"{len(failures)} of {len(pins)} prompts keep their old pins: {'; '.join(failures)}"
            )
    _report(args, pins, unproven)


def _repin(
    manager: StoreManager, tracked: TrackedModel, pin: OutdatedPin, options: dict[str, Any]
) -> str | None:
    """Return what went wrong, if anything, so that one failure keeps no other from its pin."""
    try:
        with prefill_bar() as on_step:
            warm(manager, open_prompt(manager, tracked, pin.tokens, options), on_step, pin=True)
    except CacheError as error:
        return f"{pin.id} ({error})"
    return None if pin.release() else f"{pin.id} (the disk did not take the new pin)"


def _report(args: argparse.Namespace, pins: list[OutdatedPin], unproven: list[OutdatedPin]) -> None:
    num_tokens, left = sum(len(pin.tokens) for pin in pins), [pin.id for pin in unproven]
    if args.json:
        print_json({"repinned": len(pins), "prompt_tokens": num_tokens, "unproven": left})
        return
    print(f"Pinned {counted(len(pins), 'prompt')} again, {num_tokens:,} tokens.")
    if left:
        print(
            f"Left alone: {', '.join(left)}. These have this model's name, but other weights or "
            "options made them, or mlx-lm has changed the model's fields. "
            "To pin one again for this model, add --id and its id."
        )
