"use strict";
// Text from the recording only ever enters the page as a text node.

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const PALETTE = ["#3b76c4", "#ef8a34", "#3fa46a", "#d6504f", "#8d6bc4",
  "#2fb1bd", "#dfb72c", "#dc7fb7", "#94674d", "#93b73c"];
const SIZE_PALETTE = ["#d6504f", "#ef8a34", "#dfb72c", "#5cb87a", "#2f9fbd", "#3b62b4"];
const OTHER = "#aab2bd";
const MARGIN = { left: 72, right: 8, top: 18, bottom: 24 };
const MIB = 2 ** 20;

const count = (number) => number.toLocaleString("en-US");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const highest = (steps) => steps.reduce((most, [, bytes]) => Math.max(most, bytes), 0);

function size(bytes, digits = 4) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${+(bytes / 1024 ** power).toPrecision(digits)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function element(tag, children = [], className = "") {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function legendItem({ name, colour }) {
  const swatch = element("span", [], "swatch");
  swatch.style.background = colour;
  return element("li", [swatch, name]);
}

// ---- The data

function decode({ values, back }) {
  let known = 0;
  return back.map((distance) => values[distance ? known - distance : known++]);
}

const blocks = (() => {
  let event = 0;
  const { startGap, life, bytes, stream, label } = data.blocks;
  const start = startGap.map((gap) => (event += gap));
  const end = life.map((events, block) => start[block] + events);
  return { start, end, bytes: decode(bytes), stream: decode(stream), label: decode(label) };
})();

const curves = [
  { name: "live", colour: "#3b76c4", fill: "#3b76c438", steps: data.live },
  { name: "reserved by cupool", colour: "#e07514", steps: data.reserved },
  { name: "reserved by PyTorch", colour: "#8d6bc4", steps: data.recordedReserved },
].filter((curve) => curve.steps.length);
const peakBytes = highest(data.live);

/** Gives each block a height above the bottom of the map, closing the gaps that none ever uses. */
function makeLayout(column) {
  const offset = decode(column).map((units) => units * column.unit);
  const bottom = new Float64Array(offset.length);
  let [reach, skipped] = [0, 0];
  for (const block of [...offset.keys()].sort((a, b) => offset[a] - offset[b])) {
    skipped += Math.max(0, offset[block] - reach);
    bottom[block] = offset[block] - skipped;
    reach = Math.max(reach, offset[block] + blocks.bytes[block]);
  }
  const address = (block) => `0x${(BigInt(column.base) + BigInt(offset[block])).toString(16)}`;
  return { bottom, address, height: Math.max(1, reach - skipped) };
}

/** Colours the groups that cover most of the map, and greys the rest. */
function makeGroups(keys, name) {
  const areas = new Map();
  keys.forEach((key, block) => {
    const area = blocks.bytes[block] * (blocks.end[block] - blocks.start[block]);
    areas.set(key, (areas.get(key) ?? 0) + area);
  });
  const top = [...areas.keys()].sort((a, b) => areas.get(b) - areas.get(a)).slice(0, PALETTE.length);
  const legend = top.map((key, rank) => ({ name: name(key), colour: PALETTE[rank] }));
  if (areas.size > top.length) legend.push({ name: `${count(areas.size - top.length)} more`, colour: OTHER });
  return { legend, group: keys.map((key) => (top.includes(key) ? top.indexOf(key) : top.length)) };
}

function makeSizeGroups() {
  const bounds = [1, 4, 16, 64, 256].map((mib) => mib * MIB);
  const names = [`under ${size(bounds[0])}`, ...bounds.map((bound) => `from ${size(bound)}`)];
  return {
    legend: names.map((name, rank) => ({ name, colour: SIZE_PALETTE[rank] })),
    group: blocks.bytes.map((bytes) => bounds.filter((bound) => bytes >= bound).length),
  };
}

const colourings = {
  label: () => makeGroups(blocks.label, (label) => label || "no label"),
  stream: () => makeGroups(blocks.stream, (stream) => `stream ${data.streams[stream]}`),
  size: makeSizeGroups,
};

// ---- Drawing

/** The events and the heights in view, the choices made, and the block at each pixel of the map. */
const state = { view: null, layout: null, colouring: null, holder: null, picks: null };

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
  const x = (event) => ((event - from) / (to - from)) * width;
  const y = (bytes) => height - ((bytes - low) / (high - low)) * height;
  Object.assign(pen, { font: "11.5px system-ui, sans-serif", textAlign: "right", textBaseline: "middle" });
  const byteStep = 2 ** Math.max(0, Math.ceil(Math.log2((high - low) / (height / 34))));
  for (let bytes = Math.ceil(low / byteStep) * byteStep; bytes <= high; bytes += byteStep) {
    pen.fillStyle = "#e8ebef";
    pen.fillRect(0, Math.round(y(bytes)), width, 1);
    pen.fillStyle = "#5d6878";
    pen.fillText(size(bytes), -8, y(bytes));
  }
  pen.fillText("event", -30, height + 14);
  pen.textAlign = "center";
  const rough = Math.max(1, (to - from) / (width / 90));
  const eventStep = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((n) => n >= rough);
  for (let event = Math.ceil(from / eventStep) * eventStep; x(event) < width - 16; event += eventStep) {
    pen.fillRect(Math.round(x(event)), height, 1, 4);
    pen.fillText(count(event), x(event), height + 14);
  }
  return { pen, x, y, width, height };
}

function markPeak({ pen, x, width, height }) {
  const at = x(data.peakEvent + 0.5);
  if (at < 0 || at > width) return;
  pen.fillStyle = "#1c2430";
  for (let top = -3; top < height; top += 6) pen.fillRect(Math.round(at), top, 1, 3);
  pen.fillText("peak", Math.min(at, width - 8), -10);
}

function drawCurves() {
  const area = frame($("curves"), 0, Math.max(1, ...curves.map(({ steps }) => highest(steps))) * 1.04);
  const { pen, x, y, width, height } = area;
  pen.save();
  pen.rect(0, -2, width, height + 2);
  pen.clip();
  for (const { steps, colour, fill } of curves) {
    // One point for each column of pixels, at its highest value.
    pen.beginPath();
    pen.moveTo(-2, height);
    let [next, bytes] = [0, 0];
    for (let column = -2; column <= width + 2; column++) {
      while (next < steps.length && x(steps[next][0]) <= column) bytes = steps[next++][1];
      let most = bytes;
      while (next < steps.length && x(steps[next][0]) < column + 1) most = Math.max(most, (bytes = steps[next++][1]));
      pen.lineTo(column, y(most));
    }
    pen.lineTo(width + 2, height);
    Object.assign(pen, { strokeStyle: colour, fillStyle: fill ?? "#0000", lineWidth: fill ? 1 : 2, lineJoin: "round" });
    pen.fill();
    pen.stroke();
  }
  pen.restore();
  markPeak(area);
}

/** A colour as a little-endian pixel. */
function pixel(colour, brightness, alpha) {
  const [red, green, blue] = [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16) * brightness);
  return (alpha << 24) | (blue << 16) | (green << 8) | red;
}

function holds(holder, block) {
  const live = blocks.start[block] <= data.peakEvent && data.peakEvent < blocks.end[block];
  const same = holder.label || (blocks.bytes[block] === holder.size && blocks.stream[block] === holder.stream);
  return live && same && blocks.label[block] === holder.label;
}

/** Paints every block at least one pixel large, and notes which block each pixel shows. */
function paintBlocks(image) {
  const { width, height } = image;
  const { view, layout, colouring, holder } = state;
  const pixels = new Int32Array(image.data.buffer);
  const picks = new Int32Array(width * height).fill(-1);
  const inks = colouring.legend.map(({ colour }) => [pixel(colour, 1, 255), pixel(colour, 0.72, 255), pixel(colour, 1, 40)]);
  const [perEvent, perByte] = [width / (view.to - view.from), height / (view.high - view.low)];
  for (let block = 0; block < blocks.start.length; block++) {
    const left = Math.floor((blocks.start[block] - view.from) * perEvent);
    const right = Math.max(left + 1, Math.floor((blocks.end[block] - view.from) * perEvent));
    const bottom = height - Math.floor((layout.bottom[block] - view.low) * perByte);
    const top = Math.min(bottom - 1, height - Math.floor((layout.bottom[block] + blocks.bytes[block] - view.low) * perByte));
    if (right <= 0 || left >= width) continue;
    const [ink, edge, faded] = inks[colouring.group[block]];
    const isFaded = holder && !holds(holder, block);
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
  markPeak(area);
}

function show(view) {
  state.view = view ?? { from: 0, to: data.events, low: 0, high: state.layout.height };
  $("reset").disabled = !view;
  draw();
}

function draw() {
  drawCurves();
  drawMap();
}

// ---- The pointer

/** Where the pointer is in a canvas's plot area, as fractions from its top left. */
function locate(canvas, { clientX, clientY }) {
  const [box, { width, height }] = [canvas.getBoundingClientRect(), plotArea(canvas)];
  return { across: (clientX - box.left - MARGIN.left) / width, down: (clientY - box.top - MARGIN.top) / height };
}

function describeMoment({ across }) {
  const event = Math.floor(state.view.from + across * (state.view.to - state.view.from));
  const value = (steps) => steps.findLast(([start]) => start <= event)?.[1] ?? 0;
  const first = event - (event % data.stepEvents);
  const last = Math.min(first + data.stepEvents, data.events) - 1;
  const title = first === last ? `Event ${count(first)}` : `Highest in events ${count(first)} to ${count(last)}`;
  return [title, ...curves.map(({ name, steps }) => `${size(value(steps))} ${name}`)];
}

function describeBlock({ across, down }) {
  const { picks, width, height } = state.picks;
  const block = picks[Math.floor(down * height) * width + Math.floor(across * width)];
  if (block < 0) return null;
  const [start, end, bytes] = [blocks.start[block], blocks.end[block], blocks.bytes[block]];
  const born = start < data.inherited ? "from before the recording" : `allocated at event ${count(start)}`;
  return [
    blocks.label[block] || `Block ${state.layout.address(block)}`,
    `${size(bytes)} (${count(bytes)} bytes) at ${state.layout.address(block)}`,
    `stream ${data.streams[blocks.stream[block]]}`,
    `${born}, ${end < data.events ? `freed at event ${count(end)}` : "live at the end"}`,
  ];
}

function showTip(lines, { clientX, clientY }) {
  const tip = $("tip");
  tip.hidden = !lines;
  if (!lines) return;
  tip.replaceChildren(...lines.map((line) => element("div", [line])));
  const above = clientY + tip.offsetHeight + 16 > innerHeight;
  tip.style.left = `${Math.max(0, Math.min(clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${above ? clientY - tip.offsetHeight - 10 : clientY + 16}px`;
}

function showSelection(a, b) {
  $("selection").hidden = false;
  Object.assign($("selection").style, {
    left: `${Math.min(a.clientX, b.clientX)}px`,
    top: `${Math.min(a.clientY, b.clientY)}px`,
    width: `${Math.abs(a.clientX - b.clientX)}px`,
    height: `${Math.abs(a.clientY - b.clientY)}px`,
  });
}

/** Zooms to a dragged rectangle, along each axis that it spans. */
function zoom(canvas, press, release) {
  const [a, b] = [locate(canvas, press), locate(canvas, release)];
  const span = (start, end, fractions) =>
    fractions.map((part) => start + Math.min(1, Math.max(0, part)) * (end - start)).sort((p, q) => p - q);
  const [from, to] = span(state.view.from, state.view.to, [a.across, b.across]);
  const [low, high] = span(state.view.high, state.view.low, [a.down, b.down]);
  const wide = Math.abs(press.clientX - release.clientX) > 8 && to - from >= 1;
  const tall = Math.abs(press.clientY - release.clientY) > 8 && high - low >= 16 && canvas === $("map");
  if (wide || tall) show({ ...state.view, ...(wide && { from, to }), ...(tall && { low, high }) });
}

function listen(canvas, describe) {
  let press = null;
  canvas.onpointerdown = (event) => {
    press = event.button === 0 ? event : null;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    const place = locate(canvas, event);
    const inside = [place.across, place.down].every((part) => part >= 0 && part < 1);
    showTip(inside && !press ? describe(place) : null, event);
    if (press) showSelection(press, event);
  };
  canvas.onpointerup = (event) => press && zoom(canvas, press, event);
  canvas.onlostpointercapture = () => {
    press = null;
    $("selection").hidden = true;
  };
  canvas.onpointerleave = (event) => showTip(null, event);
  canvas.ondblclick = () => show(null);
}

// ---- The page

function writeHeader() {
  document.title = `${data.file} · cupool plot`;
  $("file").textContent = data.file;
  $("summary").textContent = [
    plural(data.events, "event"),
    plural(data.streams.length, "stream"),
    data.inherited && `${plural(data.inherited, "block")} from before the recording`,
    data.failures && plural(data.failures, "failed allocation"),
  ].filter(Boolean).join(" · ");
  for (const { name, steps } of curves) {
    const ratio = steps === data.live || !peakBytes ? "" : `${(highest(steps) / peakBytes).toFixed(2)}×`;
    const value = element("dd", [size(highest(steps)), element("span", [ratio], "quiet")]);
    $("figures").append(element("div", [element("dt", [`Peak ${name}`]), value]));
  }
  $("curve-legend").append(...curves.map(legendItem));
  const omitted = data.allocations - blocks.start.length;
  $("omitted").hidden = !omitted;
  $("omitted").textContent = `The map leaves out the ${count(omitted)} smallest and briefest of ` +
    `${count(data.allocations)} blocks. The curves and the table count them all.`;
}

function holderRow(holder) {
  const share = `${((100 * holder.bytes) / peakBytes).toFixed(1)}%`;
  const bar = element("div", [], "share");
  bar.style.width = `${(100 * holder.bytes) / data.holders[0].bytes}%`;
  const name = holder.label || `Unlabelled blocks of ${size(holder.size)} on stream ${data.streams[holder.stream]}`;
  const cells = [name, count(holder.count), size(holder.bytes), share, bar];
  const row = element("tr", cells.map((cell) => element("td", [cell])));
  row.onpointerenter = row.onpointerleave = ({ type }) => {
    state.holder = type === "pointerenter" ? holder : null;
    drawMap();
  };
  return row;
}

function chooseColouring() {
  state.colouring = colourings[$("colour").value]();
  $("map-legend").replaceChildren(...state.colouring.legend.map(legendItem));
}

function chooseLayout() {
  state.layout = makeLayout(data.blocks[$("layout").value]);
  show(null);
}

writeHeader();
$("holders").append(...data.holders.map(holderRow));
$("colour").value = blocks.label.some(Boolean) ? "label" : data.streams.length > 1 ? "stream" : "size";
chooseColouring();
chooseLayout();
$("colour").onchange = () => {
  chooseColouring();
  drawMap();
};
$("layout").onchange = chooseLayout;
$("reset").onclick = () => show(null);
window.onresize = draw;
listen($("curves"), describeMoment);
listen($("map"), describeBlock);
