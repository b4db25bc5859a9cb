"""Readers that turn existing logs, tables and result files into results. None touches the database."""

from gpubench_ops.importers.reading import ImportedRun, ImportOptions, Reading
from gpubench_ops.importers.recognise import UnrecognisedError, find_files, read_file

__all__ = ["ImportOptions", "ImportedRun", "Reading", "UnrecognisedError", "find_files", "read_file"]
