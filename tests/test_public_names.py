"""The core's public names are those of each module's `__all__`, and docs/api.md describes them."""

from pathlib import Path

from tests import api_page


def test_the_manual_describes_every_public_name():
    assert (Path(__file__).parents[1] / "docs/api.md").read_text() == api_page.page(), "Run `make pages`."


def test_every_public_function_and_class_has_a_docstring():
    for module in api_page.public_modules():
        for name in set(module.__all__) - api_page.VALUES.keys():
            text = getattr(module, name).__doc__
            assert text and not text.startswith(f"{name}("), name
