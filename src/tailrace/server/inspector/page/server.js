// The HTTP client for the inspector's routes.

export class ApiKeyError extends Error {}

let apiKey = "";

export function setApiKey(value) {
  if (!/^[!-~]+$/.test(value)) throw new ApiKeyError("An API key is printable ASCII, with no spaces.");
  apiKey = value;
}

export const fetchSetup = () => fetchJson("setup");

export const fetchStatus = (query) => fetchJson(`status?${new URLSearchParams(query)}`);

export const fetchReport = (request) => fetchJson("parse", JSON.stringify(request));

export const fetchTestSource = (request) => fetchJson("test", JSON.stringify(request));

export const fetchRecord = (name) => fetchJson(`records/${encodeURIComponent(name)}`);

export const uploadRecord = (file) => fetchJson("record", file);

// Yields {text, in_reasoning, end} as the model generates.
export async function* streamRawOutput(request, signal) {
  const response = await sendRequest("ask", JSON.stringify(request), signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  let hasEnded = false;
  for (let result = await reader.read(); !result.done; result = await reader.read()) {
    const lines = (partialLine + result.value).split("\n");
    partialLine = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      signal.throwIfAborted(); // the text may have been replaced
      const delta = JSON.parse(line.slice("data: ".length));
      if (delta.error) throw new Error(delta.error.message);
      hasEnded = Boolean(delta.end);
      yield delta;
    }
  }
  if (!hasEnded) throw new Error("The connection closed before the reply was finished.");
}

const fetchJson = async (route, body) => (await sendRequest(route, body)).json();

async function sendRequest(route, body, signal) {
  const headers = { "Content-Type": "application/json", ...(apiKey && { "x-api-key": apiKey }) };
  const options = { method: body ? "POST" : "GET", headers, body, signal };
  const response = await fetch(`inspector/${route}`, options).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new ApiKeyError(apiKey ? "That API key is wrong." : "");
  const errorBody = await response.json().catch(() => null); // a proxy's error may not be JSON
  throw new Error(errorBody?.error?.message ?? `The server answered with status ${response.status}.`);
}
