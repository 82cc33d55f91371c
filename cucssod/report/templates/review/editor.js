// The dialog in which one image's boxes are accepted, rejected, relabelled, moved and drawn.

const MIN_BOX_SIDE = 4; // in screen pixels
const dialog = document.querySelector("dialog");
const classSelect = document.getElementById("box-class");
const editor = { cards: [], position: 0, image: null, picture: null, selectedId: null, isDrawing: false, drawnLabel: 0 };
const viewport = new Viewport(document.getElementById("viewport"), { render: renderCanvas, tap: selectBoxAt, startDrag });

function getSelectedBox() {
  return editor.image.review.boxes.find((box) => box.id === editor.selectedId);
}

function listEditorBoxes() {
  const { focus } = editor.cards[editor.position];
  return editor.image.review.boxes.filter((box) => isVisible(box) || focus.includes(box.id));
}

function openEditor(cards, position) {
  const card = cards[position];
  const image = images.get(card.image);
  Object.assign(editor, { cards, position, image, picture: createImageElement(image.url), isDrawing: false });
  editor.selectedId = card.focus[0] ?? listEditorBoxes().find((box) => !box.state)?.id;
  viewport.element.replaceChildren(editor.picture);
  if (!dialog.open) dialog.showModal();
  viewport.size = image.size;
  renderEditor();
  viewport.showRegion(card.crop ?? [0, 0, ...image.size]);
}

/** Store the image's decisions, and keep their earlier version `previous` for undoing. */
function commitReview(previous) {
  (editor.image.history ??= []).push(previous);
  writeStored(editor.image.key, editor.image.review);
}

function changeReview(change) {
  const previous = structuredClone(editor.image.review);
  change(editor.image.review);
  commitReview(previous);
}

/** Set a box's state. An accepted prediction rejects the label that it replaces, and rejecting it restores that label. */
function setBoxState(box, state) {
  const replaced = editor.image.review.boxes.find((other) => other.id === box.replaces);
  if (replaced && (state === "accepted") !== (box.state === "accepted")) {
    replaced.state = state === "accepted" ? "rejected" : "accepted";
  }
  box.state = state;
}

function decideSelectedBox(state) {
  const box = getSelectedBox();
  if (!box) return;
  const boxes = listEditorBoxes();
  changeReview(() => setBoxState(box, state));
  const next = [...boxes.slice(boxes.indexOf(box)), ...boxes].find((other) => !other.state);
  if (next && !editor.cards[editor.position].crop) selectBox(next);
}

function assignClass(label) {
  if (label >= content.classes.length) return;
  editor.drawnLabel = label;
  const box = getSelectedBox();
  if (!box) return;
  changeReview(() => {
    box.label = label;
    setBoxState(box, "accepted");
  });
}

function selectBox(box) {
  editor.selectedId = box?.id;
  if (box && !intersects(box.xywh, viewport.frame)) viewport.centerOn(box.xywh);
}

function selectAdjacentBox(step) {
  const boxes = listEditorBoxes();
  const position = boxes.indexOf(getSelectedBox());
  selectBox(boxes.at((position < 0 ? Math.min(0, step) : position + step) % boxes.length));
}

/** Select the smallest box at `point`. Tapping again selects the next larger one, and finally none. */
function selectBoxAt([x, y]) {
  const margin = TAP_DISTANCE / viewport.scale;
  const hits = listEditorBoxes()
    .filter((box) => intersects(box.xywh, [x - margin, y - margin, 2 * margin, 2 * margin]))
    .sort((a, b) => a.xywh[2] * a.xywh[3] - b.xywh[2] * b.xywh[3]);
  selectBox(hits[hits.indexOf(getSelectedBox()) + 1]);
  renderEditor();
}

/** Start to draw a box, or to resize or move the selected one. Return nothing if the drag pans the image. */
function startDrag(start, target) {
  const { image, selectedId } = editor;
  const previous = structuredClone(image.review);
  let [box, anchor] = [getSelectedBox(), null];
  if (target.dataset.corner && box) {
    anchor = [...target.dataset.corner].map((side, axis) => box.xywh[axis] + (1 - side) * box.xywh[axis + 2]);
  } else if (editor.isDrawing) {
    box = { id: `drawn-${image.review.boxes.length}`, xywh: [...start, 0, 0], label: editor.drawnLabel, state: "accepted" };
    image.review.boxes.push(box);
    [anchor, editor.selectedId] = [start, box.id];
  } else if (!box || !intersects(box.xywh, [...start, 0, 0])) {
    return;
  }
  const original = box.xywh;
  const clamp = (value, axis, margin = 0) => Math.max(0, Math.min(image.size[axis] - margin, value));
  const cancel = () => {
    [image.review, editor.selectedId] = [previous, selectedId];
    renderEditor();
  };
  return {
    move(point) {
      if (anchor) {
        const [first, second] = [anchor, point].map((corner) => corner.map((value, axis) => clamp(value, axis)));
        const sides = first.map((value, axis) => Math.abs(value - second[axis]));
        box.xywh = [...first.map((value, axis) => Math.min(value, second[axis])), ...sides];
      } else {
        const origin = point.map((value, axis) => clamp(original[axis] + value - start[axis], axis, original[axis + 2]));
        box.xywh = [...origin, ...original.slice(2)];
      }
      renderCanvas();
    },
    end() {
      if (anchor && Math.min(...box.xywh.slice(2)) * viewport.scale < MIN_BOX_SIDE) return cancel();
      setBoxState(box, "accepted");
      commitReview(previous);
      renderEditor();
    },
    cancel,
  };
}

const actions = {
  showPrevious: () => editor.position > 0 && openEditor(editor.cards, editor.position - 1),
  showNext: () => editor.position + 1 < editor.cards.length && openEditor(editor.cards, editor.position + 1),
  close: () => dialog.close(),
  selectPrevious: () => selectAdjacentBox(-1),
  selectNext: () => selectAdjacentBox(1),
  acceptBox: () => decideSelectedBox("accepted"),
  rejectBox: () => decideSelectedBox("rejected"),
  focusClass: () => classSelect.focus(),
  zoomIn: () => viewport.zoom(1.5),
  zoomOut: () => viewport.zoom(1 / 1.5),
  fitImage: () => viewport.showRegion([0, 0, ...editor.image.size]),
  toggleNames: () => dialog.classList.toggle("without-names"),
  reopenImage: () => changeReview((review) => (review.isFinished = false)),
  zoomToBox() {
    const [x, y, width, height] = getSelectedBox()?.xywh ?? [];
    if (width && height) viewport.showRegion([x - width / 2, y - height / 2, 2 * width, 2 * height]);
  },
  toggleDrawing() {
    editor.isDrawing = !editor.isDrawing;
    if (editor.isDrawing) editor.selectedId = null; // a class that is chosen next applies to the new box
  },
  undo() {
    if (!editor.image.history?.length) return;
    writeStored(editor.image.key, (editor.image.review = editor.image.history.pop()));
  },
  finishImage() {
    changeReview((review) => {
      for (const box of listKeptBoxes(editor.image)) box.state = "accepted";
      review.isFinished = true;
    });
    if (!(editor.position + 1 < editor.cards.length)) dialog.close();
    actions.showNext();
  },
};
const ACTIONS_BY_KEY = {
  arrowleft: "showPrevious", arrowright: "showNext", arrowup: "selectPrevious", arrowdown: "selectNext",
  a: "acceptBox", r: "rejectBox", delete: "rejectBox", backspace: "rejectBox", c: "focusClass", d: "toggleDrawing",
  u: "undo", f: "finishImage", n: "toggleNames", z: "zoomToBox", "+": "zoomIn", "=": "zoomIn", "-": "zoomOut", 0: "fitImage",
};

function renderCanvas() {
  const { frame } = viewport;
  const selected = getSelectedBox();
  const boxes = listEditorBoxes().filter((box) => intersects(box.xywh, frame));
  const elements = createBoxElements(boxes, [editor.selectedId], frame, viewport.element.clientWidth, 13);
  for (const corner of boxes.includes(selected) ? ["00", "10", "01", "11"] : []) {
    const point = [...corner].map((side, axis) => selected.xywh[axis] + side * selected.xywh[axis + 2]);
    elements.push(positionElement(createElement("div", { className: "handle" }), [...point, 0, 0], frame));
    elements.at(-1).dataset.corner = corner;
  }
  positionElement(editor.picture, [0, 0, ...editor.image.size], frame);
  while (editor.picture.nextSibling) editor.picture.nextSibling.remove();
  viewport.element.append(...elements);
}

function createBoxRow(box) {
  const isLabel = box.state === "accepted" && box.id.startsWith("label");
  const status = createElement("small", {}, isLabel ? "label" : (box.state ?? ""));
  const name = createElement("span", {}, describeBox(box));
  const properties = { className: box.state ?? "pending", tabIndex: -1, ariaPressed: box.id === editor.selectedId };
  return createElement("button", { ...properties, onclick: () => selectBox(box) }, createSwatch(box.label), name, status);
}

function renderEditor() {
  const { image, cards, position } = editor;
  const boxes = listEditorBoxes();
  if (!boxes.includes(getSelectedBox())) editor.selectedId = null;
  const [selected, keptCount] = [getSelectedBox(), listKeptBoxes(image).length];
  const texts = {
    position: `${position + 1} / ${cards.length}${image.review.isFinished ? " · finished" : ""}`,
    "file-name": image.name,
    caption: cards[position].caption,
    "finish-text": `Finish with ${keptCount} ${keptCount === 1 ? "box" : "boxes"}`,
  };
  for (const [id, text] of Object.entries(texts)) document.getElementById(id).textContent = text;
  const buttonProperties = {
    showPrevious: { disabled: position === 0 },
    showNext: { disabled: position + 1 === cards.length },
    acceptBox: { disabled: !selected },
    rejectBox: { disabled: !selected },
    undo: { disabled: !image.history?.length },
    reopenImage: { hidden: !image.review.isFinished },
    toggleDrawing: { ariaPressed: editor.isDrawing },
    toggleNames: { ariaPressed: !dialog.classList.contains("without-names") },
  };
  for (const button of dialog.querySelectorAll("[data-action]")) Object.assign(button, buttonProperties[button.dataset.action]);
  classSelect.value = selected?.label ?? editor.drawnLabel;
  viewport.element.classList.toggle("drawing", editor.isDrawing);
  const list = document.getElementById("box-list");
  const hint = createElement("p", { className: "dim" }, "No box reaches this score. Draw any objects that you see.");
  list.replaceChildren(...(boxes.length ? boxes.map(createBoxRow) : [hint]));
  list.querySelector("[aria-pressed=true]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  // The focused element may have been disabled or replaced, and keys would then miss the dialog.
  if (!dialog.contains(document.activeElement) || document.activeElement.disabled) viewport.element.focus();
  renderCanvas();
}

function handleKey(event) {
  const key = event.key.toLowerCase();
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  // The class list keeps its arrow keys and its search by typing, and the slider its arrow keys.
  if (event.target === classSelect) return key === "enter" && viewport.element.focus();
  if (event.target.type === "range" && key.startsWith("arrow")) return;
  if (hasModifier) {
    if (key !== "z" || event.shiftKey || event.altKey) return;
    actions.undo();
  } else if (/^[1-9]$/.test(key)) {
    assignClass(key - 1);
  } else if (Object.hasOwn(ACTIONS_BY_KEY, key)) {
    if (!(event.repeat && "arf".includes(key))) actions[ACTIONS_BY_KEY[key]]();
  } else {
    return;
  }
  event.preventDefault();
  if (dialog.open) renderEditor();
}

classSelect.append(...content.classes.map(({ name }, label) => new Option(label < 9 ? `${name} (${label + 1})` : name, label)));
let isPointerInput = false;
dialog.addEventListener("pointerdown", () => (isPointerInput = true));
dialog.addEventListener("keydown", (event) => {
  isPointerInput = false;
  handleKey(event);
});
dialog.addEventListener("change", (event) => {
  if (event.target === classSelect) assignClass(Number(classSelect.value));
  if (isPointerInput) viewport.element.focus(); // so that the shortcuts work again
  renderEditor();
});
dialog.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (button?.dataset.action) actions[button.dataset.action]();
  if (button && dialog.open) renderEditor();
});
