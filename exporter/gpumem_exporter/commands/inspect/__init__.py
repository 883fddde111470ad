"""`gpumem-exporter inspect`: the one command that enters a running process."""
