"use strict";
// Names come from checkpoints, so they reach the page only as text nodes.
const { views, names: nodeNames, first, headings } = JSON.parse(document.getElementById("data").textContent);
const ROW = 28, FLOW_WIDTH = 76, ARENA_WIDTH = 200;
// What is chosen is kept by name, so that it outlasts a change of view.
const state = { view: views[first], previous: null, node: null, variable: null, buffer: null };
const byId = (id) => document.getElementById(id);

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child !== null && child !== false));
  return element;
}
const h = (tag, attributes, ...children) => build(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const fill = (id, ...children) =>
  byId(id).replaceChildren(...children.flat().filter(Boolean));
const classes = (flags) => Object.keys(flags).filter((name) => flags[name]).join(" ");
const table = (rows, kind = "") =>
  h("table", { class: kind }, rows.map((row) => h("tr", {}, row.map((cell) => h("td", {}, cell)))));
const listing = (title, object, kind = "") =>
  Object.keys(object).length ? [h("h3", {}, title), table(Object.entries(object), `code ${kind}`)] : [];

function scaled(number, unit = "B") {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, number)) / 3));
  return `${Number((number / 1000 ** power).toPrecision(3))} ${["", "k", "M", "G", "T"][power]}${unit}`;
}
const micros = (time) =>
  time >= 1e4 ? `${(time / 1e3).toFixed(1)} ms` : `${time.toFixed(time < 1 ? 2 : time < 100 ? 1 : 0)} µs`;
const whole = (number) => number.toLocaleString("en");
const span = ([low, high]) => (low === high ? `${low}` : `${low}–${high}`);
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const regimeName = (view) =>
  [view.graph !== "graph" && `${view.graph} graph`, view.regime_variable && `${view.regime_variable} ${span(view.regime)}`]
    .filter(Boolean).join(", ");

for (const view of views) {
  view.names = nodeNames[view.graph];
  view.rowOf = new Map(view.rows.flatMap((row) => row.members.map((index) => [view.names[index], row])));
}
// A node is named after a result, which in another view may be fused into another node.
const chosenRow = ({ rowOf, rows }) => state.node === null ? null
  : rowOf.get(state.node) ?? rows.find((row) => Object.hasOwn(row.tensors, state.node)) ?? null;
const chosenBuffer = ({ buffers }) => buffers.find((buffer) => buffer.name === state.buffer) ?? null;
const chosenVariable = ({ bindings }) => (Object.hasOwn(bindings, state.variable) ? state.variable : null);
const spans = ({ nodes: [from, to] }, index) => from <= index && index <= to;
const liveNodes = ({ rows }, buffer) =>
  rows.flatMap((row) => row.members).filter((index) => spans(buffer, index)).sort((a, b) => a - b);

function choose(change) {
  return (event) => {
    const focused = event.currentTarget.id;
    Object.assign(state, change);
    draw();
    if (!("view" in change)) byId("details").scrollTop = 0;
    byId(focused)?.focus({ preventScroll: true });
    byId(focused)?.scrollIntoView({ block: "nearest", inline: "nearest" });
  };
}

function closeDetails() {
  const opener = document.querySelector("#chain [aria-pressed=true]") ?? document.querySelector("#variables [aria-pressed=true]");
  Object.assign(state, { node: null, buffer: null, variable: null });
  draw();
  byId(opener?.id)?.focus();
}

// How a row differs from its node in the view that was shown before: [what, before, after].
function differences(view, row) {
  const { previous } = state;
  if (previous === null) return [];
  const old = row.members.map((index) => previous.rowOf.get(view.names[index])).find(Boolean);
  if (!old) return [["node", "none", row.name]];
  if (old.kernel !== row.kernel) return [["kernel", old.kernel, row.kernel]];
  return Object.keys({ ...old.constants, ...row.constants })
    .filter((name) => old.constants[name] !== row.constants[name])
    .map((name) => [name, old.constants[name] ?? "none", row.constants[name] ?? "none"]);
}

function markOf(view, row) {
  const what = differences(view, row)[0]?.[0];
  return what === undefined ? null : what === "node" ? "new node" : what === "kernel" ? "new kernel" : "new constants";
}

// What lights each row: the chosen buffer's life, the chosen variable's sites, or else the what-if.
function litRows(view) {
  const buffer = chosenBuffer(view), variable = chosenVariable(view);
  const sites = buffer ? liveNodes(view, buffer).map((index) => [index, "live"])
    : variable !== null ? view.bindings[variable].sites.map((site) => [site.node, site.target])
    : (view.rebinds?.nodes ?? []).map((node) => [node.index, node.action]);
  return new Map(view.rows.map((row) => [
    row, [...new Set(sites.filter(([node]) => row.members.includes(node)).map(([, what]) => what))],
  ]));
}

function drawSwitch(view) {
  if (state.previous === null) return fill("switch");
  const count = (mark) => view.rows.filter((row) => markOf(view, row) === mark)
    .reduce((sum, row) => sum + row.members.length, 0);
  const gone = [...state.previous.rowOf.keys()].filter((key) => !view.rowOf.has(key)).length;
  const parts = [
    [count("new kernel"), "with a new kernel"], [count("new constants"), "with new constants"],
    [count("new node"), "added"], [gone, "gone"],
  ].filter(([nodes]) => nodes > 0).map(([nodes, what]) => `${plural(nodes, "node")} ${what}`);
  fill("switch", `Since ${regimeName(state.previous)}: ${parts.join(", ") || "no kernel or constant changes"}.`);
}

// A view that has no table of its own keeps that of the step that was asked for.
function drawChanges(view) {
  fill("changes", Object.keys(views[first].tables).map((kind) => {
    const source = Object.hasOwn(view.tables, kind) ? view : views[first];
    const [title, rows] = source.tables[kind];
    return h("div", {}, h("h2", {}, title, h("span", { class: "soft" }, regimeName(source) && ` · ${regimeName(source)}`)),
      rows.length === 0 ? h("p", {}, "None.") : h("div", { class: "scrolls", tabindex: 0 }, h("table", {},
        h("tr", {}, headings.map((heading) => h("th", { scope: "col" }, heading.toUpperCase()))),
        rows.map(([name, action, lines]) =>
          h("tr", {}, h("td", {}, name), h("td", {}, action), h("td", {}, lines.map((line) => h("span", {}, `${line} `))))))));
  }));
}

function drawHeader({ device, step, profile, memory, after }) {
  fill("subtitle", `${device.name} · sm_${device.architecture} · ${scaled(device.bandwidth, "B/s")}`,
    after !== "bind" && ` · after the pass ${after}`);
  const figures = {
    "NODES": whole(step.nodes),
    "READ A STEP": scaled(step.bytes),
    "ARITHMETIC": scaled(step.flops, "FLOP"),
    "BANDWIDTH FLOOR": micros(step.floor_us),
    ...(profile && { "MEASURED": micros(profile.step_us) }),
    "MEMORY": scaled(memory.total_bytes),
  };
  fill("figures", Object.entries(figures).map(([name, value]) =>
    h("div", {}, h("dt", {}, name), h("dd", {}, value))));
  fill("regimes", views.flatMap((view, at) => views.length === 1 ? [] : [
    view.graph !== views[at - 1]?.graph && h("span", { class: "soft" },
      [view.graph !== "graph" && `${view.graph} graph`, view.regime_variable].filter(Boolean).join(", ") + ":"),
    h("button", {
      id: `regime-${at}`, "aria-pressed": view === state.view,
      click: choose({ view, previous: view === state.view ? state.previous : state.view }),
    }, view.regime_variable ? span(view.regime) : "all"),
  ]));
}

function drawVariables({ bindings, values }) {
  const names = Object.keys(bindings);
  fill("variables", names.length > 0 && h("span", { class: "heading" }, "STEP VARIABLES"),
    names.map((name) => h("button", {
      id: `variable-${name}`, "aria-pressed": name === state.variable,
      click: choose({ variable: name === state.variable ? null : name, node: null, buffer: null }),
    }, Object.hasOwn(values, name) ? `${name}=${values[name]}` : name)));
}

// Rows from top to bottom, with a line for the headings and one above each repeat.
function layOut(rows) {
  let line = 0;
  const opens = (row, at) => row.repeat !== null && row.repeat !== rows[at - 1]?.repeat;
  const tops = rows.map((row, at) => ROW * (line += 1 + opens(row, at)));
  return { opens, tops, height: ROW * (line + 1) };
}

function nodeList(view, { opens }) {
  const { rows, profile } = view, lit = litRows(view), chosen = chosenRow(view);
  const total = (row, key) => row.members.length * (row[key] ?? 0);
  const longest = Math.max(...rows.flatMap((row) => [total(row, "floor_us"), total(row, "time_us")]));
  const bar = (row, key, kind) => h("i", { class: kind, style: `width:${100 * total(row, key) / longest || 0}%` });
  const time = (row) => total(row, profile ? "time_us" : "floor_us");
  return h("div", {},
    h("div", { class: "columns heading" }, h("span", {}, "NODE AND OPS"), h("span", {}, "KERNEL"),
      h("span", { class: "number" }, "READS EACH"),
      h("span", { class: "number" }, profile ? "FLOOR, TIME IN ALL" : "FLOOR, IN ALL")),
    rows.flatMap((row, at) => [
      opens(row, at) && h("div", { class: "repeat" }, `Repeated ${row.members.length} times`),
      h("button", {
        id: `node-${row.index}`, title: row.name, "aria-pressed": row === chosen,
        class: classes({
          node: true, repeated: row.repeat !== null, disabled: !row.enabled,
          lit: lit.get(row).length, changed: markOf(view, row),
        }),
        click: choose({ node: row === chosen ? null : view.names[row.index], buffer: null }),
      },
        h("span", { class: "label" }, h("b", {}, row.name),
          markOf(view, row) && h("mark", {}, markOf(view, row)),
          lit.get(row).length > 0 && h("em", {}, lit.get(row).join(" ")),
          h("span", { class: "soft" }, row.summary)),
        h("code", {}, row.kernel ?? ""),
        h("span", { class: "number" }, !row.enabled ? "disabled" : row.bytes ? scaled(row.bytes) : ""),
        h("span", { class: "meter" }, h("span", {}, bar(row, "time_us", "time"), bar(row, "floor_us", "")),
          h("span", { class: "number" }, row.enabled && time(row) >= 0.005 ? micros(time(row)) : ""))),
    ]));
}

function flowPicture(view, { tops, height }) {
  const { rows, edges } = view, chosen = chosenRow(view);
  const x = FLOW_WIDTH - 10, y = (at) => tops[at] + ROW / 2;
  const arcs = edges.filter(([, to]) => rows[to].enabled || rows[to] === chosen).map(([from, to]) => {
    const near = rows[from] === chosen || rows[to] === chosen;
    const bend = x - Math.min(84, 18 * Math.sqrt(Math.abs(y(to) - y(from)) / ROW));
    const d = from === to
      ? `M${x} ${y(to)}c-24 -16 -24 16 0 0`
      : to === from + 1 ? `M${x} ${y(from)}V${y(to)}`
      : `M${x} ${y(from)}C${bend} ${y(from)} ${bend} ${y(to)} ${x} ${y(to)}`;
    return svg("path", { d, class: classes({ flow: true, back: from >= to, near }) });
  });
  const stops = rows.map((row, at) => svg("circle", {
    cx: x, cy: y(at), r: row.enabled ? 4 : 2, class: `stop ${row.edge ?? ""}`,
  }));
  return svg("svg", { width: FLOW_WIDTH, height }, svg("text", { x: 0, y: 18 }, "DATA FLOW"), arcs, stops);
}

// Sizes span many powers of ten, so each stretch between two buffers' ends is drawn by its logarithm.
function arenaPicture(view, { tops, height }) {
  const { rows, buffers } = view, node = chosenRow(view);
  const ends = [...new Set(buffers.flatMap((b) => [b.offset, b.offset + b.bytes]))].sort((a, b) => a - b);
  const place = new Map();
  let reach = 0;
  ends.forEach((end, at) => {
    const used = buffers.some((b) => b.offset < end && end <= b.offset + b.bytes);
    place.set(end, reach += used ? Math.log2(4 + end - ends[at - 1]) : 0);
  });
  const x = (end) => 14 + (ARENA_WIDTH - 14) * place.get(end) / (reach || 1);
  const box = (buffer, live) => {
    const top = tops[rows.findIndex(live)], bottom = tops[rows.findLastIndex(live)] + ROW;
    const width = Math.max(2, x(buffer.offset + buffer.bytes) - x(buffer.offset)) - 1;
    return { x: x(buffer.offset), width, y: top + 2, height: bottom - top - 4, rx: 2 };
  };
  const boxes = buffers.map((buffer, at) => {
    const chosen = buffer.name === state.buffer, label = `${buffer.name}: ${scaled(buffer.bytes)}`;
    const click = choose({ buffer: chosen ? null : buffer.name, node: null });
    const keydown = (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      click(event);
    };
    const near = chosen || (node !== null && spans(buffer, node.index));
    return svg("rect", {
      ...box(buffer, (row) => spans(buffer, row.index)), id: `buffer-${at}`, click, keydown,
      tabindex: 0, role: "button", "aria-label": label, "aria-pressed": chosen,
      class: classes({ buffer: true, scratch: buffer.name.startsWith("@"), near }),
    }, svg("title", {}, label));
  });
  // The rest of the chosen one's life, in repeats that are folded into these rows.
  const chosen = chosenBuffer(view);
  const later = (row) => !spans(chosen, row.index) && row.members.some((index) => spans(chosen, index));
  if (chosen && rows.some(later)) boxes.push(svg("rect", { ...box(chosen, later), class: "onward" }));
  const title = buffers.length ? `ARENA, OFFSET 0 TO ${scaled(ends.at(-1))}` : "";
  return svg("svg", { width: ARENA_WIDTH, height }, svg("text", { x: 14, y: 18 }, title), boxes);
}

function drawChain(view) {
  const layout = layOut(view.rows);
  byId("chain").style.setProperty("--row", `${ROW}px`);
  fill("chain", flowPicture(view, layout), nodeList(view, layout), arenaPicture(view, layout),
    h("p", { class: "legend" },
      "A hollow dot may start before the node above it ends. A dashed line feeds the next repeat. ",
      "Each box is a tensor (green) or scratch (violet) over its lifetime; widths are not to scale. ",
      view.profile ? `Timed on ${view.profile.device}. ${view.profile.method}` : ""));
}

function drawMemory({ memory: m }) {
  const parts = [
    ["Weights", m.weight_bytes, "blue", ""],
    ["KV pages", m.kv_bytes, "amber", m.kv_bytes ? `, ${scaled(m.kv_bytes_per_token)} a token` : ""],
    ...(m.state_bytes ? [["Recurrent state", m.state_bytes, "soft", `, ${scaled(m.state_bytes_per_sequence)} a sequence`]] : []),
    ["Arena", m.arena_bytes, "teal", ""],
    ["Other", m.other_bytes, "violet", ""],
  ];
  const full = Math.max(m.device_bytes, m.total_bytes), paint = (hue) => `background:var(--${hue})`;
  fill("memory", h("h2", {}, "Memory"),
    h("p", { class: m.fits ? "" : "warning" }, m.fits ? "It fits: " : "It does not fit: ",
      `${scaled(m.total_bytes)} of ${scaled(m.device_bytes)}`,
      m.kv_bytes > 0 && `, with room for ${whole(m.kv_tokens_that_fit)} KV tokens at most`),
    h("div", { class: "stack" }, parts.map(([, bytes, hue]) =>
      h("i", { style: `width:${100 * bytes / full}%;${paint(hue)}` }))),
    table(parts.map(([name, bytes, hue, note]) =>
      [[h("i", { class: "key", style: paint(hue) }), name], scaled(bytes) + note])));
}

function nodeDetails(view, row) {
  const facts = {
    "Node": `${row.index}`,
    "Ops": row.summary,
    "Kernel": row.kernel,
    "Grid, block": row.grid && `${row.grid.join(" × ")}, ${row.block.join(" × ")}`,
    "Shared memory": row.shared_bytes && scaled(row.shared_bytes),
    "Edge": row.edge,
    "Weights and KV": row.bytes && `${scaled(row.bytes)}, a floor of ${micros(row.floor_us)}`,
    "Arithmetic": row.flops && scaled(row.flops, "FLOP"),
    "Time": row.time_us && micros(row.time_us),
    "Repeats": row.members.length > 1 && `${row.members.length}; this is the first`,
  };
  return [
    h("h2", {}, row.name), h("p", {}, row.reason),
    ...listing(`SINCE ${regimeName(state.previous ?? view).toUpperCase()}`, Object.fromEntries(
      differences(view, row).map(([what, before, after]) => [what, `${before} → ${after}`]))),
    h("h3", {}, "LAUNCH"),
    table(Object.entries(facts).filter(([, value]) => value)),
    ...listing("ARGUMENTS", row.arguments),
    ...listing("TENSORS", row.tensors, "names"), ...listing("CONSTANTS", row.constants, "names"),
  ];
}

function variableDetails({ bindings, variables, rows }, name) {
  const { sites, nodes } = bindings[name];
  const lines = rows.flatMap((row) => sites.filter((site) => site.node === row.index)
    .map((site) => [row.name, `${site.target} = ${site.expression}`]));
  const range = Object.hasOwn(variables, name) ? `Ranges over ${span(variables[name])}. ` : "";
  return [
    h("h2", {}, name),
    h("p", { style: "margin-bottom:8px" }, `${range}Within this regime it can rebind ${plural(nodes, "node")}.`),
    table(lines, "code names"),
  ];
}

function bufferDetails(view, buffer) {
  const named = (index) => `${view.names[index]} (node ${index})`;
  return [h("h2", {}, buffer.name), table([
    ["Size", `${whole(buffer.bytes)} bytes`], ["Offset", `${whole(buffer.offset)} bytes`],
    ["Live from", named(buffer.nodes[0])], ["Until", named(buffer.nodes[1])],
    ["In all", plural(liveNodes(view, buffer).length, "node")],
  ])];
}

function chosenDetails(view) {
  const row = chosenRow(view), buffer = chosenBuffer(view), variable = chosenVariable(view);
  if (row) return nodeDetails(view, row);
  if (buffer) return bufferDetails(view, buffer);
  const absent = state.node ?? state.buffer ?? (variable === null ? state.variable : null);
  if (absent !== null) return [h("h2", {}, absent), h("p", {}, `It is not in this view: ${regimeName(view)}.`)];
  return variable === null ? null : variableDetails(view, variable);
}

function drawDetails(view) {
  const details = chosenDetails(view);
  document.documentElement.classList.toggle("chosen", details !== null);
  if (details) {
    fill("details", h("button", { id: "close", "aria-label": "Close the details", click: closeDetails }, "×"), details);
  } else {
    fill("details", h("h2", {}, "Details"),
      h("p", {}, "Choose a node or a buffer to see it here, or a step variable to light up what it rebinds."),
      view.constraints.length > 0 && [h("h3", {}, "CONSTRAINTS"), table(view.constraints.map((c) => [c]), "code")]);
  }
}

function draw() {
  const parts = [drawHeader, drawChanges, drawSwitch, drawVariables, drawChain, drawMemory, drawDetails];
  for (const part of parts) part(state.view);
}
document.addEventListener("keydown", (event) => event.key === "Escape" && closeDetails());
draw();
