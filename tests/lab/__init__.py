"""A simulated machine, repository and clock that know the truth, around the real product."""
