"""A real llama.cpp in an image that is laid out as upstream's Dockerfiles lay out theirs."""

import re
import shutil
import subprocess
import tarfile
from pathlib import Path

from tests import container_fixtures as containers
from tests.llama.compiled_install import library

IMAGE = "localhost/gpubench-test-official"


def import_official_image(root, programs, names, base):
    """As in upstream's images, all of llama.cpp is in /app, and is found only since that is the working folder."""
    shutil.copytree(base, root, symlinks=True)
    (root / "app").mkdir()
    listing = subprocess.check_output(["ldd", *(programs / name for name in names)], text=True)
    paths = {Path(path) for path in re.findall(r"(/\S+) \(0x", listing)}
    (system,) = (path.parent for path in paths if path.name == "libc.so.6")
    paths |= {system / name for name in ("libpthread.so.0", "libdl.so.2", "librt.so.1")}  # the rest of glibc
    for path in (*paths, *(programs / name for name in names)):
        is_llamas = re.match("llama-|lib(llama|ggml|mtmd)", path.name)
        folder = Path("/app") if is_llamas else path.parent if path.name.startswith("ld-") else system
        target = root / folder.relative_to("/") / path.name
        target.parent.mkdir(parents=True, exist_ok=True)
        content = path.read_bytes()
        # Their search path is the build's folder, which is gone, and an empty entry.
        for own in (b"$ORIGIN/../lib\0", b"$ORIGIN:\0") if is_llamas else ():
            content = content.replace(own, b"/app/build/bin"[: len(own) - 2] + b":\0")
        target.write_bytes(content)
        target.chmod(0o755)
    # ggml opens every variant of a backend that it finds, to ask for its score.
    library(root / "app/libggml-cpu-x64.so", "int ggml_backend_score(void) { return 0; }")
    with tarfile.open(root.with_suffix(".tar"), "w") as archive:
        archive.add(root, ".")
    settings = ["--change", "WORKDIR /app", "--change", "ENV LLAMA_ARG_HOST=0.0.0.0"]
    containers.run("podman", "import", *settings, str(root.with_suffix(".tar")), IMAGE)
    return containers.run("podman", "image", "inspect", "--format", "{{.Id}}", IMAGE)
