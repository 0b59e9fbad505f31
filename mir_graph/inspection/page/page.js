"use strict";
// Names come from checkpoints, so they reach the page only as text nodes.
const { views, first } = JSON.parse(document.getElementById("data").textContent);
const ROW = 28, FLOW_WIDTH = 76, ARENA_WIDTH = 200;
const state = { view: views[first], node: null, variable: null, buffer: null };

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "click") element.addEventListener("click", value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child !== null && child !== false));
  return element;
}
const h = (tag, attributes, ...children) => build(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const fill = (id, ...children) =>
  document.getElementById(id).replaceChildren(...children.flat().filter(Boolean));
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

function choose(change) {
  return (event) => {
    const focused = event.currentTarget.id;
    Object.assign(state, change);
    draw();
    document.getElementById(focused)?.focus({ preventScroll: true });
  };
}

// What the chosen variable changes in each row; or, with none chosen, what the what-if does.
function litRows({ rows, bindings, rebinds }) {
  const sites = state.variable !== null
    ? bindings[state.variable].map((site) => [site.node, site.target])
    : (rebinds?.nodes ?? []).map((node) => [node.index, node.action]);
  return new Map(rows.map((row) => [
    row, [...new Set(sites.filter(([node]) => row.members.includes(node)).map(([, what]) => what))],
  ]));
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
      click: choose({ view, node: null, variable: null, buffer: null }),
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
  const { rows, profile } = view, lit = litRows(view);
  const total = (row, key) => row.members.length * (row[key] ?? 0);
  const longest = Math.max(...rows.flatMap((row) => [total(row, "floor_us"), total(row, "time_us")]));
  const bar = (row, key, kind) => h("i", { class: kind, style: `width:${100 * total(row, key) / longest || 0}%` });
  const time = (row) => total(row, profile ? "time_us" : "floor_us");
  return h("div", {},
    h("div", { class: "columns heading" }, h("span", {}, "NODE AND OPS"), h("span", {}, "KERNEL"),
      h("span", { class: "number" }, "READS, EACH"),
      h("span", { class: "number" }, profile ? "FLOOR, TIME IN ALL" : "FLOOR, IN ALL")),
    rows.flatMap((row, at) => [
      opens(row, at) && h("div", { class: "repeat" }, `Repeated ${row.members.length} times`),
      h("button", {
        id: `node-${row.index}`, title: row.name, "aria-pressed": row === state.node,
        class: classes({ node: true, repeated: row.repeat !== null, disabled: !row.enabled, lit: lit.get(row).length }),
        click: choose({ node: row === state.node ? null : row, buffer: null }),
      },
        h("span", { class: "soft" }, h("b", { style: "color:var(--ink)" }, row.name),
          lit.get(row).length > 0 && h("em", {}, lit.get(row).join(" ")), row.summary),
        h("code", {}, row.kernel ?? ""),
        h("span", { class: "number" }, !row.enabled ? "disabled" : row.bytes ? scaled(row.bytes) : ""),
        h("span", { class: "meter" }, h("span", {}, bar(row, "time_us", "time"), bar(row, "floor_us", "")),
          h("span", { class: "number" }, row.enabled && time(row) >= 0.005 ? micros(time(row)) : ""))),
    ]));
}

function flowPicture({ rows, edges }, { tops, height }) {
  const x = FLOW_WIDTH - 10, y = (at) => tops[at] + ROW / 2;
  const arcs = edges.filter(([, to]) => rows[to].enabled || rows[to] === state.node).map(([from, to]) => {
    const near = rows[from] === state.node || rows[to] === state.node;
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
function arenaPicture({ rows, buffers }, { tops, height }) {
  const ends = [...new Set(buffers.flatMap((b) => [b.offset, b.offset + b.bytes]))].sort((a, b) => a - b);
  const place = new Map();
  let reach = 0;
  ends.forEach((end, at) => {
    const used = buffers.some((b) => b.offset < end && end <= b.offset + b.bytes);
    place.set(end, reach += used ? Math.log2(4 + end - ends[at - 1]) : 0);
  });
  const x = (end) => 14 + (ARENA_WIDTH - 14) * place.get(end) / (reach || 1);
  const boxes = buffers.map((buffer) => {
    const [from, to] = buffer.nodes, live = (row) => from <= row.index && row.index <= to;
    const top = tops[rows.findIndex(live)], bottom = tops[rows.findLastIndex(live)] + ROW;
    const near = buffer === state.buffer || (state.node !== null && live(state.node));
    return svg("rect", {
      x: x(buffer.offset), width: Math.max(1, x(buffer.offset + buffer.bytes) - x(buffer.offset) - 1.5),
      y: top + 2, height: bottom - top - 4, rx: 2, click: choose({ buffer, node: null }),
      class: classes({ buffer: true, scratch: buffer.name.startsWith("@"), near }),
    }, svg("title", {}, `${buffer.name}: ${scaled(buffer.bytes)}`));
  });
  const title = buffers.length ? `ARENA, OFFSET 0 TO ${scaled(ends.at(-1))}` : "";
  return svg("svg", { width: ARENA_WIDTH, height }, svg("text", { x: 14, y: 18 }, title), boxes);
}

function drawChain(view) {
  const layout = layOut(view.rows);
  document.getElementById("chain").style.setProperty("--row", `${ROW}px`);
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
    ["Arena", m.arena_bytes, "teal", ""],
    ["Other", m.other_bytes, "violet", ""],
  ];
  const full = Math.max(m.device_bytes, m.total_bytes), paint = (hue) => `background:var(--${hue})`;
  fill("memory", h("h2", {}, "Memory"),
    h("p", { class: m.fits ? "" : "warning" }, !m.fits && "Does not fit: ",
      `${scaled(m.total_bytes)} of ${scaled(m.device_bytes)}`,
      m.kv_bytes > 0 && `; ${scaled(m.kv_tokens_that_fit, "")} KV tokens fit`),
    h("div", { class: "stack" }, parts.map(([, bytes, hue]) =>
      h("i", { style: `width:${100 * bytes / full}%;${paint(hue)}` }))),
    table(parts.map(([name, bytes, hue, note]) =>
      [[h("i", { class: "key", style: paint(hue) }), name], scaled(bytes) + note])));
}

function nodeDetails(row) {
  const facts = {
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
  const used = Object.entries(row.arguments).filter(([, value]) => value !== "null");
  return [
    h("h2", {}, row.name), h("p", { style: "margin-bottom:8px" }, row.reason),
    table(Object.entries(facts).filter(([, value]) => value)),
    ...listing("ARGUMENTS", Object.fromEntries(used)),
    ...listing("TENSORS", row.tensors, "names"), ...listing("CONSTANTS", row.constants, "names"),
  ];
}

function variableDetails({ bindings, variables, rows }, name) {
  const sites = bindings[name], count = new Set(sites.map((site) => site.node)).size;
  const lines = rows.flatMap((row) => sites.filter((site) => site.node === row.index)
    .map((site) => [row.name, `${site.target} = ${site.expression}`]));
  const range = Object.hasOwn(variables, name) ? `Ranges over ${span(variables[name])}. ` : "";
  return [
    h("h2", {}, name),
    h("p", { style: "margin-bottom:8px" }, `${range}Within this regime it can rebind ${count} node${count === 1 ? "" : "s"}.`),
    table(lines, "code names"),
  ];
}

function drawDetails(view) {
  const { node, buffer, variable } = state;
  if (node) fill("details", nodeDetails(node));
  else if (buffer) {
    fill("details", h("h2", {}, buffer.name), table([
      ["Size", `${whole(buffer.bytes)} bytes`], ["Offset", whole(buffer.offset)],
      ["Live in nodes", span(buffer.nodes)],
    ]));
  } else if (variable !== null) fill("details", variableDetails(view, variable));
  else {
    fill("details", h("h2", {}, "Details"),
      h("p", {}, "Click a node or a buffer to see it here, or a step variable to light up what it rebinds."),
      view.constraints.length > 0 && [h("h3", {}, "CONSTRAINTS"), table(view.constraints.map((c) => [c]), "code")]);
  }
}

function draw() {
  const { view } = state;
  fill("changes", view.tables.flatMap(([title, rows]) =>
    [h("h2", {}, title), rows.length ? table(rows) : h("p", {}, "None.")]));
  for (const part of [drawHeader, drawVariables, drawChain, drawMemory, drawDetails]) part(view);
}
draw();
