"""What the ranks have said, as far as several faults need it."""
