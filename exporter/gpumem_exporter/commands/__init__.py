"""One module or package for each command. They wire the other packages together."""
