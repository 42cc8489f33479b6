"""One module for each family of schemes. base.py says what they have, and finding.py lists them."""
