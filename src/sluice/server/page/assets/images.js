// Makes an image from a user's file, small enough to store and to send again with every turn.

import { newId } from "./conversation.js";
import { findImage } from "./store.js";

const MAX_PIXELS = 4_000_000;
const MAX_UNCHANGED_BYTES = 1 << 20;
const JPEG_QUALITY = 0.88;

/** Resolves to what a message holds, and to the `file` for the store. Rejects what the browser cannot decode. */
export async function imageFrom(file) {
  const bitmap = await createImageBitmap(file); // This turns a phone's photo upright.
  const scale = Math.min(1, Math.sqrt(MAX_PIXELS / (bitmap.width * bitmap.height)));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.floor(side * scale)));
  const isFine = scale === 1 && file.size <= MAX_UNCHANGED_BYTES && (await isPngOrJpeg(file));
  const blob = isFine ? file : await asJpeg(bitmap, width, height);
  bitmap.close();
  // The bytes are copied, since a file may change on disk, and Safari's private windows store no blobs.
  const copy = { type: blob.type, bytes: await blob.arrayBuffer() };
  return { id: newId(), name: file.name, width, height, file: copy };
}

export const asBlob = ({ type, bytes }) => new Blob([bytes], { type });

/** Resolves to a data URL for each image of a message, or to null for one that the browser did not store. */
export function imageUrls(conversation, { images = [] }) {
  return Promise.all(
    images.map(async (image) => {
      const file = await findImage(conversation, image);
      if (!file) return null;
      const reader = new FileReader();
      reader.readAsDataURL(asBlob(file));
      await new Promise((resolve) => (reader.onloadend = resolve));
      return reader.result;
    }),
  );
}

/** A file's type comes from its name, which may be wrong. */
async function isPngOrJpeg(file) {
  return [0x8950, 0xffd8].includes(new DataView(await file.slice(0, 2).arrayBuffer()).getUint16(0));
}

function asJpeg(bitmap, width, height) {
  const canvas = new OffscreenCanvas(width, height);
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.convertToBlob({ type: "image/jpeg", quality: JPEG_QUALITY });
}
