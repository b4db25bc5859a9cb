"""Statistics, as functions of plain data."""
