"""`diff`: the command, its measurements and hints, and its report as data and as a page."""
