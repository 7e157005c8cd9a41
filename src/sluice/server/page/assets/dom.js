// Builds elements. A string always becomes a text node, never HTML.

export const $ = (selector) => document.querySelector(selector);

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Returns a new element. A child that is false, null or undefined is left out. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => (child ?? false) !== false));
  return made;
}

export function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  use.setAttribute("href", `#i-${name}`);
  svg.append(use);
  svg.ariaHidden = "true";
  return svg;
}

export function iconButton(name, label, onclick) {
  return element("button", { type: "button", className: "icon", title: label, ariaLabel: label, onclick }, icon(name));
}

/** Leaves equal text alone, so that a selection in it survives and a screen reader does not repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Tells screen readers of something that the eye would notice by itself. */
export function announce(text) {
  $("#announcer").replaceChildren(text);
}

/** Shows a dialog, and resolves to whether it was closed with the button whose value is "yes". */
export function ask(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

/** Lets a click beside a dialog close it as its own button would. */
export function closeFromBackdrop(dialog) {
  dialog.onmousedown = (event) => {
    if (event.target === dialog && event.offsetX < 0) dialog.querySelector("form").requestSubmit();
  };
}
