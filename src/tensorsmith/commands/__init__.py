"""What the commands do, as public functions. Nothing here prints."""
