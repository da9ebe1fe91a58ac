// The list of recorded requests, with its filter and paging.

import { createButton, getElement, createElement, renderText, setChildren } from "./dom.js";

const TIME_FORMAT = { dateStyle: "short", timeStyle: "medium" };

let renderedListJson;
let pageIndex = 0;
let openRecordName;

export const readQuery = () => ({
  search: getElement("search").value,
  problems_only: getElement("problems-only").checked,
  page: pageIndex,
});

export const resetPage = () => (pageIndex = 0);

export const movePage = (offset) => (pageIndex = Math.max(pageIndex + offset, 0));

// `summaries` is null if recording is off. `onOpen` receives the name of the clicked record.
export function showRecordList(summaries, paging, onOpen) {
  const { page = 0, start = 0, stop = 0, total = 0 } = paging ?? {};
  const { search, problems_only } = readQuery();
  const isFiltered = Boolean(search) || problems_only;
  pageIndex = page;
  getElement("not-recording").hidden = summaries !== null;
  getElement("no-records").hidden = summaries === null || total > 0 || isFiltered;
  getElement("record-filter").hidden = getElement("paging").hidden = summaries === null || !(total || isFiltered);
  const range = total ? `${start + 1} to ${stop} of ${total.toLocaleString("en")}` : "No request matches.";
  if (getElement("page-range").textContent !== range) setChildren("page-range", [range]);
  getElement("newer").disabled = start === 0;
  getElement("older").disabled = stop === total;
  const json = JSON.stringify(summaries);
  if (json === renderedListJson) return;
  renderedListJson = json;
  const focusedName = getElement("recent").querySelector(":focus")?.value;
  setChildren(
    "recent",
    (summaries ?? []).map((summary) => createElement("li", "", createRow(summary, onOpen))),
  );
  getRows()
    .find(({ value }) => value === focusedName)
    ?.focus();
  markOpenRow(openRecordName);
}

function createRow({ name, id, time, route, model, preview, marks }, onOpen) {
  const tags = marks.flatMap(({ text, level }) => [" ", createElement("span", `tag mark ${level}`, renderText(text))]);
  const timestamp = createElement("span", "hint", new Date(time).toLocaleString([], TIME_FORMAT));
  const rowButton = createButton(
    "",
    () => onOpen(name),
    createElement("span", "", timestamp, ...tags),
    createElement("code", "", renderText(preview.replace(/\s+/g, " "))),
  );
  rowButton.value = name;
  rowButton.title = [id, route, model].filter(Boolean).join("\n");
  return rowButton;
}

const getRows = () => [...getElement("recent").querySelectorAll("button")];

export function markOpenRow(name) {
  openRecordName = name;
  for (const row of getRows()) row.setAttribute("aria-current", row.value === name);
}
