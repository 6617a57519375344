"""Explains a job that we did not start. Its log, its dumps and its stacks each become events for a `Diagnosis`."""
