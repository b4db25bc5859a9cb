"""From this format on, no row holds a value that may be a secret. No earlier release can add one, as none opens it.

The tables stay as they are. `run_migrations` cleans the rows, by the same rules that new results are stored by.
It then brings their jobs and facts into today's form, by the same rules that old result files are read by.
"""

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    pass
