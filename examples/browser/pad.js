// A canvas to draw on with a mouse, a finger or the keyboard. Positions are from 0 to 1.

/** @typedef {{x: number, y: number}} Point */

/** The training data counts the ink in blocks of 4 x 4 pixels, in pictures of 32 x 32. */
const SIDE = 32;
const BLOCK = 4;
/** The width of the pen in those pictures. */
const PEN = 6;
const KEY_STEP = 0.1;
/** @type {Record<string, Point>} */
const ARROWS = {
  ArrowLeft: { x: -1, y: 0 },
  ArrowRight: { x: 1, y: 0 },
  ArrowUp: { x: 0, y: -1 },
  ArrowDown: { x: 0, y: 1 },
};

export class Pad {
  /** @type {Point[][]} */
  #strokes = [];
  #pen = { x: 0.5, y: 0.2 };
  #isDown = false;
  #canvas;
  #onChange;

  /**
   * @param {HTMLCanvasElement} canvas
   * @param {() => void} onChange
   */
  constructor(canvas, onChange) {
    this.#canvas = canvas;
    this.#onChange = onChange;
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.#isDown = false;
      this.#moveTo(this.#pointOf(event));
      this.#setDown(true);
    };
    canvas.onpointermove = (event) => {
      if (canvas.hasPointerCapture(event.pointerId)) this.#moveTo(this.#pointOf(event));
    };
    canvas.onlostpointercapture = () => this.#setDown(false);
    canvas.onkeydown = (event) => this.#press(event);
    canvas.onfocus = () => this.#paint();
    canvas.onblur = () => this.#setDown(false);
  }

  get isEmpty() {
    return this.#strokes.length === 0;
  }

  clear() {
    this.#strokes = [];
    this.#setDown(false);
  }

  /** The drawing as the model takes it: centred, filling the picture, and with 0 to 16 in each block. */
  pixels() {
    const points = this.#strokes.flat();
    const [left, right] = extent(points.map((point) => point.x));
    const [top, bottom] = extent(points.map((point) => point.y));
    const scale = (SIDE - PEN) / Math.max(right - left, bottom - top, KEY_STEP);
    const picture = /** @type {OffscreenCanvasRenderingContext2D} */ (new OffscreenCanvas(SIDE, SIDE).getContext("2d"));
    picture.translate(SIDE / 2, SIDE / 2);
    picture.scale(scale, scale);
    picture.translate(-(left + right) / 2, -(top + bottom) / 2);
    trace(picture, this.#strokes, PEN / scale);

    const colours = picture.getImageData(0, 0, SIDE, SIDE).data;
    const blocks = new Float32Array((SIDE / BLOCK) ** 2);
    for (let y = 0; y < SIDE; y++) {
      for (let x = 0; x < SIDE; x++) {
        const opacity = colours[4 * (y * SIDE + x) + 3] / 255;
        blocks[Math.floor(y / BLOCK) * (SIDE / BLOCK) + Math.floor(x / BLOCK)] += opacity;
      }
    }
    return blocks;
  }

  /** @param {PointerEvent} event */
  #pointOf(event) {
    return { x: event.offsetX / this.#canvas.clientWidth, y: event.offsetY / this.#canvas.clientHeight };
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    const arrow = ARROWS[event.key];
    if (arrow) {
      this.#moveTo({ x: this.#pen.x + KEY_STEP * arrow.x, y: this.#pen.y + KEY_STEP * arrow.y });
    } else if (event.key === " ") {
      this.#setDown(!this.#isDown);
    } else {
      return;
    }
    event.preventDefault();
  }

  /** @param {Point} point */
  #moveTo({ x, y }) {
    this.#pen = { x: Math.min(Math.max(x, 0), 1), y: Math.min(Math.max(y, 0), 1) };
    if (this.#isDown) this.#strokes.at(-1)?.push(this.#pen);
    this.#paint();
  }

  /** @param {boolean} isDown */
  #setDown(isDown) {
    this.#isDown = isDown;
    if (isDown) this.#strokes.push([this.#pen]);
    this.#paint();
    if (!isDown) this.#onChange();
  }

  #paint() {
    const context = /** @type {CanvasRenderingContext2D} */ (this.#canvas.getContext("2d"));
    context.reset();
    context.scale(this.#canvas.width, this.#canvas.height);
    trace(context, this.#strokes, 0.08);
    if (this.#canvas.matches(":focus-visible")) {
      context.strokeStyle = this.#isDown ? "#dc2626" : "#1d4ed8";
      trace(context, [[this.#pen]], 0.04);
    }
  }
}

/** @param {number[]} values */
function extent(values) {
  return [Math.min(...values), Math.max(...values)];
}

/**
 * @param {CanvasRenderingContext2D | OffscreenCanvasRenderingContext2D} context
 * @param {Point[][]} strokes
 * @param {number} width
 */
function trace(context, strokes, width) {
  context.lineWidth = width;
  context.lineCap = "round";
  context.lineJoin = "round";
  context.beginPath();
  for (const stroke of strokes) {
    // A line of no length would not show.
    context.moveTo(stroke[0].x - 1e-4, stroke[0].y);
    for (const { x, y } of stroke) context.lineTo(x, y);
  }
  context.stroke();
}
