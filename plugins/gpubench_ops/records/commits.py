"""How builds are named: by a git commit, by a hash of a tree that is not committed, or by one of their files."""

import re

SNAPSHOT_PREFIX = "tree-"
FILES_PREFIX = "files-"  # an installed llama.cpp that has never reported a commit
SHORTEST_COMMIT = 7  # git's own shortest abbreviation
_ABBREVIATED = re.compile(rf"[0-9a-f]{{{SHORTEST_COMMIT},}}")


def is_commit(build: str) -> bool:
    """Tells a build that git may know from one that is named by its contents."""
    return not build.startswith((SNAPSHOT_PREFIX, FILES_PREFIX))


def same_commit(one: str, other: str) -> bool:
    """Tells whether two names are one build. Git and llama.cpp abbreviate a commit to different lengths."""
    if one == other:
        return True
    shorter, longer = (one.lower(), other.lower())[:: 1 if len(one) <= len(other) else -1]
    return bool(
        longer.startswith(shorter) and _ABBREVIATED.fullmatch(shorter) and _ABBREVIATED.fullmatch(longer)
    )


def short(value: str) -> str:
    """Returns a commit or a digest, cut to what tells it apart."""
    prefix, _, digits = value.rpartition(":")
    is_hash = len(digits) >= 32 and set(digits) <= set("0123456789abcdef")
    return f"{prefix and prefix + ':'}{digits[:12]}" if is_hash else value
