"""`report --job` and `--pod`: `search` finds runs, `read` measures them, `document` tells them."""
