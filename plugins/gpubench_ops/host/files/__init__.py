"""Reads users' text and CSV files, as editors, Windows and spreadsheets save them."""

from gpubench_ops.host.files.csv_header import MissingColumnsError, column_name
from gpubench_ops.host.files.csv_table import Row, Table, read_table
from gpubench_ops.host.files.text import NotTextError, read_text

__all__ = ["MissingColumnsError", "NotTextError", "Row", "Table", "column_name", "read_table", "read_text"]
