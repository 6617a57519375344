"""The forked child in which a check runs."""
