// Reading and zooming the charts, by mouse, touch and keyboard.
// A place in a chart is given as fractions of its plot area, from the top left.

/** The place that was last read or chosen, about which the buttons and keys zoom. */
const spot = { canvas: $("map"), across: 0.5, down: 0.5 };
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));

function locate(canvas, { clientX, clientY }) {
  const [box, { width, height }] = [canvas.getBoundingClientRect(), plotArea(canvas)];
  return { across: (clientX - box.left - MARGIN.left) / width, down: (clientY - box.top - MARGIN.top) / height };
}

const acrossOf = (slot) => (slot - state.view.from) / (state.view.to - state.view.from);

function describeMark({ moment, name }) {
  const title = name === "peak" ? `The peak, at ${when(moment.slot)}` : failureTitle(moment);
  return [title, ...curves.map(({ key, name }) => `${size(moment[key])} ${name}`)];
}

/** The peak and the nearest failure, if their lines are within `reach` pixels. */
function describeMarks(across, reach) {
  const distance = ({ at }) => Math.abs(acrossOf(at) - across) * plotArea($("map")).width;
  const near = marks.filter((mark) => distance(mark) <= reach).sort((a, b) => distance(a) - distance(b));
  return ["peak", "failure"].flatMap((name) => near.find((mark) => mark.name === name) ?? []).flatMap(describeMark);
}

/** The marks within reach, or else the highest values under the pixel. */
function describeMoment(across, reach) {
  const [{ width }, marked] = [plotArea($("curves")), describeMarks(across, reach)];
  if (marked.length) return marked;
  const { stepSlots } = data.curves;
  const [left, right] = slotsUnder(Math.floor(across * width), width);
  const first = Math.max(whole.from, left - (left % stepSlots));
  const last = Math.min(right - (right % stepSlots) + stepSlots, whole.to) - 1;
  const title = first === last ? `At ${when(first)}` : `The highest from ${when(first)} to ${when(last)}`;
  return [title, ...curves.map(({ name, steps }) => `${size(highestIn(steps, first, last))} ${name}`)];
}

function blockAt(across, down) {
  const { picks, width, height } = state.picks;
  return picks[Math.floor(down * height) * width + Math.floor(across * width)] ?? -1;
}

function describeBlock(block) {
  const [start, end, bytes, holder] = ["start", "end", "bytes", "holder"].map((column) => blocks[column][block]);
  const born = start ? `allocated at ${when(start)}` : "from before the recording";
  const isSegment = holder.backdrop === "segment";
  return [
    isSegment ? "A free part of a segment" : holder.name || `Block ${state.layout.address(block)}`,
    `${isSegment ? "The segment has " : ""}${size(bytes)} (${count(bytes)} bytes) at ${state.layout.address(block)}`,
    !isSegment && `stream ${data.streams[blocks.stream[block]]}`,
    data.hasHistory && `${born}, ${end < data.slots ? `freed at ${when(end)}` : "live at the end"}`,
  ].filter(Boolean);
}

/** What there is to say of the spot. On the map a mark's own line comes before the block under it. */
function describeSpot(reach) {
  const { canvas, across, down } = spot;
  if (canvas === $("curves")) return describeMoment(across, reach);
  const block = blockAt(across, down);
  return [...describeMarks(across, 1.5), ...(block < 0 ? [] : describeBlock(block))];
}

function hideTip() {
  $("tip").hidden = $("cursor").hidden = true;
}

/** Describes the spot. With no mouse pointer there, a ring shows where that is. */
function showTip(hasMouse) {
  const [tip, lines] = [$("tip"), describeSpot(hasMouse ? 5 : 12)];
  const [box, { width, height }] = [spot.canvas.getBoundingClientRect(), plotArea(spot.canvas)];
  const [x, y] = [box.left + MARGIN.left + spot.across * width, box.top + MARGIN.top + spot.down * height];
  $("cursor").hidden = hasMouse;
  Object.assign($("cursor").style, { left: `${x + scrollX}px`, top: `${y + scrollY}px` });
  tip.hidden = !lines.length;
  tip.replaceChildren(...lines.map((line) => element("div", [line])));
  const fits = { above: y - tip.offsetHeight - 20 > 0, below: y + tip.offsetHeight + 20 < innerHeight };
  const isAbove = hasMouse ? !fits.below : fits.above;
  const rightmost = document.documentElement.clientWidth - tip.offsetWidth - 6;
  tip.style.left = `${Math.max(0, Math.min(x + 14, rightmost)) + scrollX}px`;
  tip.style.top = `${(isAbove ? y - tip.offsetHeight - 18 : y + 18) + scrollY}px`;
}

/** Shows a view, moved and cut so that it lies within the whole. */
function show(view) {
  const fit = (start, end, least, most, shortest) => {
    const length = Math.min(most - least, Math.max(shortest, end - start));
    const first = clamp((start + end - length) / 2, least, most - length);
    return [first, first + length];
  };
  const [from, to] = fit(view.from, view.to, whole.from, whole.to, 1);
  const [low, high] = fit(view.low, view.high, whole.low, whole.high, 16);
  state.view = { from, to, low, high };
  // A disabled button would lose the keyboard's focus.
  const isWhole = Object.keys(whole).every((edge) => state.view[edge] === whole[edge]);
  for (const id of ["zoom-out", "earlier", "later", "higher", "lower", "reset"]) $(id).setAttribute("aria-disabled", isWhole);
  hideTip();
  draw();
}

/** Scales the view about the spot. From the curves, only time is scaled. */
function zoomBy(factor) {
  const { from, to, low, high } = state.view;
  const [slot, bytes] = [from + spot.across * (to - from), high - spot.down * (high - low)];
  const tall = spot.canvas === $("map") || factor > 1 ? factor : 1;
  show({
    from: slot + (from - slot) * factor,
    to: slot + (to - slot) * factor,
    low: bytes + (low - bytes) * tall,
    high: bytes + (high - bytes) * tall,
  });
}

function pan(right, down) {
  const { from, to, low, high } = state.view;
  const [slots, bytes] = [(right * (to - from)) / 3, (-down * (high - low)) / 3];
  show({ from: from + slots, to: to + slots, low: low + bytes, high: high + bytes });
}

/** Zooms to a dragged rectangle, along each axis that it spans. Says whether it spans any. */
function zoomTo(canvas, press, release) {
  const [a, b] = [locate(canvas, press), locate(canvas, release)];
  const span = (start, end, fractions) =>
    fractions.map((part) => start + clamp(part, 0, 1) * (end - start)).sort((p, q) => p - q);
  const [from, to] = span(state.view.from, state.view.to, [a.across, b.across]);
  const [low, high] = span(state.view.high, state.view.low, [a.down, b.down]);
  // A finger that drags sideways also wanders, and one that drags up or down scrolls the page.
  const wide = Math.abs(press.clientX - release.clientX) > 8;
  const tall = Math.abs(press.clientY - release.clientY) > (press.pointerType === "touch" ? 40 : 8) && canvas === $("map");
  if (wide || tall) show({ ...state.view, ...(wide && { from, to }), ...(tall && { low, high }) });
  return wide || tall;
}

function showSelection(a, b) {
  $("selection").hidden = false;
  Object.assign($("selection").style, {
    left: `${Math.min(a.pageX, b.pageX)}px`,
    top: `${Math.min(a.pageY, b.pageY)}px`,
    width: `${Math.abs(a.pageX - b.pageX)}px`,
    height: `${Math.abs(a.pageY - b.pageY)}px`,
  });
}

function point(canvas, event) {
  const place = locate(canvas, event);
  if (![place.across, place.down].every((part) => part >= 0 && part < 1)) return hideTip();
  Object.assign(spot, { canvas, ...place });
  showTip(event.pointerType === "mouse");
}

/** Moves the spot by a fiftieth of the width or a slot, or up or down to the next block. */
function step(right, down) {
  const last = 1 - 1e-6;
  spot.across = clamp(spot.across + right * Math.max(0.02, 1 / (state.view.to - state.view.from)), 0, last);
  if (!down || spot.canvas !== $("map")) return;
  const [current, row] = [blockAt(spot.across, spot.down), down / state.picks.height];
  for (let next = spot.down + row; next >= 0 && next <= last; next += row) {
    if (![current, -1].includes(blockAt(spot.across, next))) return void (spot.down = next);
  }
}

function goToNextMark() {
  if (!marks.some(({ at }) => acrossOf(at) >= 0 && acrossOf(at) <= 1)) show(whole);
  const places = marks.map(({ at }) => acrossOf(at)).filter((it) => it >= 0 && it <= 1).sort((a, b) => a - b);
  spot.across = Math.min(1 - 1e-6, places.find((it) => it > spot.across + 2e-6) ?? places[0] ?? spot.across);
}

function pressKey(canvas, event) {
  const arrow = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
  const act = arrow ? () => (event.shiftKey ? pan : step)(...arrow) : {
    "+": () => zoomBy(0.5),
    "=": () => zoomBy(0.5),
    "-": () => zoomBy(2),
    0: () => show(whole),
    m: goToNextMark,
  }[event.key.toLowerCase()];
  if (event.key === "Escape") hideTip();
  if (!act || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  spot.canvas = canvas;
  act();
  showTip(false);
}

function listen(canvas) {
  let press = null;
  canvas.onpointerdown = (event) => {
    press = event.button === 0 && event.isPrimary ? event : null;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (!press) return point(canvas, event);
    hideTip();
    showSelection(press, event);
  };
  canvas.onpointerup = (event) => press && (zoomTo(canvas, press, event) || point(canvas, event));
  canvas.onlostpointercapture = () => {
    press = null;
    $("selection").hidden = true;
  };
  // A finger leaves as it lifts, and the tip is to be read after that.
  canvas.onpointerleave = (event) => event.pointerType === "mouse" && hideTip();
  canvas.ondblclick = () => show(whole);
  canvas.onkeydown = (event) => pressKey(canvas, event);
  canvas.onfocus = () => {
    if (!canvas.matches(":focus-visible")) return;
    spot.canvas = canvas;
    showTip(false);
  };
  canvas.onblur = ({ relatedTarget }) => relatedTarget?.tagName === "CANVAS" || hideTip();
}

