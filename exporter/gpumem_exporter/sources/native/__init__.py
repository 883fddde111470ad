"""Reads the trace that the native tracer keeps inside a program, and names its addresses."""
