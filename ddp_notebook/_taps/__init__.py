"""A tap patches torch for one kind of event, and tells whoever listens. Importing this package imports no torch."""
