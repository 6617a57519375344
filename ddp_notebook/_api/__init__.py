"""The public functions, one file each: they check the call, run the engine and attach a display."""
