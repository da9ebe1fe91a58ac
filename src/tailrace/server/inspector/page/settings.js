// The parser settings: dialect, tools and options. A control's id is the field name that the server uses.
//
// An option set by Ask, a record or a hint applies to one text, and is reset when the text is replaced.
// An option set by the user persists. So do the user's dialect and tools, which a record overrides only while it is open.

import { getElement, formatCount, renderText, setChildren } from "./dom.js";

const SERVED = ""; // the option value of the served model's dialect
const RECORDED = "(recorded)"; // the option value of a dialect or tool choice that exists only in a record

const defaults = {
  end: "stop",
  calls: "live",
  unknown_tools: "content",
  tool_choice: "auto",
  parallel_tool_calls: true,
  in_reasoning: false,
};
const samples = new Map(); // keyed by the dialect's option value
const recordedValues = {};
let setByPage = new Set();
let overriddenValues = new Map(); // the user's dialect and tools, by control id
let servedDialect = "hermes"; // the fallback if no model is available

export const getSample = () =>
  samples.get(getElement("dialect").value) ?? samples.get(recordedValues.dialect.name) ?? "";

export const isSample = (text) => [...samples.values()].includes(text);

export function initializeControls({ dialects, tools }) {
  getElement("dialect").add(new Option(servedDialect, SERVED));
  for (const { name, label, sample } of dialects) {
    getElement("dialect").add(new Option(label, name));
    samples.set(name, sample);
  }
  samples.set(SERVED, samples.get(servedDialect));
  setValue("tools", tools);
}

export function applyServedSettings({ name, dialect, sample, ...options }) {
  servedDialect = dialect;
  samples.set(SERVED, sample);
  getElement("dialect").options[0].text = `${name} (served)`;
  for (const [id, value] of Object.entries(options)) {
    if (getValue(id) === defaults[id]) setValue(id, value);
    defaults[id] = value;
  }
}

export function readSettings() {
  const options = Object.fromEntries(Object.keys(defaults).map((id) => [id, getValue(id)]));
  return { dialect: getValue("dialect") || servedDialect, tools: readTools(), ...options };
}

export function readTools() {
  try {
    return JSON.parse(getValue("tools").trim() || "[]");
  } catch (error) {
    throw new Error(`The tools are not valid JSON: ${error.message}`);
  }
}

export function applySettings(changes) {
  for (const [id, value] of Object.entries(changes)) {
    setValue(id, value);
    if (id in defaults) setByPage.add(id);
  }
}

// Applies settings that belong to the current text, such as a record's, until `restoreUserSettings` is called.
export function overrideSettings(changes) {
  for (const id of ["dialect", "tools"]) if (id in changes) overriddenValues.set(id, getValue(id));
  applySettings(changes);
}

export function restoreUserSettings() {
  resetPageOptions([...setByPage]);
  for (const [id, value] of overriddenValues) setValue(id, value);
  overriddenValues.clear();
}

export const hasOverriddenTools = () => overriddenValues.has("tools");

export const useServedDialect = () => setValue("dialect", SERVED);

export function markSetByUser(id) {
  setByPage.delete(id);
  overriddenValues.delete(id);
}

export function resetPageOptions(ids) {
  for (const id of ids) if (setByPage.delete(id)) setValue(id, defaults[id]);
}

// Returns a function that restores the current settings.
export function snapshotSettings() {
  const values = ["dialect", "tools", ...Object.keys(defaults)].map((id) => [id, getValue(id)]);
  const [wasSetByPage, wasOverridden] = [new Set(setByPage), new Map(overriddenValues)];
  return () => {
    for (const [id, value] of values) setValue(id, value);
    [setByPage, overriddenValues] = [wasSetByPage, wasOverridden];
  };
}

// Lists non-default options in the summary, so that a collapsed section hides nothing that affects the result.
export function describeOptions() {
  const changedIds = Object.keys(defaults).filter((id) => getValue(id) !== defaults[id]);
  setChildren("options-summary", [renderText(changedIds.map(describeOption).join("; "))]);
}

export function describeTools(names) {
  setChildren("tools-summary", [
    renderText(names.length > 3 ? formatCount(names.length, "tool") : names.join(", ") || "none"),
  ]);
}

function describeOption(id) {
  const control = getElement(id);
  return control.dataset.unusual ?? `${control.labels[0].textContent} ${control.selectedOptions[0].text}`;
}

function getValue(id) {
  const control = getElement(id);
  if (control.type === "checkbox") return control.checked;
  return control.value === RECORDED && id in recordedValues ? recordedValues[id] : control.value;
}

function setValue(id, value) {
  const control = getElement(id);
  if (control.type === "checkbox") control.checked = value;
  else if (id === "tools") control.value = typeof value === "string" ? value : JSON.stringify(value, null, 2);
  else if ([...control.options].some((option) => option.value === value)) control.value = value;
  else setRecordedValue(control, value);
}

function setRecordedValue(select, value) {
  recordedValues[select.id] = value;
  const name = value.name ?? value.tools?.map((tool) => tool.name).join(", ") ?? value;
  [...select.options].find((option) => option.value === RECORDED)?.remove();
  select.add(new Option(`${name} ${RECORDED}`, RECORDED, false, true));
}
