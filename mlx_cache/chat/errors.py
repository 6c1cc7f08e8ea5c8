"""The mistakes that a request can have. The server gives each a status and a protocol's form."""

from mlx_cache.errors import InputError


class FieldError(InputError):
    """``path`` names the field, as in ``messages.3.content``, and ``rest`` ends the sentence."""

    def __init__(self, path: str, rest: str) -> None:
        super().__init__(path, rest)
        self.path, self.rest = path, rest

    def __str__(self) -> str:
        return (self.path + self.rest).removeprefix(": ")


class ContextOverflowError(InputError):
    """A prompt leaves no room for a reply. Agents know the wording, and shorten their history."""

    def __init__(self, num_tokens: int, context_length: int) -> None:
        super().__init__(num_tokens, context_length)
        # A prompt must leave room for one token of the reply.
        self.num_tokens, self.limit = num_tokens, context_length - (num_tokens == context_length)

    def __str__(self) -> str:
        return f"prompt is too long: {self.num_tokens} tokens > {self.limit} maximum"


def refusal(path: str, why: str = "is not supported") -> FieldError:
    return FieldError(path, f" {why}")
