"""What the kernel, supervisors and ranks say to each other. It imports no torch."""
