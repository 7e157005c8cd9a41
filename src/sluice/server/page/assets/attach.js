// The images for the next message, which the user picks, pastes or drops.

import { $, announce, setText } from "./dom.js";
import { imageFrom } from "./images.js";
import { thumbnail } from "./thumbnails.js";

const MAX_IMAGES = 16;
const [form, list, picker, button, banner] = ["#composer", "#attached", "#image-files", "#attach", "#image-problem"].map($);
const images = new Set();
let reading = null; // the last batch of files, until it is read
let problem = "";
let target = { model: "", seesImages: false };
let onChange = () => {};

export const hasImages = () => images.size > 0;
export const imagesHoldBack = () => Boolean(reading) || (hasImages() && !target.seesImages);

export function takeImages() {
  const taken = [...images];
  images.clear();
  list.replaceChildren();
  problem = "";
  return taken;
}

export function showAttach(model, seesImages) {
  if (model !== target.model) problem = "";
  target = { model, seesImages };
  button.hidden = !seesImages;
  const stranded = hasImages() && !seesImages;
  setText(banner, stranded ? `${model} reads only text. Remove the images, or pick another model.` : problem);
  banner.hidden = !banner.textContent;
}

export function initAttach(listener) {
  onChange = listener;
  button.onclick = () => picker.click();
  picker.onchange = () => {
    add(picker.files);
    picker.value = ""; // Otherwise the same file could not be picked again.
  };
  document.onpaste = (event) => {
    const { files, types } = event.clipboardData;
    const isText = types.includes("text/plain") && types.includes("text/html"); // Office adds a picture of it.
    if (!files.length || isText || event.target.closest("dialog, .editor, #search")) return;
    event.preventDefault();
    add(files);
  };
  // Files are always taken, since the browser would otherwise leave the page to show them.
  document.ondragover = document.ondrop = document.ondragleave = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    form.classList.toggle("dropping", event.type === "dragover" && target.seesImages);
    if (event.type === "drop") add(event.dataTransfer.files);
  };
}

/** Reads one file at a time, which keeps their order and needs little memory. */
async function add([...files]) {
  problem = target.seesImages ? "" : `${target.model || "This model"} reads only text. Pick a model that sees images.`;
  if (target.seesImages) {
    const batch = (reading = Promise.resolve(reading).then(() => read(files)));
    changed();
    await batch;
    if (reading === batch) reading = null;
    announce(`${images.size} ${images.size === 1 ? "image is" : "images are"} attached.`);
  }
  changed();
}

async function read(files) {
  for (const file of files) {
    if (images.size === MAX_IMAGES) {
      problem = `A message takes ${MAX_IMAGES} images. Send the others in the next one.`;
      return;
    }
    const image = await imageFrom(file).catch(() => null);
    if (image) show(image);
    else problem = `“${file.name}” is not an image that this browser can read. Use a PNG, JPEG, WebP or GIF.`;
  }
}

function show(image) {
  const remove = () => {
    images.delete(image);
    problem = "";
    changed();
  };
  images.add(image);
  list.append(thumbnail(image, () => image.file, remove));
}

function changed() {
  showAttach(target.model, target.seesImages);
  onChange();
}
