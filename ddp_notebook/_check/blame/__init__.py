"""From a survey's faults to the things to change, each with its path."""
