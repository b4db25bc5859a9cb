"""One night on a host: plan, rotate, run, spool, share the host, and prune."""
