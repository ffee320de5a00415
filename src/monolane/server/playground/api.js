// The server's routes. Addresses are relative, so the page also works behind a proxy's path prefix.

const PATIENCE_MS = 5000; // for routes that a live server answers at once
const DRAWING_PATIENCE_MS = 20_000;

let key = "";

export class ApiError extends Error {
  constructor(message, status, code) {
    super(message);
    Object.assign(this, { status, code });
  }
}

export function useKey(text) {
  key = text.trim();
}

async function request(path, options) {
  const headers = new Headers(options.headers);
  // A header holds bytes, and the server compares them with its key in UTF-8.
  if (key) headers.set("Authorization", `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`);
  const response = await fetch(path, { cache: "no-store", ...options, headers }).catch((error) => {
    if (error.name === "AbortError") throw error;
    throw new ApiError(error.name === "TimeoutError" ? "The server is not answering." : "The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new ApiError(key ? "That is not this server's API key." : "This server needs its API key.", 401);
  }
  const error = (await response.json().catch(() => null))?.error;
  throw new ApiError(error?.message ?? `The server answered ${response.status}.`, response.status, error?.code);
}

/** The model's card, if the server is well. */
export async function fetchModel() {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  await request("health", { signal });
  return (await (await request("v1/models", { signal })).json()).data[0];
}

export async function drawMarkdown(text) {
  const signal = AbortSignal.timeout(DRAWING_PATIENCE_MS);
  return (await request("playground/markdown", { method: "POST", body: text, signal })).json();
}

/**
 * Calls `onChunk` for each chunk of a streamed chat completion, and throws unless the stream ends properly.
 * `numbers` holds each number as its JSON text, because JavaScript's own would round a seed of 64 bits.
 */
export async function streamChat(fields, numbers, signal, onChunk) {
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const literals = Object.entries(numbers).map(([name, literal]) => `"${name}":${literal},`);
  const body = `{${literals.join("")}${JSON.stringify({ ...fields, stream: true, stream_options }).slice(1)}`;
  const headers = { "Content-Type": "application/json" };
  const response = await request("v1/chat/completions", { method: "POST", headers, body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    signal.throwIfAborted();
    if (done) throw new ApiError("The connection closed before the answer ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message, undefined, chunk.error.code);
      onChunk(chunk);
    }
  }
}
