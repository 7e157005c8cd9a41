// Calls the server. Addresses are relative, so the page also works under a proxy's path.

import { askForKey, key } from "./key.js";

const UNREACHABLE = "The server cannot be reached. Check that it is still running.";
const BROKEN_OFF = "The connection to the server broke before the answer ended.";

export async function fetchJson(path, body) {
  return (await request(path, body)).json();
}

/** Yields the chunks of a streamed chat completion, and throws unless the stream ends as it should. */
export async function* streamChat(body, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  const response = await request("v1/chat/completions", streamed, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw new Error(BROKEN_OFF);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(sentence(chunk.error.message));
      yield chunk;
    }
  }
}

async function request(path, body, signal) {
  for (;;) {
    const offered = key;
    const headers = { "content-type": "application/json", ...(offered && { authorization: `Bearer ${offered}` }) };
    const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
    const response = await fetch(path, options).catch(() => Promise.reject(new Error(UNREACHABLE)));
    if (response.ok) return response;
    if (response.status !== 401) throw await refusal(response);
    if (offered === key && !(await askForKey())) throw new Error("This server needs its API key.");
  }
}

async function refusal(response) {
  const body = await response.json().catch(() => null);
  return new Error(sentence(body?.error?.message ?? `the server answered with status ${response.status}`));
}

/** Gives a message a capital and a full stop, unless it starts with a name such as `top_p`. */
function sentence(message) {
  return `${message.replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase())}.`;
}
