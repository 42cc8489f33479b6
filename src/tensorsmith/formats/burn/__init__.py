"""Burn has two formats: `pack` is burnpack (.bpk), and `record` is what its older recorders wrote."""
