const $ = (id) => document.getElementById(id);

// make builds an element. A string among its children is text, never markup.
function make(tag, { style, ...properties }, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  Object.assign(element.style, style);
  element.append(...children);
  return element;
}

function fill(element, children) {
  element.replaceChildren();
  for (const child of children) element.append(child);
  return element;
}

function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (c) => c.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

const { title, plan, stages, timelines, kernels, passes } = JSON.parse(await unpack($("content").textContent));

// Words and colours.

function scaled(x, step, units) {
  let i = 0;
  for (; x >= 999.5 && i < units.length - 1; i++) x /= step;
  return Number(x.toPrecision(3)) + units[i];
}
const bytes = (n) => scaled(n, 1024, [" B", " KiB", " MiB", " GiB", " TiB", " PiB"]);
const amount = (n) => scaled(n, 1000, ["", " k", " M", " G", " T", " P"]);
const seconds = (s) => (s ? scaled(s * 1e9, 1000, [" ns", " µs", " ms", " s"]) : "0");
const percent = (x) => Math.round(100 * x) + "%";
const count = (n, one, many = one + "s") => `${n.toLocaleString("en")} ${n === 1 ? one : many}`;
const total = (numbers) => numbers.reduce((a, b) => a + b, 0);
const most = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);

// The kinds of memory, from the bottom of the chart. Those with no roles come and go, in the order of an instruction's live.
const kinds = [
  { name: "Parameters", colour: "#3b6fc4", roles: ["param"] },
  { name: "Working copies", colour: "#8db1ea", roles: ["working"] },
  { name: "Gradients", colour: "#e0803c", roles: ["grad", "pending"] },
  { name: "Optimizer state", colour: "#8d6bc4", roles: ["optimizer"] },
  { name: "Buffers, constants and data", colour: "#7c8696", roles: ["buffer", "constant", "scaling", "input", "output", "cotangent", "boundary", "control"] },
  { name: "Activations", colour: "#3fa579" },
  { name: "Gathered weights", colour: "#4cbcd4" },
  { name: "Gradients in flight", colour: "#f0bc4e" },
  { name: "Temporaries", colour: "#b4bcc9" },
];
const colours = {
  forward: "#3fa579", backward: "#e0803c", "backward.weights": "#5b8fdc", update: "#8d6bc4", other: "#7c8696",
  all_reduce: "#d6587f", reduce_scatter: "#e3a92c", all_gather: "#33a9c4", all_to_all: "#a5b83a", send: "#3b6fc4", recv: "#8db1ea",
};
const colourOf = (name) => colours[name] ?? colours.other;
const swatch = (colour) => make("span", { className: "swatch", style: { background: colour } });
const meter = (share, colour) => make("span", { className: "meter" }, make("i", { style: { width: percent(share), background: colour } }));
const row = (...cells) => make("tr", {}, ...cells.map((cell) => make("td", {}, ...[cell].flat())));

function highlight(line) {
  const classOf = (part) => ({ "%": "value", "@": "name", '"': "quoted" })[part[0]];
  const parts = line.split(/(%\d+|@"(?:[^"\\]|\\.)*"|@[^\s,]+|"(?:[^"\\]|\\.)*")/);
  return parts.map((part, i) => (i % 2 ? make("span", { className: classOf(part) }, part) : part));
}

// Each stage gets its events, in lanes: one of kernels, and one for each group that it communicates in.

for (const stage of stages) {
  const fixed = kinds.filter((kind) => kind.roles).map((kind) => total(kind.roles.map((role) => stage.state[role] ?? 0)));
  stage.lanes = new Map([["", []]]);
  stage.levels = [];
  let now = 0;
  for (const run of stage.runs) {
    const routine = stage.routines[run.routine];
    const phase = routine.name.startsWith("backward.weights") ? "backward.weights" : routine.name.split(".")[0];
    routine.instrs.forEach((instr, i) => {
      const [begin, end] = run.times.slice(2 * i, 2 * i + 2);
      const isKernel = instr.op === "call";
      if (isKernel || instr.group) {
        const lane = instr.group ?? "";
        if (!stage.lanes.has(lane)) stage.lanes.set(lane, []);
        stage.lanes.get(lane).push({ begin, end, instr, run, routine, kind: isKernel ? (phase in colours ? phase : "other") : instr.op });
      }
      const sizes = [...fixed, instr.live[0] + run.held, ...instr.live.slice(1)];
      stage.levels.push({ begin: isKernel ? begin : now, sizes, used: total(sizes) });
      if (isKernel) now = end;
    });
  }
  stage.peak = stage.levels.reduce((a, b) => (b.used > a.used ? b : a));
}

const step = plan.estimate.seconds;
const view = { from: 0, to: step, stage: stages.reduce((a, b) => (b.arena > a.arena ? b : a)), chosen: null, drag: null };

function showSummary() {
  const { config, estimate } = plan;
  const replicas = config.train_batch_size / config.gradient_accumulation_steps / config.train_micro_batch_size_per_gpu;
  document.title = `${title}: dscc plan`;
  $("title").textContent = title;
  $("summary").textContent = `${plan.training}, on ${count(plan.ranks, "rank")}. ` +
    `A step is ${count(config.train_batch_size, "sample")}: ${count(replicas, "replica")} × ` +
    `${count(config.gradient_accumulation_steps, "micro-batch", "micro-batches")} × ${config.train_micro_batch_size_per_gpu}. ` +
    `Compiled for ${plan.target.split(" (")[0]}.`;
  const collectives = Object.values(plan.collectives);
  fill($("figures"), [
    ["Trained parameters", amount(plan.parameters), `${plan.frozen_parameters ? amount(plan.frozen_parameters) : "None"} frozen`],
    ["Memory of a rank", bytes(plan.peak_bytes), `${bytes(plan.model_state_bytes)} is model state`],
    ["Estimated step", seconds(step), `${percent(1 - estimate.compute_seconds / step)} of it waiting`],
    ["Communication", bytes(total(collectives.map((c) => c.bytes))), `in ${count(total(collectives.map((c) => c.calls)), "collective")} a step`],
    ["Distinct kernels", plan.kernels.toLocaleString("en"), `${count(plan.launches, "launch", "launches")} a step`],
  ].map(([name, figure, remark]) => make("div", {}, make("dt", {}, name), make("dd", {}, figure, make("small", {}, remark)))));
  const { flops, bandwidth, latency, node_ranks, node_bandwidth, node_latency } = estimate.assumed;
  const omitted = most(stages.map((stage) => stage.omitted));
  $("assumed").textContent = `Sizes and order are the compiled program's. Times are estimated, not measured, for ranks that sustain ` +
    `${amount(flops)}FLOP/s and send ${amount(bandwidth)}B/s with a latency of ${seconds(latency)}` +
    (node_ranks > 1 ? `, or ${amount(node_bandwidth)}B/s and ${seconds(node_latency)} within a node of ${node_ranks}.` : ".") +
    (omitted ? ` The ${omitted} calls in the middle of this long step repeat their neighbours, and are not drawn.` : "");
  $("config-text").textContent = JSON.stringify(config, null, 2);
}

// The charts, which share one axis of time.

const margin = { left: 112, right: 6, axis: 22 };
const laneHeight = 24;
const xOf = (canvas, time) => margin.left + ((time - view.from) / (view.to - view.from)) * (canvas.clientWidth - margin.left - margin.right);
const timeOf = (canvas, x) => view.from + ((x - margin.left) / (canvas.clientWidth - margin.left - margin.right)) * (view.to - view.from);

function ticks(from, to, about) {
  const rough = (to - from) / about;
  const gap = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((n) => n >= rough);
  const first = Math.ceil(from / gap);
  return Array.from({ length: Math.floor(to / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

// draw clears a canvas, draws the axis, and calls labels and then, clipped to the plot, body.
function draw(canvas, height, labels, body) {
  canvas.style.height = height + "px";
  const width = canvas.clientWidth;
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = canvas.getContext("2d");
  const ink = { soft: getComputedStyle($("summary")).color, line: getComputedStyle(canvas.parentElement).borderColor, text: getComputedStyle(canvas).color };
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { font: "12px system-ui, sans-serif", textBaseline: "middle", textAlign: "center" });
  const unit = [[1, " s"], [1e-3, " ms"], [1e-6, " µs"]].find(([size]) => view.to >= size) ?? [1e-9, " ns"];
  for (const time of ticks(view.from, view.to, Math.max(width / 130, 2))) {
    const x = xOf(canvas, time);
    pen.fillStyle = ink.line;
    pen.fillRect(x, 0, 1, height - margin.axis + 4);
    pen.fillStyle = ink.soft;
    pen.fillText(time ? Number((time / unit[0]).toPrecision(7)) + unit[1] : "0", Math.min(x, width - 24), height - 8);
  }
  pen.textAlign = "right";
  labels(pen, ink);
  pen.beginPath();
  pen.rect(margin.left, 0, width - margin.left - margin.right, height - margin.axis);
  pen.clip();
  body(pen, ink);
  if (view.drag) {
    pen.fillStyle = "#3b6fc444";
    pen.fillRect(xOf(canvas, view.drag[0]), 0, xOf(canvas, view.drag[1]) - xOf(canvas, view.drag[0]), height);
  }
}

// levelsByPixel gives each column of the chart the fullest moment in it.
function levelsByPixel(canvas) {
  const { levels } = view.stage;
  const columns = [];
  for (let x = margin.left, i = 0; x < canvas.clientWidth; x++) {
    while (levels[i + 1]?.begin < timeOf(canvas, x)) i++;
    for (columns[x] = levels[i]; levels[i + 1]?.begin < timeOf(canvas, x + 1); ) {
      if (levels[++i].used > columns[x].used) columns[x] = levels[i];
    }
  }
  return columns;
}

function drawMemory() {
  const canvas = $("memory");
  const [height, { arena }] = [280, view.stage];
  const yOf = (size) => height - margin.axis - (size / arena) * (height - margin.axis - 22);
  const unit = 1024 ** Math.floor(Math.log2(arena) / 10);
  draw(canvas, height, (pen, ink) => {
    for (const size of ticks(0, arena / unit, 5)) {
      pen.fillStyle = ink.line;
      pen.fillRect(margin.left - 4, yOf(size * unit), canvas.clientWidth - margin.left, 1);
      pen.fillStyle = ink.soft;
      pen.fillText(size ? bytes(size * unit) : "0", margin.left - 10, yOf(size * unit));
    }
  }, (pen, ink) => {
    const columns = levelsByPixel(canvas);
    for (let k = kinds.length - 1; k >= 0; k--) {
      if (!view.stage.levels.some((level) => level.sizes[k])) continue;
      pen.beginPath();
      pen.moveTo(margin.left, height);
      columns.forEach(({ sizes }, x) => [x, x + 1].forEach((side) => pen.lineTo(side, yOf(total(sizes.slice(0, k + 1))))));
      pen.lineTo(canvas.clientWidth, height);
      pen.fillStyle = kinds[k].colour;
      pen.fill();
    }
    Object.assign(pen, { strokeStyle: ink.soft, fillStyle: ink.soft }).setLineDash([4, 4]);
    pen.strokeRect(0, yOf(arena), canvas.clientWidth + 1, height);
    pen.fillText(`Reserved: ${bytes(arena)}`, canvas.clientWidth - margin.right - 2, yOf(arena) - 10);
  });
}

const lanes = [];
stages.forEach((stage, s) => {
  for (const [group, events] of stage.lanes) {
    const top = lanes.length ? lanes.at(-1).top + laneHeight + (group ? 3 : 14) : 2;
    lanes.push({ top, events, name: group || (stages.length > 1 ? `Stage ${s} kernels` : "Kernels"), isGroup: group !== "" });
  }
});

function drawTimeline() {
  const canvas = $("timeline");
  draw(canvas, lanes.at(-1).top + laneHeight + margin.axis + 4, (pen, ink) => {
    for (const lane of lanes) {
      pen.fillStyle = lane.isGroup ? ink.soft : ink.text;
      pen.fillText(lane.name, margin.left - 10, lane.top + laneHeight / 2, margin.left - 10);
    }
  }, (pen, ink) => {
    pen.textAlign = "left";
    for (const { top, events } of lanes) {
      for (const event of events) {
        if (event.end < view.from || event.begin > view.to) continue;
        const left = Math.floor(Math.max(xOf(canvas, event.begin), margin.left));
        const width = Math.floor(Math.min(xOf(canvas, event.end), canvas.clientWidth)) - left;
        pen.fillStyle = event === view.chosen ? ink.text : colourOf(event.kind);
        pen.fillRect(left, top, width > 3 ? width - 1 : Math.max(width, 1), laneHeight);
        const label = event.instr.group ? event.kind : event.instr.scope || kernels[event.instr.kernel].name;
        if (width > 30 && event !== view.chosen && pen.measureText(label).width < width - 10) {
          pen.fillStyle = "#10141a";
          pen.fillText(label, left + 5, top + laneHeight / 2 + 1);
        }
      }
    }
  });
}

function drawCharts() {
  $("whole").hidden = view.from === 0 && view.to === step;
  drawMemory();
  drawTimeline();
}

function eventAt({ offsetX, offsetY }) {
  const events = lanes.find(({ top }) => top <= offsetY && offsetY < top + laneHeight)?.events ?? [];
  const near = (slack) => events.find((e) => e.begin <= timeOf($("timeline"), offsetX + slack) && timeOf($("timeline"), offsetX - slack) <= e.end);
  return offsetX < margin.left ? undefined : (near(0) ?? near(2));
}

function describe({ instr, routine, begin, end }) {
  const when = `In ${routine.name}, at ${seconds(begin)}, for about ${seconds(end - begin)}`;
  if (instr.group) {
    const carries = instr.members ? `, for ${count(instr.members.length, "parameter")}` : "";
    return [`${instr.op} in ${instr.group}`, `${bytes(instr.bytes)} of ${instr.dtype}${carries}`, when];
  }
  const { name, work } = kernels[instr.kernel];
  return [instr.scope ? `${name}: ${instr.scope}` : name, `${amount(work)} operations`, when];
}

const memberTable = (members) => fill(make("table", {}), members.map((m) => row(make("code", {}, m.name), m.shape, bytes(m.bytes))));

function choose(event) {
  view.chosen = event;
  if (($("detail").hidden = !event)) return;
  const [name, ...facts] = describe(event);
  const body = event.instr.group ? memberTable(event.instr.members ?? []) : fill(make("pre", {}), highlight(kernels[event.instr.kernel].text));
  $("detail").replaceChildren(make("h3", {}, name), make("p", {}, facts.join(". ") + "."), body);
}

function tipFor(canvas, pointer) {
  if (canvas === $("timeline")) {
    const event = eventAt(pointer);
    return event && describe(event).map((line, i) => make(i ? "div" : "b", {}, line));
  }
  const level = levelsByPixel(canvas)[Math.floor(pointer.offsetX)];
  const rows = kinds.flatMap((kind, k) => (level?.sizes[k] ? [row([swatch(kind.colour), kind.name], bytes(level.sizes[k]))] : []));
  return level && [make("b", {}, `${bytes(level.used)} in use at ${seconds(timeOf(canvas, pointer.offsetX))}`), make("table", {}, ...rows.reverse())];
}

function showTip(pointer, parts) {
  const tip = $("tip");
  if ((tip.hidden = !parts)) return;
  tip.replaceChildren(...parts);
  tip.style.left = "0";
  tip.style.top = Math.min(pointer.clientY + 16, innerHeight - tip.offsetHeight - 8) + "px";
  tip.style.left = Math.max(Math.min(pointer.clientX + 16, innerWidth - tip.offsetWidth - 24), 0) + "px";
}

function listen(canvas) {
  const at = (pointer) => Math.min(Math.max(timeOf(canvas, pointer.offsetX), view.from), view.to);
  canvas.onpointerdown = (pointer) => {
    canvas.setPointerCapture(pointer.pointerId);
    view.drag = [at(pointer), at(pointer)];
  };
  canvas.onpointermove = (pointer) => {
    showTip(pointer, view.drag ? null : tipFor(canvas, pointer));
    if (!view.drag) return;
    view.drag[1] = at(pointer);
    drawCharts();
  };
  canvas.onpointerup = canvas.onpointercancel = (pointer) => {
    if (!view.drag) return;
    const [from, to] = view.drag.sort((a, b) => a - b);
    if (xOf(canvas, to) - xOf(canvas, from) > 5 && to - from > step * 1e-6) Object.assign(view, { from, to });
    else if (canvas === $("timeline")) choose(eventAt(pointer));
    view.drag = null;
    drawCharts();
  };
  canvas.onpointerleave = () => showTip(null, null);
}

// showStage fills in all that belongs to one stage.
function showStage(stage) {
  view.stage = stage;
  const button = (other, s) => make("button", { ariaPressed: other === stage, onclick: () => showStage(other) }, `Stage ${s}`);
  fill($("stage-choice"), stages.length > 1 ? stages.map(button) : []);
  fill($("memory-key"), kinds.filter((_, k) => stage.levels.some((level) => level.sizes[k])).map((kind) => make("li", {}, swatch(kind.colour), kind.name)));

  const { sizes, used } = stage.peak;
  const parts = [...kinds.map((kind, k) => ({ ...kind, size: sizes[k] })), { name: "Reserved, but idle just then", colour: "#8884", size: stage.arena - used }];
  fill($("peak"), parts.filter(({ size }) => size > 0).map(({ name, colour, size }) =>
    row([swatch(colour), name], meter(size / most(parts.map((part) => part.size)), colour), bytes(size), percent(size / stage.arena))));

  const times = new Map();
  for (const { instr, kind, begin, end } of [...stage.lanes.values()].flat()) {
    const module = instr.scope && kind !== "update" ? instr.scope.replace(/(?<=^|\.)\d+(?=\.|$)/g, "*") : "";
    const name = instr.group ? `${kind} in ${instr.group}` : module ? `${module}, ${kind}` : kind === "update" ? kind : `The rest of ${kind}`;
    times.set(name, { name, kind, time: (times.get(name)?.time ?? 0) + end - begin });
  }
  const longest = [...times.values()].sort((a, b) => b.time - a.time).slice(0, 8);
  fill($("busiest"), longest.map(({ name, kind, time }) =>
    row([swatch(colourOf(kind)), name], meter(time / longest[0].time, colourOf(kind)), seconds(time), percent(time / step))));
  drawCharts();
}

// The mesh. Ranks of one colour form a group, and those of the rank under the pointer are outlined.

const mostRanksDrawn = 2048;

function positionsOf(rank) {
  let stride = plan.ranks;
  return plan.mesh.axes.map(({ name, size }) => ({ name, at: Math.floor(rank / (stride /= size)) % size }));
}

function showGroup(group) {
  fill($("groups"), plan.mesh.groups.map((g) => row(
    make("button", { ariaPressed: g === group, onclick: () => showGroup(g) }, g.name),
    `${count(g.ranks.length, "rank")}${g.axes?.length ? `, along ${g.axes.join(" and ")}` : ""}`,
    Object.entries(g.collectives).map(([kind, c]) => make("div", {}, swatch(colourOf(kind)), `${kind}: ${bytes(c.bytes)} in ${count(c.calls, "call")} a step`)))));
  const [sets, perStage] = [new Map(), plan.ranks / stages.length];
  const drawn = Math.min(perStage, Math.ceil(mostRanksDrawn / stages.length));
  const outline = (cells) => $("ranks").querySelectorAll("i").forEach((cell) => cell.classList.toggle("peer", cells.includes(cell)));
  fill($("ranks"), stages.map((_, stage) => {
    const nodes = [];
    for (let rank = stage * perStage; rank < stage * perStage + drawn; rank++) {
      const positions = positionsOf(rank);
      const cell = make("i", { title: positions.map(({ name, at }) => `${name} ${at}`).join(", ") }, String(rank));
      if (group.stages && !group.stages.includes(stage)) {
        cell.className = "absent";
      } else {
        const key = positions.filter(({ name }) => !group.axes?.includes(name)).map(({ at }) => at).join();
        if (!sets.has(key)) sets.set(key, { hue: (215 + sets.size * 137.5) % 360, cells: [] });
        sets.get(key).cells.push(cell);
        cell.style.background = `hsl(${sets.get(key).hue} 60% 74%)`;
        cell.onpointerenter = () => outline(sets.get(key).cells);
      }
      if (!nodes.length || rank % plan.estimate.assumed.node_ranks === 0) nodes.push(make("span", {}));
      nodes.at(-1).append(cell);
    }
    return make("div", {}, ...(stages.length > 1 ? [make("small", {}, `Stage ${stage}`)] : []), ...nodes, drawn < perStage ? "…" : "");
  }));
}

function showMesh() {
  const { axes, groups } = plan.mesh;
  if (($("mesh").hidden = $("to-mesh").hidden = !groups.length)) return;
  $("axes").textContent = `${axes.map(({ name, size }) => `${name} ${size}`).join(" × ")}. Ranks of one colour form a group, and a gap parts the nodes. The traffic is one rank's.`;
  showGroup(groups[0]);
}

// The pipeline's schedules, which share an axis of their own.

function drawSchedules() {
  if (($("pipeline").hidden = $("to-pipeline").hidden = !timelines.length)) return;
  const [longest, pitch, left] = [most(timelines.map((t) => t.shown)), stages.length > 8 ? 14 : laneHeight, 60];
  $("schedules").replaceChildren();
  for (const { schedule, compiled, seconds: time, shown, idle, stages: rows } of timelines) {
    const canvas = make("canvas", { id: `schedule-${schedule}`, role: "img", ariaLabel: `The passes of each stage under ${schedule}`, style: { height: rows.length * pitch + "px" } });
    const remark = `${compiled ? "As compiled" : "Sketched"}: ${seconds(time)}, ${percent(idle)} of it idle${shown < time ? `. The first ${seconds(shown)} is drawn` : ""}`;
    $("schedules").append(make("div", { className: "bar" }, make("h3", {}, schedule), make("small", {}, remark)), canvas);
    [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, canvas.clientHeight * devicePixelRatio];
    const pen = Object.assign(canvas.getContext("2d"), { font: "11px system-ui, sans-serif", textBaseline: "middle" });
    const x = (time) => Math.round(left + (Math.min(time, shown) / longest) * (canvas.clientWidth - left));
    pen.scale(devicePixelRatio, devicePixelRatio);
    rows.forEach((timed, stage) => {
      const middle = (stage + 0.5) * pitch;
      Object.assign(pen, { fillStyle: getComputedStyle($("summary")).color, textAlign: "left" }).fillText(`Stage ${stage}`, 0, middle);
      for (const { kind, chunk, micro_batch, begin, end } of timed) {
        const width = x(end) - x(begin);
        Object.assign(pen, { fillStyle: colourOf(kind), globalAlpha: 0.3 + 0.7 / (1 + chunk) }).fillRect(x(begin), stage * pitch, width > 3 ? width - 1 : Math.max(width, 1), pitch - 2);
        Object.assign(pen, { fillStyle: "#10141a", globalAlpha: 1, textAlign: "center" });
        if (pen.measureText(micro_batch + 1).width < width - 2) pen.fillText(micro_batch + 1, x(begin) + width / 2, middle);
      }
    });
  }
  fill($("pipeline-key"), ["forward", "backward", "backward.weights"].map((kind) => make("li", {}, swatch(colourOf(kind)), kind)));
}

// span names the module that holds all of a bucket, or else its two ends.
function span(members) {
  const [first, last] = [members[0].name, members.at(-1).name];
  if (members.length === 1) return first;
  const path = first.split(".");
  while (!members.every(({ name }) => name.startsWith(path.join(".") + ".")) && path.length) path.pop();
  return path.some((part) => /^\d+$/.test(part)) ? path.join(".") : `${first} … ${last}`;
}

function showBuckets() {
  const wanted = $("find-parameter").value;
  const matches = (member) => member.name.includes(wanted);
  const largest = most(stages.flatMap((stage) => stage.routines.flatMap((r) => r.instrs.map((instr) => (instr.members ? instr.bytes : 0)))));
  const bucket = (instr, i) => {
    const segments = instr.members.map((m) => make("i", {
      title: m.name, className: !wanted ? "" : matches(m) ? "found" : "other", style: { flexGrow: m.bytes / instr.bytes * 1000, background: colourOf(instr.op) },
    }));
    const bar = fill(make("span", { className: "segments", style: { width: percent(instr.bytes / largest) } }), segments);
    const details = make("details", { open: wanted !== "", hidden: !instr.members.some(matches) }, make("summary", {},
      make("span", {}, make("span", { className: "soft" }, `${i + 1} `), instr.op),
      make("span", { className: "soft" }, span(instr.members)), make("span", {}, bar),
      make("span", {}, bytes(instr.bytes)), make("span", { className: "soft" }, count(instr.members.length, "parameter"))));
    details.append(memberTable(instr.members.filter(matches)));
    return details;
  };
  const parts = stages.flatMap((stage, s) => stage.routines.flatMap((routine, r) => {
    const buckets = routine.instrs.filter((instr) => instr.members);
    const times = stage.runs.filter((run) => run.routine === r).length;
    const heading = `${stages.length > 1 ? `Stage ${s}, in` : "In"} ${routine.name}${times > 1 && !stage.omitted ? `, ${times} times a step` : ""}`;
    return buckets.some((instr) => instr.members.some(matches)) ? [make("h4", {}, heading), ...buckets.map(bucket)] : [];
  }));
  fill($("bucket-list"), parts.length ? parts : [make("span", { className: "soft" }, wanted ? "No bucket holds such a parameter." : "This step sends no parameter or gradient.")]);
}

// The IR. Only the lines in sight are elements, since a large model has a hundred thousand.

const listing = { pass: 0, lines: [], shown: [] };
const lineHeight = 20;

async function showPass(chosen) {
  listing.pass = chosen;
  [...$("pass-list").children].forEach((button, i) => (button.ariaPressed = i === chosen));
  const source = passes.slice(0, chosen + 1).findLast((pass) => pass.marked);
  let lines = (await unpack(source.marked)).split("\n");
  if (listing.pass !== chosen) return;
  if (source !== passes[chosen]) lines = lines.filter((line) => line[0] !== "-").map((line) => " " + line.slice(1));
  const { name, added, removed } = passes[chosen];
  const remark = chosen > 0 && added + removed === 0 ? ", and no change" : "";
  $("pass-name").replaceChildren(`After ${name} `, make("small", {}, count(passes[chosen].lines, "line") + remark));
  listing.lines = lines;
  filterLines();
}

function filterLines() {
  const [{ lines }, wanted, context] = [listing, $("find-line").value, 3];
  const changed = (line) => line[0] !== " ";
  const folds = $("only-changes").checked && lines.some(changed);
  const keeps = (line, i) => (wanted ? line.includes(wanted) : !folds || lines.slice(Math.max(i - context, 0), i + context + 1).some(changed));
  listing.shown = [];
  let [hidden, heading] = [0, ""];
  lines.forEach((line, i) => {
    if (!keeps(line, i)) {
      hidden++;
    } else {
      if (hidden) listing.shown.push(`⋯ ${count(hidden, "line")}${heading && ", to a place in " + heading}`);
      hidden = 0;
      listing.shown.push(line);
    }
    heading = line.match(/^.((?:func|kernel) \S+)/)?.[1] ?? (line.slice(1) === "}" ? "" : heading);
  });
  if (hidden) listing.shown.push(`⋯ ${count(hidden, "line")}`);
  $("lines").scrollTop = 0;
  drawLines();
}

function drawLines() {
  const first = Math.max(Math.floor($("lines").scrollTop / lineHeight) - 20, 0);
  const classes = { "+": "added", "-": "removed", "⋯": "gap", " ": "" };
  Object.assign($("lines-shown").style, { height: listing.shown.length * lineHeight + "px", paddingTop: first * lineHeight + "px" });
  fill($("lines-shown"), listing.shown.slice(first, first + 80).map((line) => make("div", { className: classes[line[0]] }, ...highlight(line))));
}

async function showPasses() {
  if (!passes.length) {
    $("browser").replaceWith(make("div", { className: "card soft" }, "A compiled folder keeps only its final IR. Plan the model itself to see the passes."));
    return;
  }
  fill($("pass-list"), passes.map(({ name, added, removed, marked }, i) => make("button", { className: marked ? "" : "idle", onclick: () => showPass(i) },
    make("span", {}, name), make("span", { className: "plus" }, added ? `+${added}` : ""), make("span", { className: "minus" }, removed ? `−${removed}` : ""))));
  $("only-changes").onchange = $("find-line").oninput = filterLines;
  $("lines").onscroll = drawLines;
  await showPass(Math.max(passes.findIndex((pass) => pass.name === "loss"), 0));
}

showSummary();
fill($("timeline-key"), [...new Set(lanes.flatMap((lane) => lane.events.map((event) => event.kind)))].map((kind) => make("li", {}, swatch(colourOf(kind)), kind)));
showStage(view.stage);
[$("memory"), $("timeline")].forEach(listen);
$("whole").onclick = () => {
  Object.assign(view, { from: 0, to: step });
  drawCharts();
};
showMesh();
drawSchedules();
for (const redraw of [drawCharts, drawSchedules]) {
  addEventListener("resize", redraw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
}
$("find-parameter").oninput = showBuckets;
showBuckets();
await showPasses();
document.body.dataset.ready = "";
