"""The processes around the ranks: the warm template, a machine's supervisor, and a node's relay."""
