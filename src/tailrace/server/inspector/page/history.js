// Undo and redo for actions that replace the whole text. An entry is a function that restores one state of the page.

import { getElement } from "./dom.js";

const stacks = { undo: [], redo: [] };

// `direction` is "undo" or "redo".
export const canRestore = (direction) => stacks[direction].length > 0;

export function pushSnapshot(snapshot) {
  stacks.undo.push(snapshot);
  stacks.redo.length = 0;
  updateButtons();
}

// Restores the latest entry in `direction`, and keeps `currentSnapshot` for the opposite direction.
export function restoreSnapshot(direction, currentSnapshot) {
  const opposite = direction === "undo" ? "redo" : "undo";
  const hadFocus = document.activeElement === getElement(direction);
  stacks[opposite].push(currentSnapshot);
  stacks[direction].pop()();
  updateButtons();
  if (hadFocus && !canRestore(direction)) getElement(opposite).focus(); // a disabled button cannot keep the focus
}

function updateButtons() {
  for (const direction of Object.keys(stacks)) getElement(direction).disabled = !canRestore(direction);
}
