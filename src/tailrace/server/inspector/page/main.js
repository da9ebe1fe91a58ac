// The page's controls. Each change requests a new report from the server.

import { getElement, formatCount, createElement, renderText, setChildren, isMisleadingInTextarea } from "./dom.js";
import * as editor from "./editor.js";
import * as history from "./history.js";
import * as recordList from "./record_list.js";
import * as records from "./records.js";
import * as server from "./server.js";
import * as settings from "./settings.js";
import { clearReport, setOutcome, showReport } from "./view.js";

const POLL_INTERVAL_SECONDS = 3;
const TEXT_REPLACED = Symbol("the abort reason of a generation whose text was replaced or edited");

let statusJson = null; // the models and their parser settings, as JSON; null before initialization
let isStale = false;
let isParsing = false;
let generationController = null; // the AbortController of the running generation
let isGeneratedText = false; // if true, the panels autoscroll
let actionError = ""; // the last action's error message, shown until the next action

// The server

async function initializePage() {
  const setup = await server.fetchSetup();
  if (statusJson === null) {
    settings.initializeControls(setup);
    getElement("prompt").value = setup.prompt;
    setText(settings.getSample());
  }
  await pollStatus();
  getElement("unlock").hidden = true;
  getElement("main").hidden = false;
  refreshReport();
}

// The server may have restarted with other models, and may have new records.
async function pollStatus() {
  const readQuery = () => ({ model: getElement("model").value, ...recordList.readQuery() });
  const query = readQuery();
  const { records: summaries, paging, ...status } = await server.fetchStatus(query);
  if (JSON.stringify(query) !== JSON.stringify(readQuery())) return; // a control changed during the request
  recordList.showRecordList(summaries, paging, (name) =>
    runAction(async () => openRecord({ name, ...(await server.fetchRecord(name)) })),
  );
  setChildren("server-state", [renderText(status.problem ?? "")]);
  if (statusJson === JSON.stringify(status)) return;
  statusJson = JSON.stringify(status);
  showModels(status);
}

async function changeRecordPage(updatePageIndex) {
  updatePageIndex();
  await pollStatus();
  getElement("recent").scrollTop = 0;
}

function showModels({ model, models, served: parserSettings }) {
  setChildren(
    "model",
    models.map((name) => new Option(name, name, false, name === model)),
  );
  setChildren("model-name", [renderText(model ?? "")]);
  getElement("model-choice").hidden = models.length < 2;
  getElement("model-name").hidden = models.length >= 2;
  const hadSample = editor.getText() === settings.getSample();
  if (parserSettings) settings.applyServedSettings(parserSettings);
  if (hadSample) setText(settings.getSample());
  refreshReport();
}

async function pollIfVisible() {
  if (document.hidden || getElement("main").hidden) return;
  await pollStatus().catch((error) => {
    statusJson = ""; // forces a full render when the server is reachable again
    setChildren("server-state", [error.message]);
    if (error instanceof server.ApiKeyError) showError(error);
  });
}

async function runPollLoop() {
  await pollIfVisible();
  setTimeout(runPollLoop, POLL_INTERVAL_SECONDS * 1000);
}

async function submitApiKey() {
  server.setApiKey(getElement("key").value.trim());
  await initializePage();
  getElement("key").value = "";
  getElement("dialect").focus();
}

// The text

function setText(value) {
  editor.setText(value);
  resetCut();
}

function resetCut() {
  getElement("cut").max = [...editor.getText()].length; // code points, as the server counts
  getElement("cut").value = getElement("cut").max;
}

// Resets all state that describes the current text, before it is replaced.
function clearTextState() {
  stopFollowingGeneration();
  settings.restoreUserSettings();
  records.showRecord(null);
}

function stopFollowingGeneration() {
  generationController?.abort(TEXT_REPLACED);
  isGeneratedText = false;
}

const showRecord = (loadedRecord) => records.showRecord(loadedRecord, (other) => runAction(() => openRecord(other)));

// Returns a function that restores `text` with the current settings and record.
function takeSnapshot(text = editor.getText()) {
  const [restoreSettings, record] = [settings.snapshotSettings(), records.getOpenRecord()];
  return () => {
    clearTextState();
    setText(text);
    restoreSettings();
    showRecord(record);
  };
}

// `getValue` is called after the user's settings are restored.
function replaceText(getValue) {
  history.pushSnapshot(takeSnapshot());
  clearTextState();
  setText(getValue());
}

// Setting a textarea's value clears the native undo history, so Ctrl+Z, Ctrl+Shift+Z and Ctrl+Y are routed to ours.
function handleKeydown(event) {
  const direction = { z: event.shiftKey ? "redo" : "undo", y: "redo" }[event.key?.toLowerCase()];
  const hasOwnHistory = event.target.matches("#tools, #prompt, #key, #max-tokens, #search");
  if (!(event.ctrlKey || event.metaKey) || !direction || hasOwnHistory) return;
  if (!history.canRestore(direction) || !editor.isUnedited()) return;
  event.preventDefault();
  runAction(() => history.restoreSnapshot(direction, takeSnapshot()));
}

function handleTextEdit(replacedText) {
  stopFollowingGeneration();
  if (replacedText) history.pushSnapshot(takeSnapshot(replacedText));
  if (replacedText === null) settings.resetPageOptions(["end"]);
  else clearTextState();
  resetCut();
}

function applyHint({ text, ...changes }) {
  if (text !== undefined) {
    history.pushSnapshot(takeSnapshot());
    setText(text);
  }
  settings.applySettings(changes);
}

function handleSettingChange({ target }) {
  settings.markSetByUser(target.id);
  if (target.id === "dialect" && settings.isSample(editor.getText())) setText(settings.getSample()); // never overwrites user text
}

function openRecord(loadedRecord) {
  const { outputs, choice = 0 } = loadedRecord;
  const attempt = loadedRecord.attempt ?? (outputs[choice]?.length ?? 1) - 1;
  const { chunks = [], end = "stop", parser } = outputs[choice]?.[attempt] ?? {};
  replaceText(() => chunks.join(""));
  const { stop, ...parserSettings } = parser ?? {};
  settings.overrideSettings({ ...parserSettings, end });
  showRecord({ ...loadedRecord, choice, attempt, inputJson: parser && serializeInput(buildParseRequest()) });
  getElement("record").scrollIntoView({ block: "nearest" });
}

async function openFile() {
  const [file] = getElement("file").files;
  if (!file) return;
  const loadedRecord = await server.uploadRecord(file).finally(() => (getElement("file").value = ""));
  openRecord({ ...loadedRecord, path: `./${file.name}` });
}

async function generateOutput() {
  const [prompt, model, max_tokens] = [
    getElement("prompt").value,
    getElement("model").value,
    getElement("max-tokens").valueAsNumber,
  ];
  const request = { prompt, model, max_tokens, tools: settings.readTools() };
  const usesRecordTools = settings.hasOverriddenTools();
  replaceText(() => "");
  if (usesRecordTools) settings.overrideSettings({ tools: request.tools });
  settings.useServedDialect();
  const { signal } = (generationController = new AbortController());
  isGeneratedText = true;
  showGenerationStatus("Stop", "Waiting for the model…");
  refreshReport();
  let hasEnded = false;
  try {
    for await (const { text, in_reasoning, end } of server.streamRawOutput(request, signal)) {
      hasEnded = Boolean(end);
      settings.applySettings({ in_reasoning, ...(end && { end }) });
      editor.appendText(text);
      resetCut();
      refreshReport();
    }
    showGenerationStatus("Ask", "The model's raw text is above.");
  } catch (error) {
    showGenerationStatus("Ask", signal.aborted ? "Stopped." : "");
    if (!hasEnded && signal.reason !== TEXT_REPLACED) settings.applySettings({ end: "abort" });
    if (!signal.aborted) throw error;
  } finally {
    generationController = null;
  }
}

function showGenerationStatus(action, status) {
  getElement("go").textContent = action;
  getElement("asking").textContent = status;
}

// The report

function buildParseRequest() {
  const [cut, chunk_size] = [getElement("cut").valueAsNumber, getElement("chunk-size").valueAsNumber];
  const is_generating = generationController?.signal.aborted === false;
  return { text: editor.getText(), cut, chunk_size, is_generating, ...settings.readSettings() };
}

// Serializes the fields that affect the reply.
const serializeInput = ({ chunk_size, ...input }) => JSON.stringify(input);

function describeSliders() {
  const [cut, length] = [getElement("cut").valueAsNumber, Number(getElement("cut").max)];
  const total = formatCount(length, "character");
  const descriptions = {
    cut: cut === length ? `none: all ${total}` : `after ${cut.toLocaleString("en")} of ${total}`,
    "chunk-size": formatCount(getElement("chunk-size").valueAsNumber, "character"),
  };
  for (const [id, description] of Object.entries(descriptions)) {
    getElement(`${id}-value`).textContent = description;
    getElement(id).setAttribute("aria-valuetext", description);
  }
}

// Coalesces requests: one in flight, then one more if anything changed, so dragging a slider builds no queue.
async function refreshReport() {
  describeSliders();
  settings.describeOptions();
  getElement("outcome-sample").hidden = Boolean(records.getOpenRecord()) || editor.getText() !== settings.getSample();
  getElement("text-caution").hidden = !isMisleadingInTextarea(editor.getText());
  isStale = true;
  if (isParsing) return;
  isParsing = true;
  getElement("results").setAttribute("aria-busy", "true");
  while (isStale) {
    isStale = false;
    await fetchAndShowReport();
  }
  getElement("results").setAttribute("aria-busy", "false");
  isParsing = false;
}

async function fetchAndShowReport() {
  try {
    const request = buildParseRequest();
    const report = await server.fetchReport(records.isRecordOnly() ? { ...request, text: "" } : request);
    if (!records.isRecordOnly()) {
      const outcome = records.selectOutcome(report.outcome, serializeInput(request));
      showReport(
        { ...report, outcome },
        {
          isGrowing: isGeneratedText,
          isGenerating: request.is_generating,
          applyHint: (changes) => runAction(() => applyHint(changes)),
        },
      );
    }
    settings.describeTools(report.tools);
    getElement("results").classList.remove("outdated");
    setChildren("problem", [renderText(actionError)]);
  } catch (error) {
    getElement("results").classList.add("outdated");
    clearReport();
    setOutcome({ level: "mild", message: "The text was not parsed." });
    showError(error);
  }
}

async function saveTest() {
  const { source } = await server.fetchTestSource(buildParseRequest());
  const link = createElement("a");
  link.href = URL.createObjectURL(new Blob([source], { type: "text/x-python" }));
  link.download = "test_reply.py";
  link.click();
  URL.revokeObjectURL(link.href);
}

function showError(error) {
  setChildren("problem", [renderText(error.message)]);
  if (error instanceof server.ApiKeyError) {
    getElement("main").hidden = true;
    getElement("unlock").hidden = false;
    getElement("key").select();
    getElement("key").focus();
  }
}

// Runs a user action, and then shows the report or the error.
async function runAction(action) {
  actionError = "";
  getElement("results").setAttribute("aria-busy", "true");
  try {
    await action();
  } catch (error) {
    actionError = error.message;
    showError(error);
  }
  if (!getElement("main").hidden) refreshReport();
}

function bindAction(id, type, action) {
  getElement(id).addEventListener(type, (event) => {
    if (type === "submit") event.preventDefault();
    runAction(() => action(event));
  });
}

bindAction("unlock", "submit", submitApiKey);
bindAction("ask", "submit", () => (generationController ? generationController.abort() : generateOutput()));
bindAction("input", "submit", () => {});
bindAction("input", "input", handleSettingChange);
bindAction("cut", "input", () => (isGeneratedText = false));
bindAction("chunk-size", "input", () => {});
bindAction("sample", "click", () => replaceText(settings.getSample));
bindAction("undo", "click", () => history.restoreSnapshot("undo", takeSnapshot()));
bindAction("redo", "click", () => history.restoreSnapshot("redo", takeSnapshot()));
bindAction("record-filter", "input", () => changeRecordPage(recordList.resetPage));
bindAction("newer", "click", () => changeRecordPage(() => recordList.movePage(-1)));
bindAction("older", "click", () => changeRecordPage(() => recordList.movePage(1)));
bindAction("model", "change", pollStatus);
bindAction("file", "change", openFile);
bindAction("choice", "change", ({ target }) =>
  openRecord({ ...records.getOpenRecord(), choice: target.selectedIndex, attempt: undefined }),
);
bindAction("save-test", "click", saveTest);
editor.onEdit(handleTextEdit);
getElement("open-file").addEventListener("click", () => getElement("file").click());
getElement("labels").addEventListener("input", ({ target }) =>
  getElement("coloured").classList.toggle("labelled", target.checked),
);
document.addEventListener("keydown", handleKeydown);
window.addEventListener("focus", pollIfVisible);
initializePage()
  .catch(showError)
  .finally(() => setTimeout(runPollLoop, POLL_INTERVAL_SECONDS * 1000));
