"""What the views and `check` say of one snapshot: each holder's verdict, and what would free it."""
