"""A zip file of XML parts, and the count of what a reader could not read in it."""

import io
import posixpath
import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote

from lxml import etree

from emdr2_hf._words import counted
from emdr2_hf.data import limits
from emdr2_hf.data.documents.office.elements import Element, qualified
from emdr2_hf.data.text_files import open_zip, read_bytes
from emdr2_hf.errors import InputError, warn

_STRICT_NAMESPACE = re.compile(rb"http://purl\.oclc\.org/ooxml/(\w+)/")
_NO_TITLES = ("PowerPoint Presentation", "Presentation", "Word Document")


class Package:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = io.BytesIO(read_bytes(path))
        self._zip = open_zip(path, self.file)
        self._names = {name.lower(): name for name in self._zip.namelist()}
        self._unpacked = 0
        self._written = 0
        self.unread: Counter[str] = Counter()

    def read(self, name: str) -> bytes:
        """A part that is missing is an empty element."""
        return self._zip.read(self._names[name.lower()]) if name.lower() in self._names else b"<missing/>"

    def xml(self, name: str) -> Element:
        return self.parsed(self.read(name))

    def parsed(self, xml: bytes) -> Element:
        self._unpacked += len(xml)  # a part counts each time that it is used
        limits.require_unpacked_size(self.path, self._unpacked)
        xml = _STRICT_NAMESPACE.sub(rb"http://schemas.openxmlformats.org/\1/2006/", xml)
        root = etree.fromstring(xml, etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True))
        self.refuse_entities(root)
        return root

    def refuse_entities(self, root: Element) -> None:
        declarations = root.getroottree().docinfo.internalDTD
        if declarations is not None and declarations.entities():
            raise InputError(f"{self.path} declares XML entities, which no office program writes.")

    def related(self, name: str, kind: str) -> str:
        """The name of the part of this kind, such as "styles", that a part uses. The package itself is named ""."""
        return next((target for _, found, target in self._relationships(name) if found == kind), "")

    def linked_xml(self, name: str) -> Element:
        """A part in which each id of a relationship is replaced by its target: an address, or a part's name."""
        root = self.xml(name)
        targets = {key: target for key, _, target in self._relationships(name)}
        for attribute in map(qualified, ("r:id", "r:dm")):
            for element in root.iterfind(f".//*[@{attribute}]"):
                element.set(attribute, targets.get(element.get(attribute), ""))
        return root

    def title(self) -> str:
        """The one in the file's properties, unless it is what a program gives to every file."""
        title = self.xml(self.related("", "core-properties") or "meta.xml").findtext(".//{*}title") or ""
        return "" if title in _NO_TITLES else title

    def count_text(self, characters: int) -> None:
        """For text that can be far longer than the XML that asks for it."""
        self._written += characters
        limits.require_row_size(str(self.path), self._written)

    def warn_of_unread(self) -> None:
        if self.unread:
            things = ", ".join(counted(count, thing) for thing, count in self.unread.items())
            warn(f"{self.path}: could not read {things:.300}.")

    def _relationships(self, name: str) -> list[tuple[str, str, str]]:
        """Each as its id, its kind and its target."""
        folder, file = posixpath.split(name)
        found = []
        for entry in self.xml(posixpath.join(folder, "_rels", f"{file}.rels")):
            target = entry.get("Target", "")
            kind = posixpath.basename(entry.get("Type", ""))
            if kind != "hyperlink":
                target = posixpath.normpath(posixpath.join(folder, unquote(target))).lstrip("/")
            found.append((entry.get("Id"), kind, target))
        return found
