"""What the kernel knows about processes: /proc, cgroups and accounts."""
