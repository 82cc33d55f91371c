// Zooming, panning and pointer gestures on the editor's image. Mouse, pen and touch share the pointer events.

const TAP_DISTANCE = 5; // in screen pixels
const MARGIN = 10; // in screen pixels around a fitted region, so that the handles on its border can be reached
const MAX_SCALE = 40; // screen pixels per image pixel

class Viewport {
  #pointers = new Map(); // the screen position of each pointer that is down
  #gesture = null;

  /** `handlers.startDrag(point, target)` returns `{ move, end, cancel }`, or nothing to pan. Points are in image pixels. */
  constructor(element, handlers) {
    Object.assign(this, { element, handlers, size: [1, 1], center: [0, 0], scale: 1 });
    element.addEventListener("wheel", (event) => {
      event.preventDefault();
      const delta = event.deltaY * (event.deltaMode ? 20 : 1) * (event.ctrlKey ? 4 : 1); // a touchpad's pinch sets ctrlKey
      this.zoom(Math.exp(-Math.max(-200, Math.min(200, delta)) / 400), this.#toImagePoint(event));
    }, { passive: false });
    element.addEventListener("pointerdown", (event) => this.#handlePointerDown(event));
    element.addEventListener("pointermove", (event) => this.#handlePointerMove(event));
    element.addEventListener("pointerup", (event) => this.#handlePointerEnd(event));
    element.addEventListener("pointercancel", (event) => this.#handlePointerEnd(event));
    new ResizeObserver(() => element.clientWidth && this.showRegion(this.region)).observe(element);
  }

  /** The visible rectangle, in image pixels. */
  get frame() {
    const [width, height] = [this.element.clientWidth / this.scale, this.element.clientHeight / this.scale];
    return [this.center[0] - width / 2, this.center[1] - height / 2, width, height];
  }

  centerOn([x, y, width, height]) {
    this.#setView([x + width / 2, y + height / 2], this.scale);
  }

  showRegion(xywh) {
    this.#setView([xywh[0] + xywh[2] / 2, xywh[1] + xywh[3] / 2], this.#getFittingScale(xywh.slice(2)));
    this.region = xywh; // stays visible when the element is resized
  }

  /** Multiply the scale by `factor`. The image point `anchor` keeps its screen position, less `offset` screen pixels. */
  zoom(factor, anchor = this.center, offset = [0, 0]) {
    const scale = this.#clampScale(this.scale * factor);
    const center = anchor.map((value, axis) => value + ((this.center[axis] - value) * this.scale - offset[axis]) / scale);
    this.#setView(center, scale);
  }

  #getFittingScale([width, height]) {
    return Math.min((this.element.clientWidth - 2 * MARGIN) / width, (this.element.clientHeight - 2 * MARGIN) / height);
  }

  #clampScale(scale) {
    return Math.max(0.8 * this.#getFittingScale(this.size), Math.min(MAX_SCALE, scale));
  }

  #setView(center, scale) {
    this.scale = this.#clampScale(scale);
    this.center = center.map((value, axis) => Math.max(0, Math.min(this.size[axis], value)));
    this.region = this.frame;
    this.handlers.render();
  }

  #toImagePoint({ clientX, clientY }) {
    const [{ left, top }, [x, y]] = [this.element.getBoundingClientRect(), this.frame];
    return [x + (clientX - left) / this.scale, y + (clientY - top) / this.scale];
  }

  /** Return the mean position of the pointers, and the distance between the first two. */
  #measurePointers() {
    const [first, second = first] = this.#pointers.values();
    const [clientX, clientY] = [(first.clientX + second.clientX) / 2, (first.clientY + second.clientY) / 2];
    return { clientX, clientY, distance: Math.hypot(first.clientX - second.clientX, first.clientY - second.clientY) || 1 };
  }

  #handlePointerDown(event) {
    if (event.button > 1) return;
    this.element.setPointerCapture(event.pointerId);
    this.#pointers.set(event.pointerId, event);
    this.#gesture?.drag?.cancel(); // a second finger starts a pinch
    const onlyPans = this.#pointers.size > 1 || event.button === 1;
    this.#gesture = { start: event, target: event.target, hasMoved: onlyPans, drag: null };
  }

  #handlePointerMove(event) {
    if (!this.#pointers.has(event.pointerId)) return;
    const gesture = this.#gesture;
    if (!gesture.hasMoved) {
      if (Math.hypot(event.clientX - gesture.start.clientX, event.clientY - gesture.start.clientY) < TAP_DISTANCE) return;
      gesture.hasMoved = true;
      gesture.drag = this.handlers.startDrag(this.#toImagePoint(gesture.start), gesture.target);
    }
    const before = this.#measurePointers();
    this.#pointers.set(event.pointerId, event);
    if (gesture.drag) return gesture.drag.move(this.#toImagePoint(event));
    const after = this.#measurePointers();
    const offset = [after.clientX - before.clientX, after.clientY - before.clientY];
    this.zoom(after.distance / before.distance, this.#toImagePoint(before), offset);
  }

  #handlePointerEnd(event) {
    if (!this.#pointers.delete(event.pointerId) || this.#pointers.size) return;
    const { drag, hasMoved } = this.#gesture;
    this.#gesture = null;
    if (event.type === "pointercancel") drag?.cancel();
    else if (hasMoved) drag?.end();
    else this.handlers.tap(this.#toImagePoint(event));
  }
}
