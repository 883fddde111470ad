"""The account of `run` as text, JSON and a page."""
