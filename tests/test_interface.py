"""A program written from the docs of an earlier release keeps working."""

import interface
from processes import Child


def test_nothing_that_the_docs_have_shown_is_gone():
    """In a process of its own, since other tests register plug-ins."""
    found = set(Child("import interface; print(*interface.lines(), sep='\\n', flush=True)").wait().splitlines())
    assert sorted(interface.pinned() - found) == [], "The docs have shown these, so they must keep working."


def test_only_what_the_docs_show_is_pinned(tmp_path):
    (tmp_path / "README.md").write_text(
        "Call `calibrate` with `min_f1`, and not with columns. Give `--json`.\n"
        "```python\nlearn('qa')\n```\n```sh\nemdr2 ask qa --top-k 2\n```\n"
    )
    docs = interface.Docs(tmp_path)
    shown = ["calibrate", "calibrate(min_f1)", "learn(model at 0)", "emdr2 ask --top-k", "emdr2 ask --json [0]"]
    others = [
        "export_model",
        "calibrate(columns)",
        "learn(device)",
        "emdr2 serve --top-k",
        "emdr2 evaluate --json [0]",
        "emdr2 ask --verbose [0]",
    ]
    assert list(filter(docs.show, shown + others)) == shown
