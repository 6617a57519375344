"""The kernel's side of an estimate: which ranks to run, and what their figures mean."""
