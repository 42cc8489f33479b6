"""What an unfinished write leaves in a folder, and readers must look past."""

import os
from pathlib import Path

DRAFT_PREFIX = ".tensorsmith-"  # of the hidden folders in which output waits
SWITCH_PREFIX = f"{DRAFT_PREFIX}switch-"  # of those through which several files are replaced at once


def leads_into(path: Path, hidden_name: str) -> bool:
    try:
        return hidden_name in os.readlink(path)
    except OSError:  # it is no link, or another writer has just removed it
        return False


def is_placeholder(path: Path) -> bool:
    """Whether this is the link for a name that the current side of a switch doesn't have."""
    return leads_into(path, SWITCH_PREFIX) and not path.exists()


def is_in_draft(place: object) -> bool:
    return DRAFT_PREFIX in str(place)
