"""Watches one command, and gives an account of its GPU memory."""
