"""The kernel's side of ranks that stay alive between cells."""
