import re

from tests.ranks import ROOT


def test_the_python_blocks_of_the_docs_run():
    """Blocks marked `python` run in order, a page at a time. Fragments are marked `py`."""
    count = 0
    for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        names = {}
        for block in re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL):
            exec(block, names)
            count += 1
    assert count >= 8
