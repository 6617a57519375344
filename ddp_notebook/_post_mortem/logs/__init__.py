"""A job's log: `lines` parts it by who printed it, `forms` and `tracebacks` read it, and `sifting` finds the cause."""
