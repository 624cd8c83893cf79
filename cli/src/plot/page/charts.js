// Draws the curves and the map.

const MARGIN = { left: 60, right: 8, top: 18, bottom: 24 };

/** The slots and heights in view, the choices made, and the block at each pixel of the map. */
const state = { view: whole, layout: null, colouring: null, isPicked: null, picks: null };

function plotArea(canvas) {
  return {
    width: Math.max(1, canvas.clientWidth - MARGIN.left - MARGIN.right),
    height: canvas.clientHeight - MARGIN.top - MARGIN.bottom,
  };
}

/** Clears a canvas, draws its axes, and returns a context with its origin at the area's corner. */
function frame(canvas, low, high) {
  const { width, height } = plotArea(canvas);
  const { from, to } = state.view;
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.translate(MARGIN.left, MARGIN.top);
  const x = (slot) => ((slot - from) / (to - from)) * width;
  const y = (bytes) => height - ((bytes - low) / (high - low)) * height;
  Object.assign(pen, { font: "11px system-ui, sans-serif", textAlign: "right", textBaseline: "middle" });
  const byteStep = 2 ** Math.max(0, Math.ceil(Math.log2((high - low) / (height / 34))));
  for (let bytes = Math.ceil(low / byteStep) * byteStep; bytes <= high; bytes += byteStep) {
    pen.fillStyle = paint("--grid");
    pen.fillRect(0, Math.round(y(bytes)), width, 1);
    pen.fillStyle = paint("--quiet");
    pen.fillText(size(bytes), -5, y(bytes), MARGIN.left - 5);
  }
  const area = { pen, x, y, width, height };
  if (data.hasHistory) drawEventAxis(area);
  return area;
}

function drawEventAxis({ pen, x, width, height }) {
  const { from, to } = state.view;
  pen.fillStyle = paint("--quiet");
  pen.fillText("event", -26, height + 14);
  pen.textAlign = "center";
  const rough = Math.max(1, (to - from) / (width / 75));
  const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((n) => n >= rough);
  for (let event = Math.max(0, Math.ceil((from - 1) / step) * step); x(event + 1) < width - 16; event += step) {
    pen.fillRect(Math.round(x(event + 1)), height, 1, 4);
    pen.fillText(count(event), x(event + 1), height + 14);
  }
}

/** Draws the marks' lines, and names those that there is room for, the peak first. */
function drawMarks({ pen, x, width, height }) {
  const named = [];
  for (const { at, name, colour } of [...marks].reverse()) {
    if (x(at) < 0 || x(at) > width) continue;
    pen.fillStyle = paint(colour);
    for (let top = -3; top < height; top += 6) pen.fillRect(Math.round(x(at)) - 0.75, top, 1.5, 3);
    const free = [0, -36, 36].map((shift) => Math.min(x(at), width - 10) + shift)
      .find((centre) => centre <= width - 10 && named.every((other) => Math.abs(other.centre - centre) > 35));
    const isNamedNearby = named.some((other) => other.name === name && Math.abs(other.centre - x(at)) < 72);
    if (free === undefined || isNamedNearby) continue;
    named.push({ name, centre: free });
    pen.fillText(name, free, -10);
  }
}

/** The highest value of a curve in the slots from `first` up to `last`. */
function highestIn(steps, first, last) {
  let [low, high] = [0, steps.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (steps[middle][0] <= first) low = middle + 1;
    else high = middle;
  }
  let most = steps[low - 1]?.[1] ?? 0;
  for (; low < steps.length && steps[low][0] <= last; low++) most = Math.max(most, steps[low][1]);
  return most;
}

/** The first and last slot under a column of pixels. */
function slotsUnder(column, width) {
  const { from, to } = state.view;
  const [left, right] = [column, column + 1].map((edge) => from + (edge / width) * (to - from));
  const first = Math.floor(left);
  return [first, right - left < 1 ? first : Math.max(first, Math.ceil(right) - 1)];
}

function drawCurves() {
  const top = Math.max(1, data.budget ?? 0, ...curves.map(({ steps }) => highest(steps)));
  const area = frame($("curves"), 0, top * 1.04);
  const { pen, y, width, height } = area;
  for (const { key, steps, colour } of curves) {
    pen.beginPath();
    for (let column = 0; column < width; column++) {
      pen.lineTo(column, y(highestIn(steps, ...slotsUnder(column, width))));
    }
    Object.assign(pen, { strokeStyle: paint(colour), lineWidth: key === "live" ? 1 : 2, lineJoin: "round" });
    pen.stroke();
    if (key !== "live") continue;
    pen.lineTo(width - 1, height);
    pen.lineTo(0, height);
    pen.fillStyle = `${paint(colour)}38`;
    pen.fill();
  }
  if (data.budget !== null) {
    pen.fillStyle = paint("--quiet");
    for (let left = 0; left < width; left += 10) pen.fillRect(left, Math.round(y(data.budget)) - 1, 6, 2);
  }
  drawMarks(area);
}

/** A colour as a little-endian pixel. */
function pixel(colour, brightness, alpha) {
  const [red, green, blue] = [1, 3, 5].map((at) => parseInt(paint(colour).slice(at, at + 2), 16) * brightness);
  return (alpha << 24) | (blue << 16) | (green << 8) | red;
}

/** Paints every block at least one pixel large, and notes which block each pixel shows. */
function paintBlocks(image) {
  const { width, height } = image;
  const { view, layout, colouring, isPicked } = state;
  const pixels = new Int32Array(image.data.buffer);
  const picks = new Int32Array(width * height).fill(-1);
  const inks = colouring.legend.map(({ colour }) => [pixel(colour, 1, 255), pixel(colour, 0.72, 255), pixel(colour, 1, 40)]);
  const [perSlot, perByte] = [width / (view.to - view.from), height / (view.high - view.low)];
  for (const block of paintOrder) {
    const left = Math.floor((blocks.start[block] - view.from) * perSlot);
    const right = Math.max(left + 1, Math.floor((layout.end[block] - view.from) * perSlot));
    const bottom = height - Math.floor((layout.bottom[block] - view.low) * perByte);
    const top = Math.min(bottom - 1, height - Math.floor((layout.bottom[block] + blocks.bytes[block] - view.low) * perByte));
    if (right <= 0 || left >= width) continue;
    const [ink, edge, faded] = inks[colouring.group[block]];
    const isFaded = isPicked && !isPicked(block);
    const hasEdge = !isFaded && bottom - top > 2 && right - left > 2;
    for (let row = Math.max(0, top); row < Math.min(height, bottom); row++) {
      const [first, last] = [row * width + Math.max(0, left), row * width + Math.min(width, right)];
      for (let at = first; at < last; at++) {
        pixels[at] = isFaded ? faded : hasEdge && (row === top || at === first) ? edge : ink;
        picks[at] = block;
      }
    }
  }
  state.picks = { picks, width, height };
}

function drawMap() {
  const area = frame($("map"), state.view.low, state.view.high);
  const [width, height] = [area.width, area.height].map((side) => Math.ceil(side * devicePixelRatio));
  const image = new ImageData(width, height);
  paintBlocks(image);
  const layer = Object.assign(element("canvas"), { width, height });
  layer.getContext("2d").putImageData(image, 0, 0);
  area.pen.drawImage(layer, 0, 0, area.width, area.height);
  drawMarks(area);
}

function draw() {
  if (data.hasHistory) drawCurves();
  drawMap();
}

