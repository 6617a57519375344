"""Keeps the files that a trial changes, and puts them back. It imports no torch.

Ranks write for real. `listening` hears of each change before it happens, at the system call, and `guard` does what it
can where the system refuses that. `keeping` has the `earlier` version put in the trial's `store`, and `authorship`
tells the trial's versions from those of other processes; all write the `journal`. Once the ranks are gone, `settling`
lists what changed and `undoing` can take it back. `stores` sees to that when the kernel cannot, and cleans up.
"""
