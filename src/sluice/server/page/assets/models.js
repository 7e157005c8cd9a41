// The model picker.

import { fetchJson } from "./api.js";
import { $, element } from "./dom.js";

const [picker, banner] = ["#model", "#server-problem"].map($);
const NONE = "This server has no models to chat with. Get one with “sluice pull”.";
let models = [];
let drawn = "";

export const seesImages = (model) => models.some(({ name, vision }) => name === model && vision);

export async function loadModels(onLoaded) {
  let problem;
  try {
    const { data } = await fetchJson("v1/models");
    const writers = data.filter(({ task }) => task === "generate");
    models = writers.map(({ id, vision, max_model_len: context }) => ({ name: id, vision, group: context ? "Loaded" : "Available" }));
    models.sort((a, b) => b.group.localeCompare(a.group));
    problem = models.length ? "" : NONE;
  } catch (error) {
    problem = error.message;
  }
  banner.firstChild.textContent = problem;
  banner.hidden = !problem;
  onLoaded();
}

/** A conversation that has begun keeps a model that is gone until the user picks another, if there is a choice. */
export function showModels(conversation) {
  const isServed = () => models.some(({ name }) => name === conversation.model);
  const mayChange = !conversation.messages.length || models.length === 1;
  if (models.length && mayChange && !isServed()) conversation.model = models[0].name;
  const listed = isServed() ? models : [...models, { name: conversation.model, group: "Not available" }];
  if (drawn !== (drawn = JSON.stringify(listed))) {
    const groups = [...Map.groupBy(listed, ({ group }) => group)].map(([label, members]) =>
      element("optgroup", { label }, ...members.map(({ name }) => new Option(name || "No model", name))),
    );
    picker.replaceChildren(...groups);
  }
  if (picker.value !== conversation.model) picker.value = conversation.model;
}
