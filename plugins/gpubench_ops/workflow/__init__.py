"""The night as resumable steps."""
