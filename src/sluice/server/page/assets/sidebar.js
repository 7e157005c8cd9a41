// Lists the stored conversations by age. On a narrow screen the list is a drawer over the page.

import { lastActive } from "./conversation.js";
import { $, ask, element, iconButton } from "./dom.js";
import { newestFirst, remove } from "./store.js";

const DAY_MS = 86_400_000;
const AGES = [["Today", 0], ["Yesterday", 1], ["Past week", 7], ["Past month", 30], ["Older", Infinity]];
const [list, search, toggle] = ["#conversations", "#search", "#toggle-sidebar"].map($);
const narrow = matchMedia("(width <= 48rem)");
let current = null;
let drawn = "";

export function showSidebar(conversation = current) {
  current = conversation;
  const words = search.value.trim().toLowerCase();
  const has = (text) => text.toLowerCase().includes(words);
  const found = newestFirst().filter(({ title, messages }) => has(title) || messages.some(({ content }) => has(content)));
  // Drawing an unchanged list again would take the focus from it.
  const signature = JSON.stringify([current.id, words, found.map((each) => [each.id, each.title, age(each)])]);
  if (signature === drawn) return;
  drawn = signature;
  const groups = [...Map.groupBy(found, age)].flatMap(([name, group]) => [
    element("h2", {}, name),
    element("ul", {}, ...group.map(entry)),
  ]);
  list.replaceChildren(...(words && !found.length ? [element("p", {}, "No conversation has that text.")] : groups));
}

export function closeDrawer() {
  if (narrow.matches && isOpen()) {
    setOpen(false);
    toggle.focus();
  }
}

function age(conversation) {
  const days = Math.ceil((new Date().setHours(0, 0, 0, 0) - lastActive(conversation)) / DAY_MS);
  return AGES.find(([, most]) => days <= most)[0];
}

function entry(conversation) {
  const { id } = conversation;
  const title = conversation.title || "Untitled";
  const link = element("a", { href: `#${id}`, title, dir: "auto", onclick: closeDrawer }, title);
  if (conversation === current) link.ariaCurrent = "page";
  const deleteButton = iconButton("delete", `Delete “${title}”`, async () => {
    $("#confirm bdi").textContent = title;
    if (!(await ask($("#confirm")))) return;
    $("#new-chat").focus();
    remove(conversation);
  });
  return element("li", {}, link, deleteButton);
}

const isOpen = () => document.body.classList.contains("sidebar-open");

function setOpen(open) {
  document.body.classList.toggle("sidebar-open", open);
  toggle.ariaExpanded = String(open);
  $("main").inert = open && narrow.matches;
}

search.oninput = () => showSidebar();
toggle.onclick = () => {
  setOpen(!isOpen());
  if (narrow.matches) $("#close-sidebar").focus();
};
$("#close-sidebar").onclick = $("#scrim").onclick = closeDrawer;
narrow.onchange = () => setOpen(!narrow.matches);
narrow.onchange();
