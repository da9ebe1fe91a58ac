// The raw text. It is stored outside its textarea, which would normalize a model's \r\n and \r to \n.

import { getElement, updateWithAutoscroll } from "./dom.js";

const textarea = getElement("text");
const normalizeNewlines = (value) => value.replace(/\r\n?/g, "\n");

let text = "";
let lastSetText = ""; // the text after the last full replacement, as opposed to an edit
let pastedText = null;
let pendingEdit = null; // the edit that the browser is about to make

export const getText = () => text;

export const isUnedited = () => text === lastSetText;

export function setText(value) {
  text = lastSetText = value;
  if (textarea.value !== normalizeNewlines(value)) textarea.value = value;
}

export function appendText(suffix) {
  updateWithAutoscroll(textarea, () => setText(text + suffix));
}

// The listener receives the previous text if the edit replaced all of it, and otherwise null.
export function onEdit(listener) {
  textarea.addEventListener("paste", ({ clipboardData }) => (pastedText = clipboardData.getData("text/plain")));
  textarea.addEventListener("beforeinput", ({ data }) => {
    pendingEdit = { start: textarea.selectionStart, stop: textarea.selectionEnd, inserted: pastedText ?? data ?? "" };
    pastedText = null;
  });
  textarea.addEventListener("input", () => {
    const units = text.match(/\r\n|[^]/g) ?? []; // one for each position in the textarea
    const before = normalizeNewlines(text);
    const matchesPendingEdit =
      pendingEdit && applyEdit(before.split(""), pendingEdit, normalizeNewlines) === textarea.value;
    const edit = matchesPendingEdit ? pendingEdit : computeEdit(before, textarea.value);
    const replacedText = edit.start === 0 && edit.stop === units.length ? text : null;
    text = applyEdit(units, edit, normalizePastedText);
    if (replacedText) lastSetText = text;
    pendingEdit = null;
    listener(replacedText);
  });
}

function applyEdit(units, { start, stop, inserted }, convert) {
  return units.slice(0, start).join("") + convert(inserted) + units.slice(stop).join("");
}

// As in `tailrace parse`: if every line ends in CRLF, the CRs came from copying, not from the model.
const normalizePastedText = (value) => (/(?<!\r)\n/.test(value) ? value : value.replaceAll("\r\n", "\n"));

// Diffs the text for a deletion, a drop or a native undo, whose events do not give a position.
function computeEdit(before, after) {
  const minLength = Math.min(before.length, after.length);
  let [start, suffixLength] = [0, 0];
  while (start < minLength && before[start] === after[start]) start++;
  while (suffixLength < minLength - start && before.at(-1 - suffixLength) === after.at(-1 - suffixLength))
    suffixLength++;
  return { start, stop: before.length - suffixLength, inserted: after.slice(start, after.length - suffixLength) };
}
