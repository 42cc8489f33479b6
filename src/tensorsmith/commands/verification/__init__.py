"""The parts of `verify`: its report, the checks of one checkpoint, and the way through a folder."""
