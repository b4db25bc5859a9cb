"""Any program's own numbers."""
