"""NumPy's two formats, `npy` and `npz`. Neither imports NumPy, and neither unpickles."""
