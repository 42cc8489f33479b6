"""The nested object that a file holds, as a tree whose leaves name a checkpoint's tensors.

A reader builds the tree (`Origin.nested`), and transforms change the tensors by their flat names. `placing` then fits
the two together again, for `loading` or for a writer. `intake` goes the other way, from Python's objects.
"""
