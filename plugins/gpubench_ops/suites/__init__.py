"""The suites, a folder each. `runner.registry` finds them."""
