"""A program written against an earlier release keeps working."""

import interface
from processes import Child


def test_nothing_released_is_gone_and_nothing_new_is_unrecorded():
    """In a process of its own, since other tests register plug-ins."""
    found = set(Child("import interface; print(*interface.lines(), sep='\\n', flush=True)").wait().splitlines())
    assert sorted(interface.released() - found) == [], "These were released, and must keep working."
    assert sorted(found - interface.released()) == [], "Run `python tests/interface.py` to record these."
