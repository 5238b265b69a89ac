"""Every chat template that TRL ships, each with a byte-level tokeniser."""

import pytest

from benchmarks.templates import outcomes, templates

TEMPLATES = templates()


@pytest.mark.parametrize("name", TEMPLATES)
def test_trained_tokens_equal_the_rendering_or_are_refused(name):
    found = outcomes(TEMPLATES[name])
    assert "WRONG" not in found.values()
    assert found["one reply"] == found["several turns"] == "equal"
