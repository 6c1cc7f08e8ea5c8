"""Example values of the request types that the official clients declare."""

import collections.abc
import itertools
import types
import typing

import typing_extensions as extensions

SHOWN = "sample"  # the value of every text


def samples(hint, optional, depth=0):
    """Values of the type, in which each member of each union in it appears at least once.
    ``optional`` says whether optional fields are "given", "null" or "absent"."""
    origin, arguments = extensions.get_origin(hint), extensions.get_args(hint)
    if origin in (extensions.Required, extensions.NotRequired, extensions.Annotated):
        return samples(arguments[0], optional, depth)
    if origin in (typing.Literal, extensions.Literal):
        return list(arguments[:4])
    if origin in (typing.Union, types.UnionType):
        return [value for member in arguments for value in samples(member, optional, depth)]
    if "InputSchema" in getattr(hint, "__name__", ""):  # passed on as it is, with any null in it
        return [{}]
    if extensions.is_typeddict(hint):
        return _objects(hint, optional, depth + 1) if depth < 5 else []
    if isinstance(origin, type) and issubclass(origin, collections.abc.Mapping):
        return [{}]
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence) or (
        "SequenceNotStr" in str(origin)
    ):
        return [[value] for value in samples(arguments[0], optional, depth)] or [[]]
    # The rest are None, files, and the classes of replies, which are sent as these same objects.
    return {str: [SHOWN], int: [1], float: [1.0], bool: [False], object: [{}]}.get(hint, [])


def _objects(hint, optional, depth):
    choices = {}
    for name, each in extensions.get_type_hints(hint, include_extras=True).items():
        is_required = extensions.get_origin(each) is extensions.Required
        if is_required or optional == "given":
            choices[name] = samples(each, optional, depth) or [None]
        elif optional == "null":
            choices[name] = [None]
    count = max(map(len, choices.values()), default=1)
    columns = [itertools.islice(itertools.cycle(values), count) for values in choices.values()]
    return [dict(zip(choices, row, strict=True)) for row in zip(*columns, strict=True)] or [{}]
