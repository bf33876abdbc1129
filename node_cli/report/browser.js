// Draws the trajectories that browser.py packed. Text reaches the page only as text nodes.
"use strict";

const INK = "#22262b", GREY = "#8a929c", SOFT = "#5b636d", WASH = "#bcdcf0", LIMIT = "#d55e00";
const WIDTH = 240, HEIGHT = 160, LEFT = 44, RIGHT = 10, TOP = 8, BOTTOM = 20, REST = 22, ZERO = 20;
const SKIPPED = 3, PAGE_SIZES = [12, 48, 192];

function filled(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.append(...children);
  return node;
}
const html = (name, attributes, ...children) => filled(document.createElement(name), attributes, children);
const svg = (name, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);

async function unpacked(text) {
  const packed = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const count = planes.length / 4, bytes = new Uint8Array(planes.length);
  for (let plane = 0; plane < 4; plane++)
    for (let i = 0; i < count; i++) bytes[4 * i + plane] = planes[plane * count + i];
  return new Float32Array(bytes.buffer);
}

function attachNumbers(columns, numbers) {
  let next = 0;
  const starts = (counts) => counts.reduce((sums, n) => (sums.push(sums.at(-1) + n), sums), [0]);
  for (const column of columns) {
    for (const [key, length] of Object.entries(column.lengths)) column[key] = numbers.subarray(next, (next += length));
    column.lineStarts = column.lineCounts && starts(column.lineCounts);
    column.starts = column.counts && starts(column.counts);
  }
}

function rowsOf(index, column, trajectory) {
  const rows = (starts) => Array.from({ length: starts[trajectory + 1] - starts[trajectory] }, (_, i) => starts[trajectory] + i);
  const origin = index.origins[trajectory], base = column.base;
  const line = rows(column.lineStarts).map((i) => ({ t: column.lineT[i] + origin, y: column.line[i] + base, split: column.lineSplit[i] }));
  const data = (column.starts ? rows(column.starts) : []).map((i) => ({
    t: column.t[i] + origin, y: column.data[i] + base, side: column.side[i], split: column.split[i],
    low: column.low?.[i] + base, high: column.high?.[i] + base,
  }));
  return { line, data };
}

// An axis works in its own coordinate, which is the logarithm if it is `log`.
function extent(values, log) {
  const known = values.map(log ? Math.log10 : Number).filter(Number.isFinite);
  return known.length ? [known.reduce((a, b) => Math.min(a, b)), known.reduce((a, b) => Math.max(a, b))] : null;
}

function axis(ends, log, from, to) {
  let [low, high] = ends ?? [0, 1];
  const room = high - low > 1e-9 * Math.abs(high) ? 0.05 * (high - low) : 0.5 * (Math.abs(high) || 1);
  [low, high] = [low - room, high + room];
  const place = (value) => {
    const share = ((log ? Math.log10(Math.max(value, 0)) : value) - low) / (high - low);
    return +(from + (to - from) * Math.min(Math.max(share, -20), 20)).toFixed(1);
  };
  return { place, ticks: log ? logTicks(low, high) : linearTicks(low, high) };
}

function linearTicks(low, high) {
  const unit = 10 ** Math.floor(Math.log10((high - low) / 5));
  const step = unit * [1, 2, 5, 10].find((factor) => (high - low) / (factor * unit) <= 5.001);
  const first = Math.ceil(low / step);
  return [0, 1, 2, 3, 4, 5].map((i) => (first + i) * step).filter((tick) => tick <= high);
}

function logTicks(low, high) {
  if (high - low < 0.8) return linearTicks(10 ** low, 10 ** high);
  if (high - low > 5) return linearTicks(low, high).map((power) => 10 ** power);
  const powers = [0, 1, 2, 3, 4, 5].map((i) => 10 ** (Math.floor(low) + i));
  const ticks = powers.flatMap((power) => (high - low > 2.2 ? [1] : [1, 3]).map((factor) => factor * power));
  return ticks.filter((tick) => tick >= 10 ** low && tick <= 10 ** high);
}

function shown(value, digits = 12) {
  const rounded = Number(value.toPrecision(digits)), size = Math.abs(rounded);
  if (!Number.isFinite(value)) return value > 0 ? "∞" : "none";
  return size && (size < 1e-3 || size >= 1e5) && rounded.toExponential().length < 9 ? rounded.toExponential().replace("+", "") : String(rounded);
}

// A model that diverges must not flatten the data.
function croppedExtent({ line, data }, log) {
  const own = extent(data.map((p) => p.y), log);
  const all = extent([...line.map((p) => p.y), ...data.flatMap((p) => [p.y, p.low, p.high])], log);
  const span = own ? own[1] - own[0] : 0;
  return span && all[1] - all[0] > (data.length > 5 ? 5 : 1000) * span ? [Math.max(all[0], own[0] - 2 * span), Math.min(all[1], own[1] + 2 * span)] : all;
}

// Nor must one that rises from zero, on a logarithmic axis.
function verticalExtent(rows, log) {
  const ends = croppedExtent(rows, log), [own, model] = [rows.data, rows.line].map((each) => extent(each.map((p) => p.y), log));
  if (!log || !own) return ends;
  const least = Math.min(own[0], model?.[1] ?? Infinity);
  return [Math.max(ends[0], least - Math.max(0.3, 0.1 * (own[1] - own[0]))), ends[1]];
}

function frame(x, y, rest, zero) {
  const floor = HEIGHT - BOTTOM, text = (at, anchor, words) => svg("text", { ...at, "text-anchor": anchor }, words);
  const long = x.ticks.some((tick) => shown(tick).length > 6);
  const across = x.ticks.filter((_, i) => !long || i % 2 === 0).map((tick) => [x.place(tick), shown(tick)]).concat(rest ? [[rest, "∞"]] : [], zero ? [[zero, "0"]] : []);
  const marks = across.map(([at]) => `M${at} ${floor}v3`).join("") + y.ticks.map((tick) => `M${LEFT} ${y.place(tick)}h-3`).join("");
  const squeezed = (words) => (words.length > 6 ? { textLength: LEFT - 6, lengthAdjust: "spacingAndGlyphs" } : {});
  return [
    svg("path", { d: `M${LEFT} ${TOP}V${floor}H${WIDTH - RIGHT}${marks}`, stroke: SOFT, "stroke-width": 0.7, fill: "none" }),
    ...across.map(([at, words]) => text({ x: at, y: floor + 14 }, "middle", words)),
    ...y.ticks.map((tick) => text({ x: LEFT - 5, y: y.place(tick) + 3.5, ...squeezed(shown(tick)) }, "end", shown(tick))),
  ];
}

function modelLines(index, line, across, y) {
  const paths = index.colours.map(() => "");
  line.forEach((p, i) => {
    if (Number.isNaN(p.y)) return;
    const before = line[i - 1], here = `${across(p.t)} ${y.place(p.y)}`;
    if (p.t === Infinity) paths[p.split] += `M${here}m-7 0h14`;
    else if (!before || Number.isNaN(before.y)) paths[p.split] += `M${here}h0.1`;
    else paths[p.split] += (before.split === p.split ? "" : `M${across(before.t)} ${y.place(before.y)}`) + `L${here}`;
  });
  const look = { fill: "none", "stroke-width": 1.6, "stroke-linejoin": "round", "stroke-linecap": "round" };
  return paths.map((d, split) => svg("path", { d, stroke: index.colours[split], ...look }));
}

function bars(index, data, across, y) {
  const d = data.filter((p) => p.high >= p.low).map((p) => `M${across(p.t)} ${y.place(p.low)}V${y.place(p.high)}`).join("");
  return svg("path", { d, stroke: index.barsOnData ? GREY : WASH, "stroke-width": index.barsOnData ? 1 : 5 });
}

function eventMarks(index, trajectory, across) {
  return index.events.flatMap((event) =>
    Array.from(event.t.subarray(event.starts[trajectory], event.starts[trajectory + 1]), (since) => {
      const t = since + index.origins[trajectory], at = { x: across(t), y: HEIGHT - BOTTOM - 0.5, "text-anchor": "middle" };
      const symbol = svg("text", at, event.symbol, svg("title", {}, `${event.name} at t = ${shown(t, 7)}`));
      symbol.style.fill = event.colour;
      return symbol;
    }));
}

// A value with no logarithm has no `y`, and is a ring on the axis.
function mark(p, x, y, radius, words) {
  const tip = svg("title", {}, words);
  if (y === null) return svg("circle", { cx: x, cy: HEIGHT - BOTTOM - 3, r: radius, fill: "#fff", stroke: INK }, tip);
  if (p.side) return svg("path", { d: `M${x - 3.5} ${y}h7l-3.5 ${-6 * p.side}z`, fill: "#fff", stroke: LIMIT, "stroke-width": 1.2 }, tip);
  return svg("circle", { cx: x, cy: y, r: radius, fill: p.split === SKIPPED ? GREY : INK, opacity: 0.85 }, tip);
}

function panel(index, column, trajectory, logarithmic) {
  const whole = rowsOf(index, column, trajectory), { data } = whole;
  const resting = data.some((p) => p.t === Infinity), times = [...whole.line, ...data].map((p) => p.t);
  const timed = !resting || data.some((p) => p.t < Infinity) || new Set(times).size > 2;
  const line = whole.line.filter((p) => timed || p.t === Infinity), rows = { line, data };
  const logTime = index.logTime && times.some((t) => t > 0 && t < Infinity);
  const span = logTime ? (extent(data.map((p) => p.t), true) ?? extent(times, true)) : extent(times, false);
  const zero = logTime && times.includes(0) ? LEFT + 5 : 0;
  const x = axis(span, logTime, LEFT + (zero && ZERO), WIDTH - RIGHT - 1.5 * REST * resting);
  const log = logarithmic && verticalExtent(rows, true) !== null, y = axis(verticalExtent(rows, log), log, HEIGHT - BOTTOM, TOP);
  const rest = !resting ? 0 : timed ? WIDTH - RIGHT - REST / 2 : (LEFT + WIDTH) / 2;
  // A logarithmic axis has a linear stretch from zero to its first time.
  const first = zero && 10 ** span[0], nearZero = (t) => +(zero + ((x.place(first) - zero) * t) / first).toFixed(1);
  const across = (t) => (t === Infinity ? rest : zero && t < first ? nearZero(t) : x.place(t));
  const radius = data.length > 300 ? 0.9 : data.length > 60 ? 1.5 : 2.4;
  const words = (p) => `t = ${shown(p.t, 7)}: ${["≤ ", "", "≥ "][p.side + 1]}${shown(p.y, column.base ? 10 : 6)}`;
  const [dots, curves] = [data.map((p) => mark(p, across(p.t), log && p.y <= 0 ? null : y.place(p.y), radius, words(p))), modelLines(index, line, across, y)];
  const box = { x: LEFT, y: 0, width: WIDTH - LEFT, height: HEIGHT - BOTTOM };
  const inside = svg("svg", { ...box, viewBox: Object.values(box).join(" ") }, bars(index, data, across, y), ...eventMarks(index, trajectory, across), ...(radius < 2 ? [...dots, ...curves] : [...curves, ...dots]));
  const name = index.ids.length > 1 ? [html("b", {}, index.ids[trajectory]), " "] : [];
  const failed = line.some((p) => Number.isNaN(p.y)) ? [" ", html("em", {}, "not solved")] : [];
  const picture = svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img" }, ...frame(timed ? x : { ticks: [] }, y, rest, timed && zero), inside);
  return html("figure", {}, html("figcaption", {}, ...name, column.name, ...failed), picture);
}

function legend(index, logarithmic) {
  const entry = (symbol, colour, words) => {
    const key = html("i", {}, symbol);
    key.style.color = colour;
    return html("span", {}, key, " ", words);
  };
  const has = (key, value) => index.columns.some((column) => column[key]?.includes(value));
  const splits = index.splitNames.map((_, split) => split).filter((split) => has("lineSplit", split));
  const entries = [
    index.order && entry("●", INK, "data"),
    has("split", SKIPPED) && entry("●", GREY, "not scored"),
    logarithmic && index.columns.some((each) => each.data?.some((y) => y + each.base <= 0)) && entry("○", INK, "zero or less, on the axis"),
    has("side", -1) && entry("▽", LIMIT, "below a limit"),
    has("side", 1) && entry("△", LIMIT, "above a limit"),
    ...splits.map((split) => entry("━", index.colours[split], splits.length > 1 ? `model, ${index.splitNames[split]}` : "model")),
    index.bars && entry(index.barsOnData ? "│" : "▮", index.barsOnData ? GREY : WASH, index.bars),
    ...index.events.map((event) => entry(event.symbol, event.colour, `event ${event.name}`)),
    html("span", {}, `across: ${index.time}`),
  ];
  return html("p", { class: "legend" }, ...entries.filter(Boolean));
}

function controls(index) {
  const choice = (name, label, options) =>
    html("select", { name, "aria-label": label }, ...options.map(([value, words]) => html("option", { value }, words)));
  const splits = [...new Set(index.splits)].sort(), several = index.ids.length > 1;
  const parts = [
    several && html("input", { name: "find", type: "search", placeholder: "Find a trajectory", "aria-label": "Find a trajectory" }),
    index.columns.length > 1 && choice("column", "Column", [["", "all columns"], ...index.columns.map((each, i) => [i, each.name])]),
    splits.length > 1 && choice("split", "Split", [["", "all splits"], ...splits.map((split) => [split, index.splitNames[split]])]),
    several && index.order && choice("order", "Order", [["", "in the data's order"], ["worst", "worst fit first"]]),
    choice("size", "Panels on a page", PAGE_SIZES.map((size) => [size, `${size} a page`])),
    html("label", {}, html("input", { name: "log", type: "checkbox" }), " log scale"),
  ];
  return html("form", {}, ...parts.filter(Boolean));
}

function chosenPanels(index, chosen) {
  const wanted = (chosen.find ?? "").trim().toLowerCase(), id = (i) => index.ids[i].toLowerCase();
  const found = (chosen.order ? index.order : [...index.ids.keys()])
    .filter((i) => id(i).includes(wanted) && (!chosen.split || index.splits[i] === +chosen.split))
    .sort((a, b) => (id(b) === wanted) - (id(a) === wanted));
  const columns = chosen.column ? [index.columns[chosen.column]] : index.columns;
  return found.flatMap((i) => columns.filter((column) => (column.counts ?? column.lineCounts)[i]).map((column) => [column, i]));
}

async function start(root) {
  const index = JSON.parse(root.dataset.index);
  attachNumbers([...index.columns, ...index.events], await unpacked(root.dataset.numbers));
  const form = controls(index), grid = html("div", { class: "panels" }), place = html("span", { role: "status" }), key = html("div", {});
  const [back, forth] = ["‹ Previous", "Next ›"].map((words) => html("button", { type: "button" }, words));
  let page = 0;
  function draw() {
    const chosen = Object.fromEntries(new FormData(form)), panels = chosenPanels(index, chosen);
    const first = page * chosen.size, visible = panels.slice(first, first + +chosen.size), count = (n) => n.toLocaleString("en");
    grid.replaceChildren(...visible.map(([column, i]) => panel(index, column, i, "log" in chosen)));
    key.replaceChildren(legend(index, "log" in chosen));
    place.textContent = panels.length ? `${count(first + 1)}–${count(first + visible.length)} of ${count(panels.length)} panels` : "Nothing matches.";
    [back.disabled, forth.disabled] = [page === 0, first + visible.length >= panels.length];
  }
  form.addEventListener("input", (event) => ((page *= event.target.name === "log"), draw()));
  form.addEventListener("submit", (event) => event.preventDefault());
  back.addEventListener("click", () => (page--, draw()));
  forth.addEventListener("click", () => (page++, draw()));
  if (chosenPanels(index, {}).length <= 2 * PAGE_SIZES[0]) form.elements.size.value = PAGE_SIZES[1];
  root.prepend(form, html("div", { class: "pager" }, back, forth, place), key, grid);
  draw();
}

const root = document.getElementById("browser");
start(root).catch((error) => root.prepend(html("p", { class: "caution" }, `This browser could not draw the panels: ${error}`)));
