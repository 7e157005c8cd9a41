// Shows an image in a list. It is drawn on a canvas, so the page's policy need allow no data or blob address.

import { element, iconButton } from "./dom.js";
import { asBlob } from "./images.js";
import { offerFocus } from "./textbox.js";

const LONGEST_SIDE_PX = 640;

/** `load` resolves to the image's file, if that is stored. With `onRemove`, there is a button that calls it. */
export function thumbnail(image, load, onRemove) {
  const scale = Math.min(1, LONGEST_SIDE_PX / Math.max(image.width, image.height));
  const [width, height] = [image.width, image.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height, role: "img", ariaLabel: image.name, title: image.name });
  const node = element("li", {}, canvas, onRemove && iconButton("close", `Remove “${image.name}”`, remove));
  const missing = element("span", { className: "hint" }, `“${image.name}” is not stored.`);

  /** The focus goes on to a neighbour, or else to the text box. */
  function remove() {
    const next = (node.nextSibling ?? node.previousSibling)?.querySelector("button");
    if (next) next.focus();
    else offerFocus(node.closest("form").querySelector("textarea"));
    node.remove();
    onRemove();
  }

  async function draw() {
    const size = { resizeWidth: width, resizeHeight: height, resizeQuality: "high" };
    const bitmap = await createImageBitmap(asBlob(await load()), size);
    canvas.getContext("2d").drawImage(bitmap, 0, 0, width, height);
    bitmap.close();
  }

  draw().catch(() => canvas.replaceWith(missing));
  return node;
}
