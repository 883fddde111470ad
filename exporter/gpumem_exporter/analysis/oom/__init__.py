"""Out-of-memory (OOM): whether a process ran out of GPU memory or host RAM, why, and the fix."""
