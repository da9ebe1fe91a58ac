// Renders a parse report.

import {
  createButton,
  getElement,
  formatCount,
  createElement,
  renderText,
  setChildren,
  updateWithAutoscroll,
} from "./dom.js";

const EVENT_CLASSES = { Text: "content", Reasoning: "reasoning", Notice: "notice", Finish: "finish" };
const FINISH_DESCRIPTIONS = {
  stop: "The model ended its turn.",
  tool_calls: "The model ended its turn, and waits for the result.",
  length: "Generation ended before the model had finished.",
};
const MAX_FINDINGS = 100;

// `applyHint` receives the settings changes of a hint whose button is clicked.
export function showReport(report, { isGrowing, isGenerating, applyHint }) {
  const updatePanel = (id, update) => (isGrowing ? updateWithAutoscroll(getElement(id), update) : update());
  updatePanel("coloured", () => showText(report));
  updatePanel("events", () => showSteps(report));
  showVerdict(report);
  showFindings(report, applyHint);
  showOutcome(report);
  getElement("finish").hidden = isGenerating;
  setChildren("finish-reason", [report.streamed.finish_reason]);
  setChildren("finish-sentence", [FINISH_DESCRIPTIONS[report.streamed.finish_reason]]);
  setChildren("reply", report.streamed.parts.flatMap((part) => createPartEntry(part, isGenerating)));
  if (isGrowing) for (const part of getElement("reply").children) part.scrollTop = part.scrollHeight;
  if (report.rest) scrollToCut();
}

// Removes the previous report, which does not describe the current text.
export function clearReport() {
  for (const id of ["coloured", "steps", "reply", "hints", "notices", "verdict"]) setChildren(id, []);
}

function showText({ stretches, end_token, rest }) {
  const spans = stretches.map(({ colour, text }) => createSpan(colour, text));
  if (end_token) spans.push(createSpan("markup", end_token, "end token"));
  if (rest) spans.push(createElement("span", "rest", renderText(rest)));
  setChildren("coloured", spans);
}

function createSpan(colour, text, label = colour) {
  const span = createElement("span", colour, renderText(text));
  span.dataset.label = span.title = label;
  return span;
}

// Scrolls only the two panels. `scrollIntoView` would also move the page, and the slider with it.
function scrollToCut() {
  const [container, events] = [getElement("coloured"), getElement("events")];
  const offset = container.lastChild.getClientRects()[0].top - container.getBoundingClientRect().top;
  if (offset < 0 || offset > container.clientHeight * 0.85) container.scrollTop += offset - container.clientHeight / 2;
  events.scrollTop = events.scrollHeight;
}

// Updates the sticky status bar.
function showOutcome({ outcome: { level, message }, notices, hints }) {
  const findingCount = hints.length + notices.length;
  setOutcome(
    { level: findingCount && level !== "bad" ? "doubt" : level, message },
    findingCount && `${formatCount(findingCount, "thing")} to look at`,
  );
}

export function setOutcome({ level, message }, linkText) {
  getElement("outcome").className = level;
  getElement("outcome-text").title = message; // the bar has a fixed height, so it may clip the message
  setChildren("outcome-text", [renderText(message)]);
  setChildren("outcome-more", [linkText || "See the result"]);
}

function showVerdict({ streamed, whole, chunks }) {
  const isSame = JSON.stringify(streamed) === JSON.stringify(whole);
  const description = `Parsed in ${formatCount(chunks, "chunk")} and in one piece`;
  getElement("verdict").className = isSame ? "hint" : "problem";
  setChildren("verdict", [
    isSame ? `${description}, the reply is the same.` : `${description}, the reply differs. This is a bug in tailrace.`,
  ]);
}

function showFindings({ notices, hints }, applyHint) {
  setChildren(
    "hints",
    hints.slice(0, MAX_FINDINGS).map((hint) => createHintItem(hint, applyHint)),
  );
  setChildren("notices", notices.slice(0, MAX_FINDINGS).map(createNoticeItem));
  getElement("no-findings").hidden = hints.length + notices.length > 0;
}

function createHintItem({ message, action, changes }, applyHint) {
  const item = createElement("li", "", createElement("p", "message", renderText(message)));
  if (action) item.append(createButton("", () => applyHint(changes), renderText(action)));
  return item;
}

export function createNoticeItem({ kind, raw, message }) {
  const sentence = createElement(
    "p",
    "message",
    renderText(message),
    " ",
    createElement("span", "tag notice", renderText(kind)),
  );
  return createElement("li", "", sentence, ...(raw ? [createElement("pre", "", renderText(raw))] : []));
}

// A chunk that emits no event shares a row with the next chunk that does.
function showSteps({ steps, omitted_step_count: omitted, end }) {
  const rows = [];
  let pendingChunks = [];
  for (const { chunk, events } of steps) {
    pendingChunks.push(
      chunk === null ? createElement("em", "", `end: ${end}`) : createElement("code", "chunk", renderSingleLine(chunk)),
    );
    if (!events.length) continue;
    rows.push(
      createElement(
        "tr",
        "",
        createElement("td", "", ...pendingChunks),
        createElement("td", "", ...events.map(createEventLine)),
      ),
    );
    pendingChunks = [];
  }
  setChildren("steps", rows);
  setChildren(
    "omitted",
    omitted ? [`Not listed: the first ${formatCount(omitted, "chunk")}. Move the cut to see them.`] : [],
  );
}

function createEventLine({ type, index, message, ...fields }) {
  const name = createElement(
    "span",
    `tag ${EVENT_CLASSES[type] ?? "call"}`,
    index === undefined ? type : `${type} ${index}`,
  );
  if (type === "Notice") return createElement("div", "", name, " ", renderText(message));
  return createElement(
    "div",
    "",
    name,
    " ",
    createElement("code", "", renderSingleLine(Object.values(fields).filter(Boolean).join(" "))),
  );
}

const renderSingleLine = (text) => renderText(text.replaceAll("\n", "↵").replaceAll("\t", "⇥"));

export function createPartEntry({ type, text, name, status, arguments: argumentsText }, isGenerating = false) {
  const term = createElement("dt", "", createElement("span", `tag ${type}`, type));
  if (type === "call") {
    const verdict =
      isGenerating && status === "cut"
        ? createElement("span", "status mild", "being written")
        : createElement("span", `status ${status === "complete" ? "good" : "bad"}`, status);
    term.append(" ", createElement("code", "", renderText(name)), " ", verdict);
  }
  return [term, createElement("dd", "", renderText(text ?? argumentsText))];
}
