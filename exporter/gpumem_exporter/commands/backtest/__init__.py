"""Replays a team's own history through the leak detector."""
