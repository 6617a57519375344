"""The life of one rank of a trial, from the fork to its exit."""
