"""Reads log files. A format turns lines into rows, and `reader` sorts the rows into Moments."""
