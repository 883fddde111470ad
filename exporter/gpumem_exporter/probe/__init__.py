"""The probe, which runs inside the user's program and imports only the standard library."""
