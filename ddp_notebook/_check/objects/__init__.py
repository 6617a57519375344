"""Reads objects without running their code."""
