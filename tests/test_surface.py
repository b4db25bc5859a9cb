import pytest

from tests.conftest import REPOSITORY
from tests.releases import RELEASES
from tests.surface import surface


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_no_released_name_is_gone(release):
    released = set((release / "surface.txt").read_text().splitlines())
    assert "gpubench vram fit --budget-mib" in released
    # The manual promises the paths of pages, and not those of their scripts or forms.
    unlisted = ("route /assets/", "/{action}", "/exclude", "/include")
    assert {name for name in released - surface() if not any(part in name for part in unlisted)} == set()


def test_the_manual_has_every_command_config_key_and_python_name():
    manual = "\n".join(path.read_text() for path in (REPOSITORY / "docs").glob("*.md"))
    listed = (REPOSITORY / "docs/public-surface.md").read_text()
    absent = []
    for line in surface():
        kind, _, name = line.partition(" ")
        if kind == "gpubench" and name.isalpha() and f"`{name}" not in listed:
            absent.append(line)
        last = line.rstrip(")").replace("(", ".").replace(" ", ".").rpartition(".")[2]
        if kind not in ("gpubench", "route") and last not in manual:
            absent.append(line)
    assert sorted(absent) == []
