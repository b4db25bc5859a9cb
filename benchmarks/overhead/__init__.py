"""The time that gpubench adds to, or saves from, a night."""
