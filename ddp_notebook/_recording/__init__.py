"""Writes and reads the record of a job that another launcher started. Importing it does not import torch."""
