"""EPUB books, e-mail and Jupyter notebooks."""

import json
import zipfile
from email.message import EmailMessage

import pytest

from emdr2_hf import InputError, load_passages
from emdr2_hf.data import text_files
from emdr2_hf.data.splitting import split_documents


def parts(path):
    rows = split_documents(load_passages(path).data.table, lambda _, texts: [0] * len(texts)).to_pylist()
    return [(row["title"], row["text"], [link["url"] for link in row.get("links") or []]) for row in rows]


def code(source, *outputs, **metadata):
    return {"cell_type": "code", "source": source, "outputs": outputs, "metadata": metadata}


def shown(**data):
    return {"output_type": "display_data", "data": {kind.replace("_", "/"): value for kind, value in data.items()}}


def test_a_notebook(tmp_path):
    cells = [
        {"cell_type": "markdown", "source": ["# Sales\n", "See [this](/s)."], "metadata": {}},
        code(["# sum\n", "go()"], {"output_type": "stream", "text": ["\x1b[32m42\x1b[0m\n"]}),
        code("secret", shown(text_plain="secret"), tags=["remove-cell"]),
        code("secret", shown(text_html="<table><tr><th>A<tr><td>1</table>"), jupyter={"source_hidden": True}),
        code("quiet()", shown(text_plain="secret"), tags=["hide_output"]),
        code("plot()", shown(image_png="AAAA", text_plain="<Figure>"), shown(text_plain=["7"])),
    ]
    (tmp_path / "a.ipynb").write_text(json.dumps({"nbformat": 4, "cells": cells}))
    with pytest.warns(UserWarning, match="skipped 1 output without text"):
        assert parts(tmp_path) == [
            ("Sales", "See this.\n\n# sum\ngo()\n\n42\n\n| A |\n| 1 |\n\nquiet()\n\nplot()\n\n7", ["/s"])
        ]


def test_mail(tmp_path):
    message = EmailMessage()
    message["Subject"], message["From"] = "Łódź: *trip*", "Zoë <z@example.org>"
    message["Date"] = "Mon, 02 Mar 2026 09:00:00 +0100"
    top = "From: Zoë <z@example.org>\nDate: Mon, 02 Mar 2026 09:00:00 +0100\n\n"
    message.set_content("# Łódź\n\n<b>", charset="iso-8859-2")
    (tmp_path / "a.eml").write_bytes(message.as_bytes())
    assert parts(tmp_path) == [("Łódź: *trip*", top + "# Łódź\n\n<b>", [])]
    message.add_alternative('<p hidden>No<p><a href="/b">Лодка</a>', subtype="html", charset="koi8-r")
    message.add_attachment("No", filename="list.txt")
    message.add_attachment(b"%PDF", maintype="application", subtype="pdf")
    (tmp_path / "a.eml").write_bytes(message.as_bytes())
    with pytest.warns(UserWarning, match=r"skipped 2 attachments, such as 'list\.txt'"):
        assert parts(tmp_path) == [("Łódź: *trip*", top + "Лодка", ["/b"])]


def test_mail_that_is_nested_too_deeply(tmp_path):
    levels = (f"Content-Type: multipart/mixed; boundary=b{n}\n\n--b{n}\n" for n in range(40))
    (tmp_path / "a.eml").write_text("".join(levels) + "\nHi")
    with pytest.raises(InputError, match="nested deeper than the limit"):
        load_passages(tmp_path / "a.eml")


def chapter(body, encoding="utf-8"):
    head = '<head><title/><link rel="stylesheet" href="../s.css"/></head>'
    return f'<?xml version="1.0" encoding="{encoding}"?><html>{head}<body>{body}</body></html>'.encode(encoding)


def write_book(path, **more):
    names = ["a", "z z", "nav", "notes", "lost"]
    items = "".join(
        f'<item id="{name}" href="text/{name.replace(" ", "%20")}.xhtml" media-type="application/xhtml+xml" '
        f'properties="{name}"/>'
        for name in names
    )
    spine = "".join(f'<itemref idref="{name}"/>' for name in ["nav", "z z", "a", "notes", "lost"])
    files = {
        "META-INF/container.xml": '<container><rootfiles><rootfile full-path="b/p.opf"/></rootfiles></container>',
        "b/p.opf": '<package xmlns="urn:opf"><metadata><title xmlns="urn:dc">Lakes</title></metadata>'
        f"<manifest>{items}</manifest><spine>{spine}</spine></package>",
        "b/s.css": ".old { display: none }",
        "b/text/nav.xhtml": chapter('<nav epub:type="toc"><a href="a.xhtml#top">Oars</a></nav>'),
        "b/text/a.xhtml": chapter('<p><a id="top"/>Łódź <a href="z%20z.xhtml">back</a></p>', "iso-8859-2"),
        "b/text/z z.xhtml": chapter(
            '<h2>Canoes</h2><p class="old">No</p><p>Ten<a epub:type="noteref" href="notes.xhtml#n">1</a></p>'
        ),
        "b/text/notes.xhtml": chapter('<aside id="n"><p>See <a href="https://e.org">us</a>.</p></aside>'),
    }
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as book:
        for name, content in (files | more).items():
            book.writestr(name, content)
    return path


def test_a_book(tmp_path):
    with pytest.warns(UserWarning, match="skipped 1 chapter"):
        assert parts(write_book(tmp_path / "a.epub")) == [
            ("Lakes > Canoes", "Ten [footnote: See us.]", ["https://e.org"]),
            ("Lakes > Oars", "Łódź back", []),
        ]


def test_books_that_are_refused(tmp_path, monkeypatch):
    lock = {"META-INF/encryption.xml": '<encryption><CipherReference URI="b/text/a.xhtml"/></encryption>'}
    with pytest.raises(InputError, match="DRM"):
        load_passages(write_book(tmp_path / "a.epub", **lock))
    monkeypatch.setattr(text_files, "_ALWAYS_UNPACKED", 10**6)
    with pytest.raises(InputError, match="unpacks to over"):
        load_passages(write_book(tmp_path / "a.epub", filler=" " * 2 * 10**6))


def test_a_file_without_headers_is_no_mail(tmp_path):
    (tmp_path / "a.eml").write_bytes(bytes(range(256)))
    with pytest.raises(InputError, match=r"a\.eml is damaged"):
        load_passages(tmp_path / "a.eml")
