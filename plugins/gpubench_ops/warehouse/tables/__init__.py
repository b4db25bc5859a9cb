"""The warehouse's tables, a module per subject."""
