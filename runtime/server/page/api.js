// Calls to the server.

import { forThisTab } from "./store.js";

const UNREACHABLE = "The server cannot be reached. Is it still running?";
let key = forThisTab.get("key");

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export function useKey(typed) {
  key = typed.trim().replace(/[^ -~]/g, "?"); // fetch throws on the rest
  forThisTab.set("key", key);
}

export const explain = (error) => (error instanceof TypeError ? UNREACHABLE : error.message);

async function call(path, fields, signal) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const wellFormed = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);
  const post = fields && { method: "POST", body: JSON.stringify(fields, wellFormed) };
  const response = await fetch(path, { ...post, headers, signal });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new Refusal(key ? "That API key is wrong." : "Enter this server's API key below.", 401);
  }
  const body = await response.json().catch(() => null); // a proxy's errors are not JSON
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw new Refusal(message, response.status);
}

export const json = async (path, fields, signal) => (await call(path, fields, signal)).json();

export async function* chatChunks(fields, signal) {
  const response = await call("v1/chat/completions", { ...fields, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (pending + part.value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply had ended.");
}
