"""The objects that a page draws: text, pictures and shapes."""

import ctypes
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pypdfium2 as pdfium
from pypdfium2 import raw

from emdr2_hf.data.documents.pdf.layout import Box, around

THIN = 4  # points; a shape up to this is a line, and covers no text
_INVISIBLE = (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP)


class _Group(NamedTuple):
    """A form XObject, which holds objects as a page does."""

    address: bytes
    matrix: Any  # onto the page


@dataclass(eq=False)
class Coat:
    """Text objects that are drawn alike, with no picture or area between them. None can hide another."""

    lightness: int  # 0 is black, and 255 is white or clear
    invisible: bool
    unusual: bool  # whether it may be in a layer, or its letters are not simply filled
    clip: Box | None
    areas_below: int  # how many were drawn before it
    handles: list[Any] = field(default_factory=list)


class Area(NamedTuple):
    """A picture or a filled shape."""

    box: Box
    lightness: int  # 0 for a picture


class Drawings:
    def __init__(self, page: Any) -> None:
        self.coats: dict[bytes, Coat] = {}  # by the address of each text object
        self.pictures: list[tuple[Any, Box]] = []
        self.shapes: list[Box] = []
        self.areas: list[Area] = []
        self._alike: dict[Hashable, Coat] = {}
        for number in range(raw.FPDFPage_CountObjects(page)):
            self._add(raw.FPDFPage_GetObject(page.raw, number), None)

    def _add(self, handle: Any, group: _Group | None) -> None:
        kind = raw.FPDFPageObj_GetType(handle)
        if kind == raw.FPDF_PAGEOBJ_TEXT:
            self._add_text(handle, group)
        elif kind == raw.FPDF_PAGEOBJ_FORM:
            own = raw.FS_MATRIX()
            raw.FPDFPageObj_GetMatrix(handle, own)
            matrix = pdfium.PdfMatrix.from_raw(own)
            inner = _Group(bytes(handle), matrix.multiply(group.matrix) if group else matrix)
            for number in range(raw.FPDFFormObj_CountObjects(handle)):
                self._add(raw.FPDFFormObj_GetObject(handle, number), inner)
        elif kind == raw.FPDF_PAGEOBJ_IMAGE:
            self.pictures.append((handle, _bounds(handle, group)))
            self.areas.append(Area(_bounds(handle, group), 0))
        else:
            box = _bounds(handle, group)
            self.shapes.append(box)
            if min(box.width, box.height) > THIN and _is_filled(handle):
                self.areas.append(Area(box, min(_colour(handle)[:3])))

    def _add_text(self, handle: Any, group: _Group | None) -> None:
        colour, layers = _colour(handle), _layers(handle)
        mode, clip = raw.FPDFTextObj_GetTextRenderMode(handle), raw.FPDFPageObj_GetClipPath(handle)
        key = (colour, mode, layers, group and group.address, _identity(clip), len(self.areas))
        if key not in self._alike:
            lightness = 255 - (255 - min(colour[:3])) * colour[3] // 255
            unusual = bool(layers or group) or mode != raw.FPDF_TEXTRENDERMODE_FILL
            self._alike[key] = Coat(lightness, mode in _INVISIBLE, unusual, _inside(clip), len(self.areas))
        self._alike[key].handles.append(handle)
        self.coats[bytes(handle)] = self._alike[key]


def rules(drawings: Drawings, angle: int) -> list[Box]:
    """Level lines and edges. Those that continue each other, as the borders of a table's cells do, are one."""
    edges: set[tuple[int, float, float]] = set()
    for box in [*drawings.shapes, *(box for _, box in drawings.pictures)]:
        box = box.turned(angle)
        heights = [box.bottom, box.top] if box.height > THIN else [(box.bottom + box.top) / 2]
        if box.width > THIN:
            edges.update((round(height), box.left, box.right) for height in heights)
    found: list[Box] = []
    for height, left, right in sorted(edges):
        if found and found[-1].top == height and left <= found[-1].right + THIN:
            found[-1] = found[-1]._replace(right=max(right, found[-1].right))
        else:
            found.append(Box(left, height, right, height))
    return found


def _bounds(handle: Any, group: _Group | None) -> Box:
    sides = [ctypes.c_float() for _ in range(4)]
    raw.FPDFPageObj_GetBounds(handle, *sides)
    box = Box(*(side.value for side in sides))
    return Box(*group.matrix.on_rect(*box)) if group else box


def _is_filled(handle: Any) -> bool:
    """A gradient is no path, and counts as filled."""
    fill = ctypes.c_int(raw.FPDF_FILLMODE_WINDING)
    raw.FPDFPath_GetDrawMode(handle, fill, ctypes.c_int())
    return fill.value != raw.FPDF_FILLMODE_NONE


def _identity(clip: Any) -> bytes:
    """Objects that are clipped alike share their innermost path."""
    return bytes(raw.FPDFClipPath_GetPathSegment(clip, raw.FPDFClipPath_CountPaths(clip) - 1, 0))


def _inside(clip: Any) -> Box | None:
    """What the boxes of its paths have in common."""
    boxes, x, y = [], ctypes.c_float(), ctypes.c_float()
    for path in range(raw.FPDFClipPath_CountPaths(clip)):
        points = []
        for number in range(raw.FPDFClipPath_CountPathSegments(clip, path)):
            raw.FPDFPathSegment_GetPoint(raw.FPDFClipPath_GetPathSegment(clip, path, number), x, y)
            points.append((x.value, y.value))
        boxes.append(around(points or [(0, 0)]))
    if not boxes:
        return None
    lefts, bottoms, rights, tops = zip(*boxes, strict=True)
    return Box(max(lefts), max(bottoms), min(rights), min(tops))


def _colour(handle: Any) -> tuple[int, ...]:
    """Red, green, blue and opacity."""
    red, green, blue, opacity = ctypes.c_uint(), ctypes.c_uint(), ctypes.c_uint(), ctypes.c_uint()
    raw.FPDFPageObj_GetFillColor(handle, red, green, blue, opacity)
    return red.value, green.value, blue.value, opacity.value


def _layers(handle: Any) -> tuple[bytes, ...]:
    """The addresses of the marks that put an object in a layer. PDFium does not tell whether that is on."""
    found = []
    for number in range(raw.FPDFPageObj_CountMarks(handle)):
        mark = raw.FPDFPageObj_GetMark(handle, number)
        name = (ctypes.c_ushort * 3)()
        raw.FPDFPageObjMark_GetName(mark, name, ctypes.sizeof(name), ctypes.c_ulong())
        if bytes(name) == "OC\0".encode("utf-16-le"):
            found.append(bytes(mark))
    return tuple(found)
