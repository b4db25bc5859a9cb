"""Names an environment's own llama.cpp, also when it does not start or reports no commit."""

from pathlib import Path

from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.llama.install import LlamaInstall
from gpubench_ops.records import content_id
from gpubench_ops.records.commits import FILES_PREFIX, is_commit


def build_name(install: LlamaInstall) -> str | None:
    """Returns the commit that the programs report, or that the same files once reported, or else their hash."""
    if commit := install.commit():
        remember_commit(install, commit)
        return commit
    name = _name_of_files(install)
    return _memo(name).read_text() if name and _memo(name).exists() else name


def remember_commit(install: LlamaInstall, build: str) -> None:
    """Notes what the files are called, for a night on which they do not start."""
    name = _name_of_files(install) if is_commit(build) else None
    if name and not (_memo(name).exists() and _memo(name).read_text() == build):
        write_atomically(_memo(name), build)


def _memo(name: str) -> Path:
    return state_folder("builds", "commits") / name


def _name_of_files(install: LlamaInstall) -> str | None:
    """Goes by what is installed, so that neither the suite nor a fault of the loader changes the name."""
    first = next(iter(install.linkage.values()), None)
    if first is None:
        return None
    own = {(file.inode, file.stamp): file for file in (first.program, *first.installed)}.values()
    hashes = install.files.hashes(own)
    if len(hashes) < len(own):
        return None
    return FILES_PREFIX + content_id(sorted(set(hashes.values())))[:12]
