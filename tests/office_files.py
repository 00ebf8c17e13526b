"""What the tests of Word, PowerPoint and OpenDocument files share."""

import warnings

from emdr2_hf import load_passages
from emdr2_hf.data.splitting import split_documents

OOXML = "http://schemas.openxmlformats.org"
NAMESPACES = {
    "w": f"{OOXML}/wordprocessingml/2006/main",
    "r": f"{OOXML}/officeDocument/2006/relationships",
    "m": f"{OOXML}/officeDocument/2006/math",
    "a": f"{OOXML}/drawingml/2006/main",
    "c": f"{OOXML}/drawingml/2006/chart",
    "dgm": f"{OOXML}/drawingml/2006/diagram",
    "wp": f"{OOXML}/drawingml/2006/wordprocessingDrawing",
    "p": f"{OOXML}/presentationml/2006/main",
    "mc": f"{OOXML}/markup-compatibility/2006",
    "a14": "http://schemas.microsoft.com/office/drawing/2010/main",
    "w14": "http://schemas.microsoft.com/office/word/2010/wordml",
    "wps": "http://schemas.microsoft.com/office/word/2010/wordprocessingShape",
    "v": "urn:schemas-microsoft-com:vml",
    "o": "urn:schemas-microsoft-com:office:office",
}
XMLNS = " ".join(f'xmlns:{prefix}="{name}"' for prefix, name in NAMESPACES.items())


def parts(path, *names):
    """Each passage's title and text. A warning fails the test."""
    with warnings.catch_warnings(action="error", category=UserWarning):
        return parts_with_warnings(path, *names)


def parts_with_warnings(path, *names):
    rows = split_documents(load_passages(path).data.table, lambda _, texts: [0] * len(texts)).to_pylist()
    return [tuple(row.get(name) for name in ("title", "text", *names)) for row in rows]


def text(path):
    return "\n\n".join(words for _, words in parts(path))


def math(name, **arguments):
    """An element of an equation. An argument that is not XML is a run."""
    inside = (f"<m:{key}>{given if given[:1] == '<' else term(given)}</m:{key}>" for key, given in arguments.items())
    return f"<m:{name}>{''.join(inside)}</m:{name}>"


def term(words):
    return f"<m:r><m:t>{words}</m:t></m:r>"


def smart_art():
    """Kim leads Ada and Bo. The points are stored in another order."""
    words = "".join(
        f'<dgm:pt modelId="{name}"><dgm:t><a:p><a:r><a:t>{name}</a:t></a:r></a:p></dgm:t></dgm:pt>'
        for name in ("Bo", "Ada", "Kim")
    )
    edges = [("Kim", "Bo", 1), ("Kim", "Ada", 0), ("0", "Kim", 0)]
    tree = "".join(f'<dgm:cxn srcId="{one}" destId="{other}" srcOrd="{place}"/>' for one, other, place in edges)
    points = f'<dgm:ptLst><dgm:pt modelId="0" type="doc"/>{words}</dgm:ptLst>'
    return f"<dgm:dataModel {XMLNS}>{points}<dgm:cxnLst>{tree}</dgm:cxnLst></dgm:dataModel>"
