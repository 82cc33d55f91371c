// Images and boxes as HTML elements. Geometry is in percent of the parent, so text and lines keep their size at any zoom.

const CLASS_COLORS = [
  "#ffd21f", "#2fd3ff", "#ff7ac8", "#5ff26b", "#ff9436", "#b79cff", "#ffffff", "#ff6b6b", "#38e8c6", "#c8d98a",
];
const MAX_NAME_WIDTH = 220; // in screen pixels
const textContext = document.createElement("canvas").getContext("2d");

function getClassColor(label) {
  return CLASS_COLORS[label] ?? `hsl(${(label * 137.508) % 360} ${label % 2 ? "95% 72%" : "70% 62%"})`;
}

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children); // strings become text nodes
  return element;
}

/** Position `element` at `xywh` in a parent that spans `frame`. Both are in image pixels. */
function positionElement(element, [x, y, width, height], [left, top, frameWidth, frameHeight]) {
  Object.assign(element.style, {
    left: `${(100 * (x - left)) / frameWidth}%`,
    top: `${(100 * (y - top)) / frameHeight}%`,
    width: `${(100 * width) / frameWidth}%`,
    height: `${(100 * height) / frameHeight}%`,
  });
  return element;
}

/** Return the smallest frame with `aspectRatio` that is centered on `xywh` and contains it. */
function fitFrame([x, y, width, height], aspectRatio) {
  const frameWidth = Math.max(width, height * aspectRatio);
  const frameHeight = frameWidth / aspectRatio;
  return [x + (width - frameWidth) / 2, y + (height - frameHeight) / 2, frameWidth, frameHeight];
}

function intersects([x, y, width, height], [left, top, otherWidth, otherHeight]) {
  return x <= left + otherWidth && left <= x + width && y <= top + otherHeight && top <= y + height;
}

function describeBox(box) {
  const suffix = box.flags?.iscrowd || box.flags?.ignore ? " (ignored)" : box.state ? "" : ` ${box.score.toFixed(2)}`;
  return content.classes[box.label].name + suffix;
}

function createImageElement(url) {
  return createElement("img", { src: url, alt: "", draggable: false, decoding: "async" });
}

/** Return the elements of `boxes` in a view that spans `frame`, and is at least `viewWidth` screen pixels wide. */
function createBoxElements(boxes, focusedIds, frame, viewWidth, fontSize) {
  const [elements, occupied] = [[], []];
  const scale = viewWidth / frame[2];
  const getPriority = (box) => 4 * focusedIds.includes(box.id) + 2 * (box.state === "accepted") + (box.score ?? 1);
  textContext.font = `600 ${fontSize}px system-ui, sans-serif`;
  for (const box of boxes.toSorted((a, b) => getPriority(b) - getPriority(a))) {
    const isFocused = focusedIds.includes(box.id);
    const className = `${box.state ?? "pending"} ${isFocused ? "focused" : ""}`;
    const color = `--color: ${getClassColor(box.label)};`;
    elements.push(positionElement(createElement("span", { className: `box ${className}`, style: color }), box.xywh, frame));
    if (box.state === "rejected" && !isFocused) continue;
    const textWidth = Math.min(viewWidth, MAX_NAME_WIDTH, Math.ceil(textContext.measureText(describeBox(box)).width + fontSize / 2 + 1));
    const candidates = listNameRectangles(box.xywh, [textWidth / scale, (1.3 * fontSize) / scale], frame);
    // A name that would cover one of higher priority is omitted. Zooming in or selecting its box shows it.
    const rectangle = candidates.find((candidate) => !occupied.some((other) => intersects(candidate, other)));
    if (!rectangle) continue;
    occupied.push(rectangle);
    const style = `${color} font: ${textContext.font}; max-width: ${textWidth}px`;
    const name = positionElement(createElement("span", { className: `name ${className}`, dir: "auto", style }, describeBox(box)), rectangle, frame);
    Object.assign(name.style, { width: "", height: "", lineHeight: 1.3 });
    elements.push(name);
  }
  return elements;
}

/** Return the rectangles that a box's name may take inside `frame`: above and below its top and its bottom edge. */
function listNameRectangles([x, y, , height], [nameWidth, nameHeight], [left, top, frameWidth, frameHeight]) {
  const clamp = (value, start, length) => Math.max(start, Math.min(start + length, value));
  return [y - nameHeight, y + 0.1 * nameHeight, y + height, y + height - 1.1 * nameHeight].map((nameY) => [
    clamp(x, left, frameWidth - nameWidth), clamp(nameY, top, frameHeight - nameHeight), nameWidth, nameHeight,
  ]);
}

function createSwatch(label) {
  return createElement("i", { className: "swatch", style: `background: ${getClassColor(label)}` });
}
