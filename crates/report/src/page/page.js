"use strict";
// Names and values come from users' files. They enter the document as text nodes only, never as markup.

const COLOURS = ["#2563eb", "#ea580c", "#059669", "#c026d3", "#ca8a04", "#0891b2", "#dc2626", "#64748b"];
const CHARTS = [
  ["loss", "Training loss"],
  ["eval_loss", "Evaluation loss"],
  ["rewards/accuracies", "rewards/accuracies"],
  ["eval_rewards/accuracies", "eval_rewards/accuracies"],
  ["rewards/margins", "rewards/margins"],
  ["eval_rewards/margins", "eval_rewards/margins"],
  ["rewards/chosen", "rewards/chosen"],
  ["rewards/rejected", "rewards/rejected"],
  ["learning_rate", "Learning rate"],
  ["grad_norm", "Gradient norm"],
  ["speed", "Tokens per second", "from zero"],
  ["memory", "Peak GB of a rank", "from zero"],
  ["mean_token_accuracy", "Token accuracy"],
  ["logps/chosen", "logps/chosen"],
  ["logps/rejected", "logps/rejected"],
  ["logits/chosen", "logits/chosen"],
  ["logits/rejected", "logits/rejected"],
  ["kl", "kl"],
  ["aux_loss", "Auxiliary loss"],
  ["expert_max_load", "Busiest expert, times its even share", "from zero"],
  ["expert_idle_share", "Share of idle experts", "from zero"],
];
const MARGIN = { left: 50, right: 10, top: 8, bottom: 22 };

const byId = (id) => document.getElementById(id);
const runs = JSON.parse(byId("data").textContent);
runs.forEach((run, i) => Object.assign(run, { colour: COLOURS[i % COLOURS.length], shown: true }));

function html(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const swatch = (run) => html("span", { className: "swatch", style: `background: ${run.colour}` });

// Long names and paths may break after a separator, before they must break in the middle of a word.
function breakable(text) {
  const element = html("span", {});
  for (const part of text.split(/(?<=[/_,])/)) element.append(part, html("wbr", {}));
  return element;
}

const caption = (text) => (text ? html("small", {}, breakable(text)) : "");

function format(x) {
  const size = Math.abs(x);
  if (size !== 0 && (size < 1e-3 || size >= 1e9)) return Number(x.toPrecision(4)).toExponential();
  if (size >= 1e6) return `${Number((x / 1e6).toPrecision(5))}M`;
  if (size >= 1e4) return `${Number((x / 1e3).toPrecision(5))}k`;
  return String(Number(x.toPrecision(5)));
}

// Returns about `count` round numbers from `low` to `high`, at least `finest` apart.
function ticks(low, high, count, finest = 0) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(finest, power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.75));
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

// Draws one chart. Each series is a run and its points, and a point is [step, mean, min, max].
function draw(plot, tip, series, logarithmic, fromZero) {
  const { width, height } = plot.getBoundingClientRect();
  const scale = logarithmic ? Math.log10 : (value) => value;
  const values = series.flatMap(([, points]) => points.flatMap((point) => point.slice(2).map(scale)));
  const finite = values.filter(Number.isFinite);
  plot.replaceChildren();
  plot.onpointermove = null;
  if (finite.length === 0) return;
  let [low, high] = [finite.reduce((a, b) => Math.min(a, b)), finite.reduce((a, b) => Math.max(a, b))];
  const padding = Math.max((high - low) * 0.05, Math.abs(high) * (fromZero ? 0.1 : 0.01)) || 1;
  [low, high] = [!logarithmic && (fromZero || (low >= 0 && low < padding)) ? 0 : low - padding, high + padding];
  const lastStep = Math.max(1, ...series.map(([, points]) => points.at(-1)[0]));
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const x = (step) => MARGIN.left + (step / lastStep) * (right - MARGIN.left);
  const y = (value) => bottom - (Math.max(0, (scale(value) || 0) - low) / (high - low)) * (bottom - MARGIN.top);

  for (const tick of ticks(low, high, 4)) {
    const value = logarithmic ? Number((10 ** tick).toPrecision(high - low > 1 ? 1 : 3)) : tick;
    plot.append(
      svg("line", { x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) }),
      svg("text", { x: MARGIN.left - 6, y: y(value) + 4, "text-anchor": "end" }, format(value)),
    );
  }
  for (const step of ticks(0, lastStep, width / 75, 1)) {
    plot.append(svg("text", { x: x(step), y: height - 4, "text-anchor": "middle" }, format(step)));
  }
  for (const [run, points] of series) {
    const path = (column) => points.map((point) => `${x(point[0]).toFixed(1)},${y(point[column]).toFixed(1)}`);
    const line = { fill: "none", stroke: run.colour, "stroke-width": 1.5, "stroke-linejoin": "round" };
    plot.append(
      svg("polygon", { points: [...path(2), ...path(3).reverse()].join(" "), fill: run.colour, opacity: 0.15 }),
      svg("polyline", { points: path(1).join(" "), ...line }),
    );
    for (const [step, mean] of points.length <= 20 ? points : []) {
      plot.append(svg("circle", { cx: x(step), cy: y(mean), r: 2.5, fill: run.colour }));
    }
  }

  const cursor = svg("line", { class: "cursor", y1: MARGIN.top, y2: bottom });
  plot.onpointermove = (event) => {
    const at = Math.min(right, Math.max(MARGIN.left, event.clientX - plot.getBoundingClientRect().left));
    const nearer = (a, b) => (Math.abs(x(a[0]) - at) <= Math.abs(x(b[0]) - at) ? a : b);
    const rows = series.map(([run, points]) => {
      const [step, mean, min, max] = points.reduce(nearer);
      const range = min === max ? "" : ` (${format(min)} to ${format(max)})`;
      return html("div", {}, swatch(run), html("b", {}, format(mean)), `${range} at step ${step}`);
    });
    for (const name of ["x1", "x2"]) cursor.setAttribute(name, at);
    plot.append(cursor);
    tip.replaceChildren(...rows);
    tip.style = at < width / 2 ? "right: 16px" : `left: ${MARGIN.left + 20}px`;
    tip.hidden = false;
  };
  plot.onpointerleave = () => {
    tip.hidden = true;
    cursor.remove();
  };
}

// Adds a chart, and returns the function that draws it again.
function addChart([key, title, fromZero]) {
  const [plot, tip] = [svg("svg", { role: "img", "aria-label": title }), html("div", { className: "tip", hidden: true })];
  const log = html("input", { type: "checkbox" });
  const series = () => runs.filter((run) => run.shown && run.curves[key]?.length).map((run) => [run, run.curves[key]]);
  const redraw = () => draw(plot, tip, series(), log.checked, fromZero);
  const heading = html("h2", {}, title, html("label", { className: "faint" }, log, "log"));
  byId("charts").append(html("div", { className: "card" }, heading, plot, tip));
  log.onchange = redraw;
  new ResizeObserver(redraw).observe(plot);
  return redraw;
}

function showRuns(redraws) {
  const columns = runs[0].figures.map((_, i) => i).filter((i) => runs.some((run) => run.figures[i][1] !== null));
  const titles = ["run", "state", ...columns.map((i) => runs[0].figures[i][0]), "began"];
  byId("runs").append(html("tr", {}, ...titles.map((title) => html("th", {}, title))));
  for (const run of runs) {
    const box = html("input", { type: "checkbox", checked: true, style: `accent-color: ${run.colour}` });
    box.onchange = () => {
      run.shown = box.checked;
      redraws.forEach((redraw) => redraw());
    };
    const isHealthy = ["finished", "running"].includes(run.state);
    const folder = caption(run.folder === run.name ? "" : run.folder);
    const cells = [
      html("td", {}, html("label", {}, box, html("span", {}, breakable(run.name), folder))),
      html("td", { className: isHealthy ? "" : "warning" }, run.state),
      ...columns.map((i) => html("td", {}, run.figures[i][1] ?? "–", caption(run.figures[i][2]))),
      html("td", { className: "faint" }, run.began),
    ];
    // A narrow page has no row of titles, so each cell shows its own.
    cells.forEach((cell, i) => (cell.dataset.title = titles[i]));
    byId("runs").append(html("tr", {}, ...cells));
  }
}

// Lays out one text for each run: side by side where there is room, and otherwise stacked.
function byRun(texts) {
  const values = texts.map((text, i) => html("div", { title: runs[i].name }, swatch(runs[i]), breakable(text)));
  return html("div", { className: "values" }, ...values);
}

// Returns the row that gives each run's colour and position. There is none if the runs agree on every row.
function legend(rows) {
  if (!rows.some((row) => row.className === "differs")) return [];
  return [html("tr", { className: "faint" }, html("th", {}), html("td", {}, byRun(runs.map((run) => run.name))))];
}

// Returns a table row for each key of the runs' maps. A row has a single value if all runs agree.
function compare(maps) {
  const text = (value) => (typeof value === "string" ? value : (value?.$float ?? JSON.stringify(value) ?? ""));
  return [...new Set(maps.flatMap((map) => [...map.keys()]))].map((key) => {
    const values = maps.map((map) => text(map.get(key)));
    const differs = new Set(values).size > 1;
    const cell = html("td", {}, differs ? byRun(values) : breakable(values[0]));
    return html("tr", { className: differs ? "differs" : "" }, html("th", {}, breakable(key)), cell);
  });
}

function showPlan() {
  const rows = compare(runs.map((run) => new Map(run.plan)));
  byId("plan").append(...legend(rows), ...rows);
}

function showSettings() {
  const rows = compare(runs.map((run) => new Map(Object.entries(run.config))));
  const name = (row) => row.firstChild.textContent;
  rows.sort((a, b) => b.className.length - a.className.length || name(a).localeCompare(name(b)));
  byId("settings").append(...legend(rows), ...rows);
  byId("filter").oninput = ({ target }) => {
    for (const row of rows) row.hidden = !row.textContent.toLowerCase().includes(target.value.toLowerCase());
  };
}

// Returns, for each prompt, each step's completions by run.
function completionsByPrompt() {
  const prompts = new Map();
  runs.forEach((run, i) => {
    for (const { step, samples } of run.samples.evaluations) {
      for (const [prompt, text, ending] of samples) {
        if (!prompts.has(prompt)) prompts.set(prompt, new Map());
        const steps = prompts.get(prompt);
        if (!steps.has(step)) steps.set(step, runs.map(() => []));
        steps.get(step)[i].push({ text, ending });
      }
    }
  });
  return prompts;
}

function completionsOfRun(completions, i) {
  const show = ({ text, ending }) => html("div", {}, text, caption(ending === "end_token" ? "" : `cut off at ${ending}`));
  const mark = runs.length > 1 && completions.length > 0 ? swatch(runs[i]) : "";
  return html("div", { title: runs[i].name }, mark, html("div", {}, ...completions.map(show)));
}

function showSamples() {
  const card = byId("samples");
  for (const [prompt, steps] of completionsByPrompt()) {
    const rows = [...steps].sort(([a], [b]) => a - b).map(([step, completions]) => {
      const values = html("div", { className: "values" }, ...completions.map(completionsOfRun));
      return html("tr", {}, html("th", {}, `step ${step}`), html("td", {}, values));
    });
    const isFirst = card.hidden;
    card.append(html("details", { open: isFirst }, html("summary", {}, prompt), html("table", {}, ...rows)));
    card.hidden = false;
  }
  for (const run of runs.filter((run) => run.samples.caption)) {
    card.append(html("small", {}, runs.length > 1 ? swatch(run) : "", run.samples.caption));
  }
}

function showNotes() {
  for (const run of runs) {
    const leftOut = run.notesLeftOut ? [[null, "", `and ${run.notesLeftOut} more, in events.jsonl`, false]] : [];
    for (const [step, label, text, isWarning] of [...run.notes, ...leftOut]) {
      const className = isWarning ? "warning" : "";
      const when = html("th", {}, runs.length > 1 ? swatch(run) : "", step === null ? "" : `step ${step}`);
      byId("notes").append(html("tr", {}, when, html("th", { className }, label), html("td", { className }, breakable(text))));
    }
  }
  if (!byId("notes").hasChildNodes()) {
    byId("notes").append(html("tr", {}, html("td", { className: "faint" }, "Nothing was truncated, skipped or resumed.")));
  }
}

document.title = `${runs.map((run) => run.name).join(", ")} · shardtune report`;
showRuns(CHARTS.filter(([key]) => runs.some((run) => run.curves[key]?.length)).map(addChart));
byId("tables").classList.toggle("columns", runs.length === 1);
document.body.style.setProperty("--runs", runs.length);
showSamples();
showPlan();
showNotes();
showSettings();
