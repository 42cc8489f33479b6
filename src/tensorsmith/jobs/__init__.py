"""The options, the JobSpec that is made of them, and following one here or on a cluster."""
