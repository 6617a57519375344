"""Everything that runs outside the kernel: the template, a node's supervisor, a rank and its probes."""
