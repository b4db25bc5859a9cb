"""Makes real llama.cpp slow or leaky with no rebuild. faults.c lists the variables that choose the fault."""

import subprocess
from pathlib import Path


def preloading(folder: Path) -> str:
    """Compiles the library into `folder`, and returns the assignment that makes a program load it."""
    library, source = folder.absolute() / "faults.so", Path(__file__).with_name("faults.c")
    if not library.exists():
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-ldl", "-o", library], check=True)
    return f"LD_PRELOAD={library}"
