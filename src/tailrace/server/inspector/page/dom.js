// DOM helpers. Text from a model, a record or a user is inserted only as text nodes.

const RIGHT_TO_LEFT =
  "[\\u0590-\\u05ff\\u0606-\\u061b\\u061d-\\u06dc\\u06de-\\u08e1\\u08e3-\\u08ff\\ufb1d-\\ufdff\\ufe70-\\ufefc\\u{10800}-\\u{10fff}\\u{1e800}-\\u{1efff}]";
// U+FE0F is excluded: it only selects the emoji presentation of the preceding character.
const INVISIBLE = "(?![\\n\\t \\ufe0f])[\\p{Cc}\\p{Cf}\\p{Z}\\p{Default_Ignorable_Code_Point}]";
const SPECIAL = new RegExp(`(?<unseen>${INVISIBLE})|(?<words>${RIGHT_TO_LEFT}(?: ?${RIGHT_TO_LEFT})*)|\\n`, "gu");
const MISLEADING = new RegExp(`${INVISIBLE}|${RIGHT_TO_LEFT}`, "u");

export const getElement = (id) => document.getElementById(id);

export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function createElement(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export function createButton(className, onClick, ...children) {
  const node = createElement("button", className, ...children);
  node.type = "button";
  node.addEventListener("click", onClick);
  return node;
}

export function setChildren(id, children) {
  const fragment = document.createDocumentFragment();
  for (const child of children) fragment.append(child); // there may be too many to spread
  getElement(id).replaceChildren(fragment);
}

// Renders text in logical order, with nothing hidden. A browser would reverse `"a": 1, "b": 2` if the keys were Arabic,
// so each right-to-left run is isolated in a <bdi>. An invisible character gets a badge with its code point.
export function renderText(text) {
  const fragment = document.createDocumentFragment();
  let offset = 0;
  for (const { 0: match, index, groups } of text.matchAll(SPECIAL)) {
    const node = groups.unseen
      ? createBadge(match)
      : createElement(groups.words ? "bdi" : "span", groups.words ? "" : "newline", match);
    fragment.append(text.slice(offset, index), node);
    offset = index + match.length;
  }
  fragment.append(text.slice(offset));
  return fragment;
}

// Whether a textarea, which cannot contain the output of `renderText`, would reorder or hide part of the text.
export const isMisleadingInTextarea = (text) => MISLEADING.test(text);

// The badge contains the character itself, so that it is copied with the surrounding text.
function createBadge(character) {
  const node = createElement("span", "unseen", createElement("span", "", character));
  const code = character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  node.dataset.code = character === "\r" ? "CR" : `U+${code}`;
  return node;
}

// Runs `update`, and keeps `container` scrolled to the bottom unless the user has scrolled up.
export function updateWithAutoscroll(container, update) {
  const wasAtEnd = container.scrollHeight - container.scrollTop - container.clientHeight < 32;
  update();
  if (wasAtEnd) container.scrollTop = container.scrollHeight;
}
