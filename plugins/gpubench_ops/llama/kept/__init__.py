"""Copies of an environment's own llama.cpp, so that a build can still run after an upgrade has replaced it."""

from gpubench_ops.llama.kept.checks import check_backends, check_build
from gpubench_ops.llama.kept.copies import has_copy
from gpubench_ops.llama.kept.keeping import keep
from gpubench_ops.llama.kept.starting import ready_copy

__all__ = ["check_backends", "check_build", "has_copy", "keep", "ready_copy"]
