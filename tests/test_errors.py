import pytest

from mlx_cache.errors import first_line


@pytest.mark.parametrize(
    ("message", "quoted"),
    [
        ("", ""),
        ("No such file.\nSee the docs.", "No such file."),
        ("Missing 1 parameter: \nhead.weight.", "Missing 1 parameter: head.weight."),
        (
            "Missing 2 parameters: \nhead.weight,\nnorm.weight.",
            "Missing 2 parameters: head.weight, …",
        ),
    ],
)
def test_a_quoted_error_keeps_its_cause(message, quoted):
    assert first_line(ValueError(message)) == quoted
