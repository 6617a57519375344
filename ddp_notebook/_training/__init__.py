"""Trains a module on one batch. Reproductions carry `batches` and `steps`, so those use nothing else of ours."""
