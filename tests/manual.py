"""The examples of this manual, and of each release's."""

import json
import re

from harness import TESTS

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TODAY = "today"


def _examples_on(page):
    found = {}
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        found.setdefault(language, []).append(text)
    return found


EXAMPLES = {TODAY: {str(page.relative_to(ROOT)): _examples_on(page) for page in PAGES}}
"""By version, page and language."""
EXAMPLES |= json.loads((TESTS / "data/released-examples.json").read_text())


def example(version, language, *pages):
    """Returns the blocks that some pages have in one language, as one text."""
    return "\n".join(text for page in pages for text in EXAMPLES[version].get(page, {}).get(language, ()))
