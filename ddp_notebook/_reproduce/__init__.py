"""Writes a folder with which someone else can cause a failure, without this package.

`history` reads the kernel's statements, `slicing` keeps those that the `subject` depends on, `endings`
adds the plain torch that fails, `scrubbing` takes secrets out, and `documents` lays it all out.
`%load_ext` imports `history`, so nothing is imported here.
"""
