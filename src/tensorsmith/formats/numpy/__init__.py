"""NumPy's two formats, `npy` and `npz`. Neither imports NumPy, and pickles in them are read as inert data."""
