// The galleries of cards, and the controls above them.

const [MIN_CROP_WIDTH, MIN_CARD_WIDTH] = [160, 288]; // in screen pixels; see .cards in style.css
const MAX_NAMED_BOXES = 10; // more names would hide the objects, so a card then names only its focused boxes
const MAX_KEY_CLASSES = 30;
const [classFilter, sortOrder, downloadButton] = ["class", "order", "download"].map((id) => document.getElementById(id));
const sliders = document.querySelectorAll(".slider");

/** Return a crop's focused boxes and all labels around them, or else the boxes that reach the slider's score. */
function listCardBoxes(card) {
  const { boxes, isFinished } = images.get(card.image).review;
  const isShown = (box) => box.state === "accepted" || (!card.crop && !isFinished && !box.state && isVisible(box));
  return boxes.filter((box) => isShown(box) || card.focus.includes(box.id));
}

function createCardElement(card) {
  const image = images.get(card.image);
  const aspectRatio = card.crop ? 1 : Math.max(3 / 4, Math.min(16 / 9, content.images[0].size[0] / content.images[0].size[1]));
  const frame = fitFrame(card.crop ?? [0, 0, ...image.size], aspectRatio);
  const view = createElement("span", { className: "view", style: `aspect-ratio: ${aspectRatio}` });
  view.append(positionElement(createImageElement(image.url), [0, 0, ...image.size], frame));
  if (card.cropUrl) view.append(positionElement(createImageElement(card.cropUrl), card.crop, frame));
  const layer = view.appendChild(createElement("span", { className: "layer" }));
  const name = createElement("small", { title: image.name }, image.name.split("/").at(-1));
  const element = createElement("button", { className: "card" }, view, createElement("span", { className: "caption" }, card.caption), name);
  return Object.assign(card, { element, layer, frame });
}

function renderCard(card) {
  const boxes = listCardBoxes(card).filter((box) => intersects(box.xywh, card.frame));
  card.layer.replaceChildren(...createBoxElements(boxes, card.focus, card.frame, card.crop ? MIN_CROP_WIDTH : MIN_CARD_WIDTH, 11));
  card.layer.classList.toggle("without-names", boxes.length > MAX_NAMED_BOXES);
  card.element.classList.toggle("finished", images.get(card.image).review.isFinished);
}

function hasFilteredClass(card) {
  const boxes = listCardBoxes(card).filter((box) => !card.crop || card.focus.includes(box.id));
  return !classFilter.value || boxes.some((box) => box.label === Number(classFilter.value));
}

function renderGalleries() {
  for (const [name, allCards] of Object.entries(content.galleries)) {
    const getSortKey = (card) => card.sortKeys[sortOrder.value] ?? 0;
    const cards = allCards.filter(hasFilteredClass).sort((a, b) => getSortKey(b) - getSortKey(a));
    for (const [position, card] of cards.entries()) {
      renderCard(card);
      card.element.onclick = () => openEditor(cards, position);
    }
    const gallery = document.getElementById(name);
    const elements = cards.length ? cards.map((card) => card.element) : [createElement("p", { className: "dim" }, "None.")];
    // Moving the cards would reset the focus and the scroll position.
    const isUnchanged = gallery?.children.length === elements.length && elements.every((child, i) => gallery.children[i] === child);
    if (!isUnchanged) gallery?.replaceChildren(...elements);
  }
  const finishedCount = listFinishedImages().length;
  downloadButton.textContent = `Download ${finishedCount} finished`;
  downloadButton.disabled = !finishedCount;
}

function setMinScore(score) {
  const lowest = Math.min(DEFAULT_MIN_SCORE, Math.floor(100 * content.minScore) / 100);
  minScore = Math.max(lowest, score);
  for (const slider of sliders) {
    Object.assign(slider.querySelector("input"), { min: lowest, value: minScore });
    slider.querySelector("output").textContent = minScore.toFixed(2);
  }
  renderPage();
}

function renderPage() {
  if (dialog.open) renderEditor();
  else renderGalleries();
}

for (const cards of Object.values(content.galleries)) cards.forEach(createCardElement);
classFilter.append(...content.classes.map(({ name }, label) => new Option(name, label)));
if (content.classes.length <= MAX_KEY_CLASSES) {
  const entries = content.classes.map(({ name }, label) => createElement("bdi", {}, createSwatch(label), " ", name));
  document.querySelector(".line-key").append(...entries);
}
classFilter.onchange = sortOrder.onchange = dialog.onclose = renderGalleries;
for (const slider of sliders) {
  slider.oninput = (event) => setMinScore(event.target.valueAsNumber);
  slider.onchange = () => writeStored(location.pathname, minScore);
}
downloadButton.onclick = () => downloadCoco("reviewed.json", listFinishedImages());
document.getElementById("download-all")?.addEventListener("click", () => downloadCoco("corrected.json", listCorrectedImages()));
document.getElementById("clear").onclick = () => {
  if (!confirm("Clear the decisions on every image of this page?")) return;
  for (const image of content.images) {
    image.history = [];
    clearReview(image);
  }
  renderGalleries();
};
// Another tab with the same images has changed a decision.
addEventListener("storage", (event) => {
  content.images.filter((image) => event.key === STORAGE_PREFIX + image.key).forEach(loadReview);
  renderPage();
});
setMinScore(minScore);
