"""`report --job` and `--pod`: `read` fills in the records, and `document` presents them."""
