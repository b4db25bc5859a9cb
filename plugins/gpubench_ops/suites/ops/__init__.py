"""Single operations of ggml, timed and checked by test-backend-ops."""
