import { writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import { Ollama } from "ollama";

const [directory, host, key, mode] = process.argv.slice(2);
const client = new Ollama({ host, headers: { Authorization: `Bearer ${key}` } });
const { model } = (await client.list()).models[0];
const properties = { path: { type: "string" }, content: { type: "string" } };
const parameters = { type: "object", properties, required: ["path", "content"] };
const tools = [{ type: "function", function: { name: "write_file", parameters } }];
const messages = [{ role: "user", content: "Write the tide notes." }];

while (messages.at(-1).role !== "assistant") {
  const response = await client.chat({ model, messages, tools, think: true, stream: mode === "stream" });
  const message = { role: "assistant", content: "", thinking: "", tool_calls: [] };
  for await (const { message: delta } of mode === "stream" ? response : [response]) {
    message.content += delta.content;
    message.thinking += delta.thinking ?? "";
    message.tool_calls.push(...(delta.tool_calls ?? []));
  }
  messages.push(message);
  for (const { function: call } of message.tool_calls) {
    writeFileSync(join(directory, basename(call.arguments.path)), call.arguments.content);
    messages.push({ role: "tool", tool_name: call.name, content: "Written." });
  }
}
console.log(messages.at(-1).content);
