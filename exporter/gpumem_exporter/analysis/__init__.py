"""Every judgement, as pure functions with no clock and no I/O."""
