"""Sources, which give elements on demand, and the Views that shape them. Making one reads nothing."""
