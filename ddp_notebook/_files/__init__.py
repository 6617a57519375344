"""Keeps the files that a trial changes, and puts them back. It imports no torch.

Ranks write for real. `guard` hears of each change before it happens, and `keeping` puts the earlier version in the
trial's `store`. Once the ranks are gone, `undoing` lists what changed and can take it back.
"""
