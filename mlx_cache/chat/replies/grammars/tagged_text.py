"""The grammar of a string that stands between tags, and may itself hold them.

As in the reply's parser, a closing tag is text unless another of the call's tags follows it."""

from mlx_cache.chat.formats import TAG, CallFormat
from mlx_cache.chat.replies.grammars.rules import ANY_BYTES, ANY_TEXT, Rules, not_starting, quoted

_BLANK = r"/[ \t\r\n]*/"


class TaggedText:
    """``end`` is the markup after a value. Each expression includes it."""

    def __init__(self, rules: Rules, form: CallFormat, end: str) -> None:
        self._rules, self._form, self._end = rules, form, end
        self._before_key, self._after_value = form.before_key.strip(), form.after_string.strip()
        self._after_last = TAG.findall(form.after_arguments + form.end)  # any of them ends a call
        self._has_tokens = self._after_value in rules.vocabulary.special
        sequels = " | ".join(map(quoted, (self._before_key, *self._after_last)))
        self._closed = f"{ANY_BYTES} {quoted(self._after_value)} {_BLANK}"
        self._text = not_starting(f"{self._closed} ({sequels})")
        opener = quoted(self._before_key.removesuffix("="))  # other XML gives the tag attributes
        unclosed = f"~({ANY_BYTES} {quoted(self._after_value)} {ANY_BYTES})"
        self._opened = f"({ANY_BYTES} {opener} ({unclosed}))"

    def matching(self, pattern: str) -> str:
        return self._rules.until(f"({pattern} & {self._text})", self._end)

    def free(self) -> str:
        rules, text, end = self._rules, self._text, self._rules.markup(self._end)
        if self._has_tokens:
            goes_on = f"{self._run(first=f'{text} & ~{_BLANK}')} | {rules.terminal(_BLANK)}"
            return rules.rule(f"{self._run()} {end} (({goes_on}) {end})*")
        last = f"({text} & ~{self._opened})" if self._may_let_go() else text
        return rules.rule(f"{self._up_to_last_token()} {rules.until(last, self._end)}")

    def in_doubt(self) -> str | None:
        """Allow a string that opens a tag of its own or has a call's closing tags on one line, and
        all that follows it. Only the rest of the reply shows where the string ends. So the model
        writes what it likes from there, and the parser checks the call."""
        rules = self._rules
        if not self._may_let_go():
            return None
        anything = rules.terminal(ANY_TEXT)
        rest = f"{anything} ({self._token()} {anything})*"
        if not self._has_tokens:
            head = f"({self._text} & {self._opened}) {quoted(self._after_value)} {_BLANK}"
            quote = f"{self._text} {quoted(self._after_value)} / */ {quoted(self._after_last[0])}"
            head = rules.rule(rules.terminal(f'({head} "<") | ({quote})'), "[lazy]")
            return rules.rule(f"{self._up_to_last_token()} {head} {rest}")
        blank, end = rules.terminal(_BLANK), rules.markup(self._end)
        opener = f"{rules.markup(self._before_key)} {rules.terminal(self._text)} "
        opener += f" {blank} ".join(map(rules.markup, TAG.findall(self._form.before_string)))
        sequel = rules.either(map(rules.markup, (self._before_key, *self._after_last)))
        before = f"({self._run()} | {self.free()} {self._run(first=f'{self._text} & ~{_BLANK}')})"
        return rules.rule(f"{before} {opener} {self._run()} {end} {blank} {sequel} {rest}")

    def _may_let_go(self) -> bool:
        """Free text can only be ended by a special token."""
        return any(tag in self._rules.vocabulary.special for tag in self._after_last)

    def _token(self, *, may_close: bool = True) -> str:
        """Allow any special token, or nothing if there is none. llguidance reads a token as only
        one of two ranges that overlap, so the format's own tokens are listed apart."""
        rules, form = self._rules, self._form
        markup = form.opening + form.before_key + form.before_string + form.after_string
        own = rules.vocabulary.split(markup + form.after_arguments + form.end)[1::2]
        closing = () if may_close else rules.vocabulary.split(self._after_value)
        choices = [rules.special_except(own), *(rules.markup(t) for t in own if t not in closing)]
        choices = list(dict.fromkeys(choices))
        return rules.either(filter(None, choices)) if any(choices) else ""

    def _run(self, first: str | None = None) -> str:
        """Allow text and special tokens, without the closing token."""
        rules = self._rules
        token, text = self._token(may_close=False), rules.terminal(self._text)
        return rules.rule(f"{rules.terminal(first or self._text)} ({token} {text})*")

    def _up_to_last_token(self) -> str:
        rules = self._rules
        token = self._token(may_close=False)
        text = rules.terminal(f"{self._text} & ~({self._closed})")
        return rules.rule(f"({text} {token})*") if token else ""
