"""Two sides measured in pairs, and what that is used for: confirm, bisect, compare and backfill."""
