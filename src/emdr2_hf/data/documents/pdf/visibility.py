"""What a page draws, and which of its words that leaves visible."""

import ctypes
import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pypdfium2 as pdfium
from pypdfium2 import raw

from emdr2_hf.data.documents.pdf.characters import Characters
from emdr2_hf.data.documents.pdf.layout import Box, DrawnRun, box_around

# The objects that a page draws: text, pictures and shapes.


THIN = 4  # points; a shape up to this is a line, and covers no text
_INVISIBLE = (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP)


class _Group(NamedTuple):
    """A form XObject, which holds objects as a page does."""

    address: bytes
    matrix: Any  # onto the page


@dataclass(eq=False)
class _Coat:
    """Text objects that are drawn alike, with no picture or area between them. None can hide another."""

    lightness: int  # 0 is black, and 255 is white or clear
    invisible: bool
    unusual: bool  # whether it may be in a layer, or its letters are not simply filled
    clip: Box | None
    areas_below: int  # how many were drawn before it
    handles: list[Any] = field(default_factory=list)


class _Area(NamedTuple):
    """A picture or a filled shape."""

    box: Box
    lightness: int  # 0 for a picture


class Drawings:
    def __init__(self, page: Any) -> None:
        self.coats: dict[bytes, _Coat] = {}  # by the address of each text object
        self.pictures: list[tuple[Any, Box]] = []
        self.shapes: list[Box] = []
        self.areas: list[_Area] = []
        self._alike: dict[Hashable, _Coat] = {}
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
            self.areas.append(_Area(_bounds(handle, group), 0))
        else:
            box = _bounds(handle, group)
            self.shapes.append(box)
            if min(box.width, box.height) > THIN and _is_filled(handle):
                self.areas.append(_Area(box, min(_colour(handle)[:3])))

    def _add_text(self, handle: Any, group: _Group | None) -> None:
        colour = _colour(handle)
        layers = _layers(handle)
        mode = raw.FPDFTextObj_GetTextRenderMode(handle)
        clip = raw.FPDFPageObj_GetClipPath(handle)
        key = (colour, mode, layers, group and group.address, _identity(clip), len(self.areas))
        if key not in self._alike:
            lightness = 255 - (255 - min(colour[:3])) * colour[3] // 255
            unusual = bool(layers or group) or mode != raw.FPDF_TEXTRENDERMODE_FILL
            self._alike[key] = _Coat(lightness, mode in _INVISIBLE, unusual, _inside(clip), len(self.areas))
        self._alike[key].handles.append(handle)
        self.coats[bytes(handle)] = self._alike[key]


def level_rules(drawings: Drawings, angle: int) -> list[Box]:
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
    boxes = []
    x = ctypes.c_float()
    y = ctypes.c_float()
    for path in range(raw.FPDFClipPath_CountPaths(clip)):
        points = []
        for number in range(raw.FPDFClipPath_CountPathSegments(clip, path)):
            raw.FPDFPathSegment_GetPoint(raw.FPDFClipPath_GetPathSegment(clip, path, number), x, y)
            points.append((x.value, y.value))
        boxes.append(box_around(points or [(0, 0)]))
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


# Which words a page shows.
#
# A word is shown if drawing it changes the page. That one test covers the crop box, clipping, layers that are off, text
# in the colour of its background, and text under a shape or a picture.


_LONGEST_SIDE = 2000  # pixels; a smaller page has one for each point
_FAINTEST = 8  # of 255, the least change that can be seen
_DARK = 160  # of 255
_LIGHT = 200  # of 255
_TINY = 2  # points
_SMALLEST_SCAN = 0.1  # of a page's area
_WHOLE_PAGE = 0.6  # of a page's area


def is_picture(page: Box, drawings: Drawings) -> bool:
    return sum(box.area for _, box in drawings.pictures) > _WHOLE_PAGE * page.area


def shown_runs(page: Any, characters: Characters, drawings: Drawings) -> list[DrawnRun]:
    """In the order of drawing. A run that may be hidden is judged word by word."""
    bounds = Box(*page.get_bbox())
    shown: set[DrawnRun] = set()
    inks: dict[DrawnRun, Box] = {}
    doubtful: dict[_Coat, list[DrawnRun]] = defaultdict(list)
    for run, address in characters.runs():
        coat = drawings.coats.get(address)
        if coat is None or _is_plain_to_see(run, coat, bounds, drawings.areas):
            shown.add(run)
            continue
        for word in characters.words(run):
            inks[word] = _ink(word, characters)
            if inks[word].overlaps(bounds):
                doubtful[coat].append(word)
    painted = {coat: words for coat, words in doubtful.items() if not coat.invisible}
    shown.update(_changing_the_page(page, drawings, painted, inks))
    for coat, words in painted.items():
        if coat.lightness < _DARK:
            shown.update(word for word in words if word not in shown and _may_lack_a_font(word, characters))
    for word in _recognized(bounds, drawings, doubtful, inks, shown):
        characters.take_in_space(word)
        shown.add(word)
    return sorted(shown, key=lambda run: run.order)


def _is_plain_to_see(run: DrawnRun, coat: _Coat, page: Box, areas: list[_Area]) -> bool:
    """Whether it is dark text on a light ground, which spares the drawing."""
    if coat.unusual or coat.lightness >= _DARK or run.size < _TINY:
        return False
    box = Box(run.left, run.base, run.right, run.base + 0.5 * run.size).turned(-run.angle)
    if not page.holds(box) or (coat.clip and not coat.clip.holds(box)):
        return False
    for number, area in enumerate(areas):
        if (number >= coat.areas_below or area.lightness < _LIGHT) and area.box.overlaps(box):
            return False
    return True


def _ink(word: DrawnRun, characters: Characters) -> Box:
    """The box of one letter in its middle, which stands for the word."""
    middle = (word.end - word.order) // 2
    if not word.text[middle : middle + 1].isalnum():
        middle = next((n for n, letter in enumerate(word.text) if letter.isalnum()), 0)
    left, bottom, right, top = characters.ink(word.order + middle)
    return Box(left, bottom, max(right, left + 0.1), max(top, bottom + 0.1))


def _may_lack_a_font(word: DrawnRun, characters: Characters) -> bool:
    """PDFium brings Latin letters only. Others are drawn as nothing if neither the file nor this machine has them."""
    return any(letter.isalpha() and letter > "\u024f" for letter in word.text) and not characters.has_own_font(word)


def _recognized(
    page: Box, drawings: Drawings, coats: dict[_Coat, list[DrawnRun]], inks: dict[DrawnRun, Box], shown: set[DrawnRun]
) -> list[DrawnRun]:
    """The words that OCR has put unseen over a scan, or behind one that fills the page."""
    pictures = [box for _, box in drawings.pictures]
    if shown and sum(box.area for box in pictures) < _SMALLEST_SCAN * page.area:
        return []
    filled = is_picture(page, drawings)
    unseen = []
    seen = 0
    for coat, words in coats.items():
        for word in words:
            if not any(inks[word].overlaps(box) for box in pictures):
                continue
            if word in shown:
                seen += 1
            elif coat.invisible or (filled and coat.areas_below < len(drawings.areas)):
                unseen.append(word)
    return unseen if len(unseen) > seen else []


def _changing_the_page(
    page: Any, drawings: Drawings, coats: dict[_Coat, list[DrawnRun]], inks: dict[DrawnRun, Box]
) -> set[DrawnRun]:
    """Each coat is drawn alone with the page's shapes and pictures, so that no other text is taken for its own."""
    if not coats:
        return set()
    for coat in set(drawings.coats.values()):
        _switch(coat.handles, on=False)
    under_text = [inks[word] for words in coats.values() for word in words]
    _switch([handle for handle, box in drawings.pictures if not any(map(box.overlaps, under_text))], on=False)
    canvas = _Canvas(page)
    shown = set()
    for coat, words in coats.items():
        places = np.array([canvas.pixels(inks[word]) for word in words])
        left, top = places[:, :2].min(axis=0).tolist()
        right, bottom = places[:, 2:].max(axis=0).tolist()
        without = canvas.drawn(left, top, right, bottom)
        _switch(coat.handles, on=True)
        painted = canvas.drawn(left, top, right, bottom)
        _switch(coat.handles, on=False)
        changed = np.maximum(painted, without) - np.minimum(painted, without) > _FAINTEST
        for word, (x0, y0, x1, y1) in zip(words, (places - [left, top, left, top]).tolist(), strict=True):
            if np.count_nonzero(changed[y0:y1, x0:x1]):
                shown.add(word)
    return shown


def _switch(handles: list[Any], on: bool) -> None:
    for handle in handles:
        raw.FPDFPageObj_SetIsActive(handle, on)


class _Canvas:
    """The page in pixels, without its rotation. They count from its upper left corner."""

    def __init__(self, page: Any) -> None:
        self._page = page
        self._box = Box(*page.get_bbox())
        scale = min(1, _LONGEST_SIDE / max(self._box.width, self._box.height))
        self._width, self._height = math.ceil(scale * self._box.width), math.ceil(scale * self._box.height)
        self._across, self._down = self._width / self._box.width, self._height / self._box.height
        self._turns = -raw.FPDFPage_GetRotation(page) % 4

    def pixels(self, box: Box) -> tuple[int, int, int, int]:
        """Left, top, right and bottom."""
        left, right = (box.left - self._box.left) * self._across, (box.right - self._box.left) * self._across
        top, bottom = (self._box.top - box.top) * self._down, (self._box.top - box.bottom) * self._down
        return max(int(left), 0), max(int(top), 0), min(int(right), self._width) + 1, min(int(bottom), self._height) + 1

    def drawn(self, left: int, top: int, right: int, bottom: int) -> np.ndarray:
        bitmap = pdfium.PdfBitmap.new_native(right - left, bottom - top, raw.FPDFBitmap_BGR)
        pixels: np.ndarray = bitmap.to_numpy()
        pixels.fill(255)
        raw.FPDF_RenderPageBitmap(bitmap, self._page, -left, -top, self._width, self._height, self._turns, 0)
        bitmap.close()
        return pixels
