"""Alembic migrations, numbered in one line."""
