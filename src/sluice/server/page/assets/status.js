// Shows what the server is doing: its loaded models, their memory and its throughput.

import { fetchJson } from "./api.js";
import { $, closeFromBackdrop, element, sleep } from "./dom.js";

const POLL_MS = 1000;
const CHART_SAMPLES = 60;
const TIERS = { vram: "Weights in VRAM", ram: "Weights in RAM", disk: "Weights on disk" };
const dialog = $("#status");
let polling = false;

export async function openStatus() {
  dialog.showModal();
  if (polling) return;
  polling = true;
  const history = [];
  for (let before = null; dialog.open; await sleep(POLL_MS)) {
    try {
      const now = { ...(await fetchJson("status")), at: performance.now() };
      const rates = now.models.map((model) => ratesOf(model, now.at, before));
      if (before) history.push(rates.reduce((sum, { decode }) => sum + decode, 0));
      history.splice(0, history.length - CHART_SAMPLES);
      drawModels(now, rates);
      before = now;
    } catch (error) {
      $("#residents").replaceChildren(element("p", { className: "ending failed" }, error.message));
      [before, history.length] = [null, 0];
    }
    drawChart(history);
  }
  polling = false;
}

/** Says why an answer has not begun. A server that is gone is reported by the answer's own request. */
export async function describeWait(name) {
  const status = await fetchJson("status").catch(() => null);
  if (!status) return "";
  return status.loading && !status.models.some((model) => model.name === name)
    ? describeLoad(status.loading)
    : "Reading the conversation…";
}

const describeLoad = ({ name, share }) => `Loading ${name}…${share ? ` ${Math.floor(100 * share)}%` : ""}`;

/** Returns tokens a second. A model's counts start again when it is loaded again. */
function ratesOf(model, at, before) {
  const old = before?.models.find(({ name }) => name === model.name) ?? model;
  const rate = (count) => Math.max(0, (1000 * (model[count] - old[count])) / (at - (before?.at ?? 0)));
  return { decode: rate("decode_tokens"), prefill: rate("prefill_tokens") };
}

/** The chart's own units are percentages. */
function drawChart(history) {
  $("#throughput").textContent = history.length ? number(history.at(-1)) : "–";
  const [top, steps] = [Math.max(1, ...history), Math.max(1, history.length - 1)];
  const points = history.map((rate, at) => `${(100 * at) / steps},${100 * (1 - rate / top)}`).join(" ");
  $("#chart polyline").setAttribute("points", points);
  $("#chart polygon").setAttribute("points", history.length > 1 ? `0,100 ${points} 100,100` : "");
}

function drawModels({ models, loading }, rates) {
  const cards = models.map((model, at) => card(model, rates[at]));
  if (loading) cards.unshift(element("p", { className: "waiting" }, describeLoad(loading)));
  if (!cards.length) cards.push(element("p", { className: "hint" }, "No model is loaded. A message loads one."));
  $("#residents").replaceChildren(...cards);
}

function card(model, { decode, prefill }) {
  const bar = element("div", { className: "tiers" });
  const weights = Object.entries(TIERS).flatMap(([tier, label]) => {
    const size = model.weight_bytes[tier];
    if (size) bar.appendChild(element("span", { className: tier })).style.flexGrow = size / 2 ** 10;
    return [element("dt", { className: tier }, label), element("dd", {}, bytes(size))];
  });
  const memory = ["vram", "ram"].filter((tier) => model[`${tier}_bytes`]);
  const facts = {
    "Total memory": memory.map((tier) => `${bytes(model[`${tier}_bytes`])} ${tier.toUpperCase()}`).join(", ") || "–",
    Device: model.device,
    Context: `${number(model.context)} tokens`,
    "KV cache": `${number((100 * model.used_pages) / (model.total_pages || 1))}% used`,
    Answers: `${model.running} running, ${model.waiting} waiting`,
    Generating: `${number(decode)} tok/s`,
    "Reading prompts": `${number(prefill)} tok/s`,
    Unloads: describeExpiry(model),
  };
  const rows = Object.entries(facts).flatMap(([name, fact]) => [element("dt", {}, name), element("dd", {}, fact)]);
  const parts = [element("h3", {}, model.name), bar, element("dl", {}, ...weights), element("dl", {}, ...rows)];
  return element("section", { className: "card" }, ...parts);
}

function describeExpiry({ expires_at: expiry, requests }) {
  if (expiry === null) return "not on a timer";
  if (requests) return "not while in use";
  return `in ${number(Math.max(1, (expiry - Date.now() / 1000) / 60))} min`;
}

const number = (value) => Math.round(value).toLocaleString("en");

function bytes(size) {
  if (!size) return "none";
  return size < 2 ** 30 ? `${number(Math.ceil(size / 2 ** 20))} MiB` : `${(size / 2 ** 30).toFixed(1)} GiB`;
}

closeFromBackdrop(dialog);
