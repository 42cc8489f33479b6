"""What a folder means: its components, configs and other files."""
