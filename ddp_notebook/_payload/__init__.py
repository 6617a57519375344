"""Carries a target to the ranks, and their values back: cloudpickle, with cells' sources and tensors' aliasing."""
