"""Reads the record that the probe publishes from inside a program."""
