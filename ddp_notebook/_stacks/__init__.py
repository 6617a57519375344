"""Where a rank is and what it raised, as events."""
