"""Whose a process is: users, pods and batch jobs."""
