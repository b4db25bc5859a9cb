"""The dashboard. Only `app`, `visit`, `guards` and `routes` need FastAPI."""
