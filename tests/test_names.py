import re
from collections import Counter

from tests.conftest import REPOSITORY


def test_no_two_classes_share_a_name():
    sources = (path.read_text() for path in (REPOSITORY / "plugins").rglob("*.py"))
    names = Counter(name for source in sources for name in re.findall(r"(?m)^class (\w+)", source))
    assert names and [name for name, count in names.items() if count > 1] == []
