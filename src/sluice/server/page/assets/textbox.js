// What the composer and the editor of a turn share: a box that grows with its text and sends on Enter.

const touch = matchMedia("(pointer: coarse)");

/** Safari ends a composition before it sends the key that ended it, and marks that key only with 229. */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

/** Focuses a box, unless that would raise a keyboard on the screen. */
export function offerFocus(box) {
  if (!touch.matches) box.focus();
}

export function fit(box) {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

/** A keyboard on the screen has no Shift+Enter, so there Enter breaks the line and the button sends. */
export function sendOnEnter(box) {
  box.addEventListener("input", () => fit(box));
  box.addEventListener("keydown", (event) => {
    const breaksLine = event.shiftKey || (touch.matches && !event.ctrlKey && !event.metaKey);
    if (event.key !== "Enter" || breaksLine || isComposing(event)) return;
    event.preventDefault();
    box.form.requestSubmit();
  });
}
