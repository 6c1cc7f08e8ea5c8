"""The terms in which ``families.py`` describes how a model lays out its reply."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
SLOT = re.compile(r"(\$(?:name|id|index|type))")
# The calls that a template is asked to render, so that their markup can be recognized.
TRIAL_NAME, TRIAL_ARGUMENTS = "nzq", {"azq": "vzq", "zzq": 7001}

_FIRST_CALL = "start before_name nzq after_name before_key azq before_string vzq after_string"
_FIRST_CALL += " between_arguments before_key zzq before_other 7001 after_other after_arguments"
_SECOND_CALL = "between_calls before_name nzq after_name after_arguments"


@dataclass(frozen=True)
class ThinkingMarkers:
    start: str
    end: str
    # The line breaks that the template puts after the start, before the end, and after the end.
    padding: tuple[str, str, str] = ("\n", "\n", "\n\n")
    is_rendered: bool = False  # many a model has the tokens, and never thinks


@dataclass(frozen=True)
class Channels:
    """A reply that is a series of messages, each under a header that says what it holds."""

    thinking: str
    answer: str
    aside: str  # text for the user, before a call
    calls: tuple[str, ...]  # first the template's header, then others that the model writes
    between: str  # two messages; its first tag ends a message
    last_tags: tuple[str, ...]  # which end the reply; the first of them follows a call
    has_several_calls: bool = True


@dataclass(frozen=True)
class CallFormat:
    """The pieces of markup around the names, keys and values of a reply's calls. The parser takes
    any white space in them, and the grammar writes them as they are."""

    start: str
    before_name: str
    after_name: str
    before_key: str
    before_string: str
    after_string: str
    before_other: str  # before a value that is not a string
    after_other: str
    between_arguments: str
    after_arguments: str
    between_calls: str | None  # None if the template takes one call in a message
    end: str
    # "json" and "python" escape their strings, "quoted" has its own quotes at every depth, and
    # "tags" has bare text for a string and JSON for any other value.
    syntax: Literal["json", "python", "quoted", "tags"]
    channels: Channels | None = None
    call_id: str = "$id"  # the id that the template expects back
    verbatim: tuple[str, str] = ("", "")  # a further pair of markers that a string may stand in
    is_marked: bool = True  # if not, only an offered tool's name makes it a call
    is_sorted: bool = False  # the template sorts the arguments
    is_escaped: bool = True  # if not, the template leaves a string's quotes and backslashes bare
    prefers_strings: bool = False  # so 7 is a string, unless a schema says otherwise
    can_be_forced: bool = True

    @property
    def opening(self) -> str:
        return self.start + self.before_name

    @property
    def marker(self) -> str:
        """Return what announces a call. Without one, a call opens a message or follows a call."""
        if self.channels or self.opening.startswith("{"):
            return ""
        # Kimi K3's first tag also begins its thinking and its text, so the marker needs its second.
        tags = re.match(rf"({TAG.pattern})(\w+<\|\w+\|>)?", self.opening)
        return tags[0] if tags else self.opening

    @property
    def message_ends(self) -> tuple[str, ...]:
        """Return the tags that show that a message has ended, if the reply has channels."""
        if not (channels := self.channels):
            return ()
        starts = TAG.findall(channels.answer)[:-1]
        return (*TAG.findall(channels.between), *channels.last_tags, *starts)

    @property
    def is_envelope(self) -> bool:
        """Tell whether the name and the arguments are the fields of one JSON object."""
        return '"name"' in self.before_name

    @property
    def is_bare(self) -> bool:
        """Tell whether a call is JSON that nothing sets apart from an answer."""
        return not (self.marker or self.channels)

    def as_rendered(self, text: str) -> "CallFormat | None":
        """Return this format with the white space that it has in a template's rendering of two
        trial calls, of which the second has no arguments. Return None if they are not in it."""
        for second in (_SECOND_CALL, ""):
            if found := re.search(self._pattern(f"{_FIRST_CALL} {second} end".split()), text):
                pieces: dict[str, Any] = {"between_calls": None, **found.groupdict()}
                return replace(self, **pieces)
        return None

    def _pattern(self, words: list[str]) -> str:
        parts, quote = [], "[\"']" if self.syntax == "python" else '"'
        for at, word in enumerate(words):
            markup = getattr(self, word, word)
            letters = (r"\w+" if len(c) > 1 else re.escape(c) for c in _letters(markup))
            loose = "".join(rf"\s*{letter}" for letter in letters).replace('"', quote) + r"\s*?"
            if not hasattr(self, word) or "$" in markup:
                parts.append(loose if "$" in markup else word)
            else:
                parts.append(f"(?P={word})" if word in words[:at] else f"(?P<{word}>{loose})")
        return rf"(?=\S){''.join(parts)}(?!\s)"


def call_format(
    calls: str, call: str, syntax: Any, string: str = "", other: str = "", **options: Any
) -> CallFormat:
    """Make a format from its patterns. ``calls`` holds ``$calls``, each of which is a ``call``
    with a ``$name`` and ``$arguments``. An argument has a ``$key`` and a ``$value``, and is laid
    out as ``string`` or as ``other``. By default, each call has all of ``calls`` around it."""
    usual = {
        "json": ('"$key": "$value"', '"$key": $value', ", "),
        "python": ('$key="$value"', "$key=$value", ", "),
        "quoted": (string, "$key:$value", ","),
        "tags": (string, other or string, ""),
    }
    string, other, between_arguments = string or usual[syntax][0], *usual[syntax][1:]
    start, end = calls.split("$calls")
    before_arguments, after_arguments = call.split("$arguments")
    before_name, _, after_name = before_arguments.rpartition("$name")
    before_key, before_string, after_string = re.split(r"\$key|\$value", string)
    _, before_other, after_other = re.split(r"\$key|\$value", other)
    options = {"between_arguments": between_arguments, "between_calls": end + start} | options
    return CallFormat(
        *(start, before_name, after_name, before_key, before_string, after_string),
        *(before_other, after_other),
        after_arguments=after_arguments,
        end=end,
        syntax=syntax,
        **options,
    )


def _letters(markup: str) -> list[str]:
    return re.findall(r"\$[a-z]+|\S", markup)
