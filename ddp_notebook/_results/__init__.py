"""Results as plain, frozen data, and the files that they are saved in."""
