// The decisions on each image: their storage, and their export as COCO JSON.
// review.html joins the scripts of this directory into one module. report/review_data.py writes the records.
// A box's `state` is "accepted", "rejected" or absent (pending). Only a prediction has a `score`.

const content = JSON.parse(document.getElementById("content").textContent);
content.images = JSON.parse(document.getElementById("image-records").textContent);
const images = new Map(content.images.map((image) => [image.index, image]));
const STORAGE_PREFIX = "cucssod-review-1:";
const DEFAULT_MIN_SCORE = 0.25;

function accessStorage(callback) {
  try {
    return callback(localStorage);
  } catch {
    for (const warning of document.querySelectorAll(".storage-warning")) warning.hidden = false;
  }
}

function readStored(key) {
  return accessStorage((storage) => JSON.parse(storage.getItem(STORAGE_PREFIX + key)));
}

function writeStored(key, value) {
  accessStorage((storage) => storage.setItem(STORAGE_PREFIX + key, JSON.stringify(value)));
}

function loadReview(image) {
  image.review = readStored(image.key) ?? { boxes: structuredClone(image.boxes), isFinished: false };
}

function clearReview(image) {
  accessStorage((storage) => storage.removeItem(STORAGE_PREFIX + image.key));
  loadReview(image);
}

images.forEach(loadReview);
let minScore = readStored(location.pathname) ?? DEFAULT_MIN_SCORE;

function isVisible(box) {
  return box.state !== undefined || box.score >= minScore;
}

/** Return the boxes that finishing accepts. On a labelled image, a prediction must be accepted explicitly. */
function listKeptBoxes(image) {
  return image.review.boxes.filter((box) => (box.state ? box.state === "accepted" : isVisible(box) && !image.isLabeled));
}

function listFinishedImages() {
  return content.images
    .filter((image) => image.review.isFinished)
    .map((image) => ({ ...image, boxes: image.review.boxes.filter((box) => box.state === "accepted") }));
}

function listCorrectedImages() {
  // A later entry replaces an earlier one with the same index.
  return [...new Map([...content.groundTruth, ...listFinishedImages()].map((image) => [image.index, image])).values()];
}

function encodeCoco(records) {
  const round = (value) => Math.round(100 * value) / 100;
  const annotations = records.flatMap((image) =>
    image.boxes.map((box) => ({
      image_id: image.index + 1,
      category_id: content.classes[box.label].id,
      bbox: box.xywh.map(round),
      area: round(box.xywh[2] * box.xywh[3]),
      iscrowd: 0,
      ...box.flags,
    })),
  );
  return JSON.stringify({
    info: {},
    licenses: [],
    cucssod: { format: content.format, image_folders: content.imageDirectories, labeled_by_a_model: false },
    categories: content.classes,
    images: records.map(({ index, name, size: [width, height] }) => ({ id: index + 1, file_name: name, width, height })),
    annotations: annotations.map((annotation, index) => ({ id: index + 1, ...annotation })),
  });
}

function downloadCoco(fileName, records) {
  const url = URL.createObjectURL(new Blob([encodeCoco(records)], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href: url, download: fileName }).click();
}
