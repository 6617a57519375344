"""The user's code: its sources, its running frames and its syntax."""
