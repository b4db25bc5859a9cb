import pytest

from gpubench_ops.importers import ImportOptions, read_file


@pytest.fixture
def read(tmp_path):
    """Writes a file and gives its runs and warnings."""

    def write_and_read(name, text, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        reading = read_file(path, ImportOptions(**options))
        return list(reading.runs), reading.warnings

    return write_and_read
