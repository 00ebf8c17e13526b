// Selecting words of a passage by mouse, touch or keyboard. Offsets count code points, as the server's do.

const UNSPACED = "\\p{sc=Han}\\p{sc=Hiragana}\\p{sc=Katakana}\\p{sc=Thai}";
const WORD = new RegExp(`[${UNSPACED}]|[^\\s${UNSPACED}]*[^\\s.,;:!?。、${UNSPACED}]`, "gu");

// `onSelect` gets {passage_id, seen, start, end, words}. A selection that only vanishes, as at a tap, is not reported.
export function makeSelectable(passage, onSelect) {
  passage.tabIndex = 0;
  passage.role = "group";
  passage.ariaLabel = "Passage. The arrow keys select a word, and Shift extends the selection.";
  let words, anchor, focus, awaitsLastWord;

  function select(first, last) {
    [anchor, focus] = [first, last];
    const [from, to] = [words[Math.min(first, last)], words[Math.max(first, last)]];
    getSelection().setBaseAndExtent(from.startContainer, from.startOffset, to.endContainer, to.endOffset);
    report();
  }

  function report() {
    const selected = selectionIn(passage);
    if (selected) onSelect(selected);
  }

  document.addEventListener("selectionchange", report);

  passage.addEventListener("keydown", (event) => {
    if (!event.key.startsWith("Arrow") || event.altKey || event.ctrlKey || event.metaKey) return;
    words ??= wordsOf(passage);
    if (!words.length) return;
    event.preventDefault();
    const next = focus === undefined ? 0 : wordBeside(words, focus, event.key);
    select(event.shiftKey ? (anchor ?? next) : next, next);
  });

  passage.addEventListener("click", (event) => {
    const wasDragged = !getSelection().isCollapsed && event.pointerType !== "touch" && !isOwnSelection();
    if (wasDragged || event.target.closest("a")) return;
    words ??= wordsOf(passage);
    const tapped = words.findIndex((word) => [...word.getClientRects()].some((box) => holds(box, event)));
    if (tapped < 0) return;
    select(awaitsLastWord ? anchor : tapped, tapped);
    awaitsLastWord = !awaitsLastWord;
  });

  function isOwnSelection() {
    return focus !== undefined && anchor === focus && String(getSelection()) === String(words[focus]);
  }
}

function runsOf(passage) {
  return [...passage.querySelectorAll("[data-at]")];
}

function wordsOf(passage) {
  return runsOf(passage).flatMap(({ firstChild: text }) =>
    [...text.data.matchAll(WORD)].map((found) => {
      const range = new Range();
      range.setStart(text, found.index);
      range.setEnd(text, found.index + found[0].length);
      return range;
    }),
  );
}

function wordBeside(words, from, key) {
  const step = key === "ArrowRight" || key === "ArrowDown" ? 1 : -1;
  const within = (number) => Math.min(Math.max(number, 0), words.length - 1);
  if (key === "ArrowLeft" || key === "ArrowRight") return within(from + step);
  const top = (number) => words[number].getBoundingClientRect().top;
  let next = from;
  while (next !== within(next + step) && Math.abs(top(next) - top(from)) < 8) next += step;
  return next;
}

function holds(box, { clientX: x, clientY: y }) {
  return box.left - 2 <= x && x <= box.right + 2 && box.top - 4 <= y && y <= box.bottom + 4;
}

function selectionIn(passage) {
  const selection = getSelection();
  if (selection.isCollapsed || !passage.contains(selection.anchorNode)) return null;
  const range = selection.getRangeAt(0);
  const spans = runsOf(passage)
    .filter((run) => range.intersectsNode(run.firstChild))
    .map((run) => spanWithin(range, run))
    .filter(([start, end]) => start < end);
  if (!spans.length) return null;
  const [start, end] = [spans[0][0], spans.at(-1)[1]];
  const words = [...JSON.parse(passage.dataset.text)].slice(start, end).join("").trim();
  return words ? { passage_id: JSON.parse(passage.dataset.passage), seen: passage.dataset.seen, start, end, words } : null;
}

function spanWithin(range, run) {
  const text = run.firstChild;
  const offset = (units) => Number(run.dataset.at) + [...text.data.slice(0, units)].length;
  const start = range.startContainer === text ? range.startOffset : 0;
  const end = range.endContainer === text ? range.endOffset : text.length;
  return [offset(start), offset(end)];
}
