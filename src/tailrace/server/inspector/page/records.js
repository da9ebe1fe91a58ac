// The record that is open.

import { createButton, getElement, formatCount, createElement, renderText, setChildren } from "./dom.js";
import { markOpenRow } from "./record_list.js";
import { createNoticeItem, createPartEntry, setOutcome } from "./view.js";

const MAX_DISPLAYED_CHARACTERS = 100_000; // of a prompt or a request

let openRecord = null; // {record, verdicts, outputs, outcomes, path, name, choice, attempt, inputJson}

export const getOpenRecord = () => openRecord;

// Whether the open record has no raw output to parse.
export const isRecordOnly = () =>
  Boolean(openRecord) && !openRecord.outputs[openRecord.choice]?.[openRecord.attempt].parser;

// Returns the heading for an open record whose text and settings are still `inputJson`, or else `parsedOutcome`.
// The last attempt's heading describes what the client got, which recovery or a stop string may have changed.
export function selectOutcome(parsedOutcome, inputJson) {
  if (inputJson !== openRecord?.inputJson) return parsedOutcome;
  const { outputs, outcomes, choice, attempt } = openRecord;
  const attemptCount = outputs[choice]?.length ?? 1;
  if (attempt === attemptCount - 1) return outcomes[choice];
  const { failure_message } = outputs[choice][attempt];
  return { level: "bad", message: `Attempt ${attempt + 1} of ${attemptCount} failed. ${failure_message}` };
}

// `onOpen` receives the record with another attempt selected.
export function showRecord(loadedRecord, onOpen) {
  openRecord = loadedRecord;
  getElement("record").hidden = !openRecord;
  getElement("results").classList.toggle("record-only", isRecordOnly());
  markOpenRow(openRecord?.name);
  if (!openRecord) return;
  const { record, verdicts, path, choice: index } = openRecord;
  const choice = record.choices[index];
  setChildren("record-facts", [renderText(formatRecordDetails(record, choice))]);
  setChildren(
    "record-error",
    record.error ? [renderText(`The request failed with status ${record.status}: ${record.error.message}`)] : [],
  );
  setChildren("record-notices", [
    ...record.notices.map(createNoticeItem),
    ...record.omitted.map(({ message }) => createElement("li", "", renderText(message))),
  ]);
  setChildren("record-verdict", [verdicts[index]]);
  setChildren("record-command", [
    renderText(`tailrace replay ${quoteForShell(path)}${isRecordOnly() ? "" : " --test"}`),
  ]);
  showTextTail("record-request", record.request ? JSON.stringify(record.request, null, 2) : record.request_text);
  showAttempts(choice?.attempts ?? [], onOpen);
  showRecordedReply(choice);
  getElement("choice-row").hidden = record.choices.length < 2;
  setChildren(
    "choice",
    record.choices.map((_, choiceIndex) => new Option(choiceIndex, choiceIndex, false, choiceIndex === index)),
  );
  if (isRecordOnly()) setOutcome(selectOutcome(null, openRecord.inputJson));
}

function showAttempts(attempts, onOpen) {
  const { record, outputs, choice, attempt: selectedIndex } = openRecord;
  const hadFocus = getElement("attempts").contains(document.activeElement);
  const items = attempts.map(({ failure, completion_tokens }, index) => {
    const button = createButton("", () => onOpen({ ...openRecord, attempt: index }), `Attempt ${index + 1}`);
    button.setAttribute("aria-current", index === selectedIndex);
    const message = createElement(
      "p",
      "message",
      renderText(outputs[choice][index].failure_message || "It needed no retry."),
      " ",
      failure ? createElement("span", "tag notice", renderText(failure)) : "",
    );
    const tokenCount = createElement("span", "hint", formatCount(completion_tokens, "token"));
    return createElement("li", failure ? "" : "succeeded", button, message, tokenCount);
  });
  setChildren("attempts", items);
  if (hadFocus) items[selectedIndex]?.firstChild.focus();
  const { shared_prompt_length, prompt_suffix } = attempts[selectedIndex] ?? {};
  const isRetry = selectedIndex > 0 && record.prompt !== null;
  const getSharedPrompt = () => [...record.prompt].slice(0, shared_prompt_length).join(""); // counted in code points
  showTextTail("record-prompt", isRetry ? getSharedPrompt() + prompt_suffix : record.prompt);
}

function formatRecordDetails({ id, time, route, model, seconds }, choice) {
  const tokens = choice && `${formatCount(choice.prompt_tokens, "token")} in, ${choice.completion_tokens} out`;
  return [id, new Date(time).toLocaleString(), route, model, `${seconds} s`, tokens].filter(Boolean).join(" · ");
}

// Shows only the end of a long text, which is the most relevant part of a prompt.
function showTextTail(id, text) {
  getElement(id).parentElement.hidden = text === null;
  const omittedCount = (text ?? "").length - MAX_DISPLAYED_CHARACTERS;
  const note =
    omittedCount > 0 ? `[The first ${formatCount(omittedCount, "character")} can be read in the file.]\n` : "";
  setChildren(id, [note, renderText((text ?? "").slice(-MAX_DISPLAYED_CHARACTERS))]);
}

function showRecordedReply(choice) {
  const reply = choice?.reply;
  const section = getElement("record-reply").parentElement;
  section.hidden = !reply;
  section.open = isRecordOnly() || choice.attempts.length > 0;
  setChildren("record-reply", reply?.parts.flatMap((part) => createPartEntry(part)) ?? []);
  setChildren("record-reply-notices", reply?.notices.map(createNoticeItem) ?? []);
}

const quoteForShell = (path) => (/^[\w./-]+$/.test(path) ? path : `'${path.replaceAll("'", "'\\''")}'`);
