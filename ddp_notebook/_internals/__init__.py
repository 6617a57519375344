"""Every private name of torch, Lightning and transformers that the package uses, one file per area.

A name that is missing turns its feature off with a message; it never fails a check or a trial.
"""
