import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [baseURL, mode, options] = process.argv.slice(2);
const result = await (mode === "stream" ? streamText : generateText)({
  // Each step opens a new connection, which any worker may accept.
  model: createOpenAI({ baseURL, apiKey: "none", headers: { connection: "close" } })("local"),
  prompt: "When is high tide?",
  tools: { tide_table: tool({ inputSchema: z.object({ port: z.string() }), execute: async () => "06:10" }) },
  stopWhen: stepCountIs(2),
  providerOptions: { openai: JSON.parse(options) },
  maxRetries: 0,
});
console.log(JSON.stringify({ text: await result.text, warnings: await result.warnings }));
