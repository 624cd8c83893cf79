// The words and tables for the peak and for a failed allocation.

const row = (cells, className, tag = "td") => element("tr", cells.map((cell) => element(tag, [cell].flat())), className);
const table = (titles, rows, className) =>
  element("table", [element("thead", [row(titles, "", "th")]), element("tbody", rows)], className);

const frameNames = ({ frames, more }) => [...frames.map((it) => data.frames[it]), ...(more ? [`and ${count(more)} more`] : [])];

function stackList(frames, own) {
  return element("ol", frames.map((frame) => element("li", [frame], frame === own ? "own" : "")), "stack");
}

function failureTitle({ request, slot }) {
  const amount = request.bytes === null ? "An allocation" : `An allocation of ${size(request.bytes)}`;
  return `${amount} failed${data.hasHistory ? ` ${slot ? "after" : "at"} ${when(slot)}` : ""}`;
}

function failureCause({ bytes, deviceFree }, free) {
  // PyTorch asks the driver for up to 20 MiB more than a request.
  if (bytes + 20 * MIB <= deviceFree) return "So a limit probably refused it: a memory fraction, or a budget.";
  return free > 0 && bytes <= free && "So the bytes were there, but in pieces or on other streams.";
}

/** What there was when an allocation failed, as sentences. */
function failureFacts({ request, live, needed, recorded }) {
  const free = Math.max(0, recorded - needed);
  return [
    request.stream !== null && `It was on stream ${request.stream}.`,
    `${size(live)} was live${needed > live ? `, and ${size(needed - live)} more was held for graphs` : ""}.`,
    recorded !== null && `${data.allocator} had reserved ${size(recorded)}, with ${size(free)} of it free.`,
    request.deviceFree > 0 && `The device had ${size(request.deviceFree)} free.`,
    request.bytes !== null && failureCause(request, recorded === null ? 0 : free),
  ].filter(Boolean).join(" ");
}

/** Has the map pick out a holder's blocks while its row is under the mouse or has the focus. */
function linkToMap(node, moment, holder) {
  const isPicked = (block) => blocks.start[block] <= moment.slot && moment.slot < blocks.end[block] &&
    blocks.holder[block].name === holder.name &&
    (holder.name !== "" || (blocks.bytes[block] === holder.size && blocks.stream[block] === holder.stream));
  for (const type of ["pointerenter", "pointerleave", "focusin", "focusout"]) {
    node.addEventListener(type, ({ pointerType = "mouse" }) => {
      if (pointerType !== "mouse") return;
      state.isPicked = ["pointerenter", "focusin"].includes(type) ? isPicked : null;
      drawMap();
    });
  }
}

const allRows = ({ head, inner }) => [head, ...inner.flatMap(allRows)];

/** A row whose button opens it into the `inner` ones. Closing it closes those too. */
function branch(head, inner) {
  const button = head.querySelector("button");
  const setOpen = (isOpen) => {
    button.setAttribute("aria-expanded", isOpen);
    for (const it of inner) {
      it.head.hidden = !isOpen;
      it.setOpen?.(false);
    }
  };
  setOpen(false);
  button.onclick = () => setOpen(inner[0].head.hidden);
  return { head, inner, setOpen };
}

function holdersTable(moment) {
  const figures = (name, { count: blockCount, bytes }, className) => {
    const share = `${((100 * bytes) / moment.needed).toFixed(1)}%`;
    const bar = element("span", [], "share");
    bar.style.setProperty("--share", share);
    return row([name, blockCount ? count(blockCount) : "", size(bytes), [share, bar]], className);
  };
  const remainder = (rest, className) => (rest.rows ? [figures(`${count(rest.rows)} more`, rest, className)] : []);
  const alike = (group) => `Blocks of ${size(group.size)} on stream ${data.streams[group.stream]}`;
  const partRows = (group, own) => {
    const stack = frameNames(group.stack);
    if (!stack.length) return { head: figures(alike(group), group, "part"), inner: [] };
    const frames = row([stackList(stack, own)], "frames");
    frames.cells[0].colSpan = 4;
    return branch(figures(element("button", [stack[0]]), group, "part"), [{ head: frames, inner: [] }]);
  };
  const holderRows = (holder) => {
    const name = element(holder.parts ? "button" : "div", [holder.parts ? holder.name : alike(holder)]);
    const head = figures(Object.assign(name, { tabIndex: 0 }), holder, "holder");
    linkToMap(head, moment, holder);
    if (!holder.parts) return [head];
    const rest = remainder(holder.rest, "part").map((head) => ({ head, inner: [] }));
    return allRows(branch(head, [...holder.parts.map((group) => partRows(group, holder.name)), ...rest]));
  };
  const idle = moment.needed - moment.live;
  return table(["Holder", "Blocks", "Bytes", "Share"], [
    ...(idle > 0 ? [figures("Held for graphs, with no buffer in it", { bytes: idle })] : []),
    ...moment.holders.flatMap(holderRows),
    ...remainder(moment.rest, "rest"),
  ], "holders");
}

function streamsTable(moment) {
  const columns = [
    ["live", "Live", true],
    ["graphs", "Held for graphs", moment.needed > moment.live],
    ["recorded", `Free in ${data.allocator}`, hasCurve("recorded")],
    ["reserved", "Free in cupool", hasCurve("reserved")],
  ].filter(([, , isShown]) => isShown);
  const unowned = hasCurve("reserved") && moment.unowned ? [{ name: "Any stream", reserved: moment.unowned }] : [];
  const cells = (stream) => [stream.name, ...columns.map(([key]) => (key in stream ? size(stream[key]) : ""))];
  const rows = [...moment.streams, ...unowned].map((stream) => row(cells(stream)));
  return table(["Stream", ...columns.map(([, title]) => title)], rows, "streams");
}

function writeMoment(section, title, moment) {
  const idle = moment.needed > moment.live ? `, and ${size(moment.needed - moment.live)} more held for graphs` : "";
  section.hidden = false;
  section.replaceChildren(element("h2", [`${title}: ${size(moment.live)} live${idle}`]), holdersTable(moment), streamsTable(moment));
}

function writeFailure(moment) {
  const [name, stack] = [moment.request.name, frameNames(moment.request.stack)];
  $("failure").hidden = false;
  $("failure-title").textContent = `${failureTitle(moment)}${name ? `, in ${name}` : ""}`;
  $("failure-facts").textContent = failureFacts(moment);
  $("failure-stack").hidden = stack.length < 2;
  $("failure-stack").replaceChildren($("failure-stack").firstElementChild, stackList(stack, name));
  writeMoment($("at-failure"), "When the allocation failed", moment);
}

