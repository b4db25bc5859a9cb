"""The results database: tables, migrations, loading and queries."""
