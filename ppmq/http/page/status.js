"use strict";
// Whatever comes from the daemon enters the page as a text node, never as markup.

const POLL_MS = 2000, PATIENCE_MS = 10000, KEPT_S = 300, ROWS = 200, TROUBLES = 12, SPARK_POINTS = 30;
const byId = (id) => document.getElementById(id);
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

let stats = null;
let queues = new Map(); // This has each queue's rates and recent backlog, by topic and subscriber.
let history = []; // This has the totals of all queues at each poll.

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const named = (text) => element("bdi", "", text);
const total = (items, field) => items.reduce((sum, item) => sum + item[field], 0);
const perSecond = (rate) => (rate > 0 && rate < 10 ? rate.toFixed(1) : whole.format(rate));

function size(bytes) {
  const step = Math.min(4, Math.floor(Math.log10(Math.max(bytes, 1)) / 3));
  return `${(bytes / 1000 ** step).toFixed(step ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][step]}`;
}

function span(seconds) {
  const s = Math.round(seconds), m = Math.floor(s / 60), h = Math.floor(m / 60);
  if (h >= 24) return `${Math.floor(h / 24)}d ${h % 24}h`;
  return h ? `${h}h ${m % 60}m` : m ? `${m}m ${s % 60}s` : `${s}s`;
}

function take(next) {
  // A shorter uptime means that the daemon has restarted.
  if (stats && next.uptime <= stats.uptime) [stats, queues, history] = [null, new Map(), []];
  const elapsed = stats && next.uptime - stats.uptime, before = queues;
  queues = new Map();
  for (const [topic, { subscribers }] of Object.entries(next.topics)) {
    for (const [subscriber, counts] of Object.entries(subscribers)) {
      const id = JSON.stringify([topic, subscriber]), old = before.get(id);
      const rate = (field) => (old ? Math.max(0, counts[field] - old[field]) / elapsed : 0);
      const backlog = counts.ready + counts.in_flight + counts.delayed;
      queues.set(id, {
        ...counts, id, topic, backlog, subscriber: subscriber || "(none yet)",
        inRate: rate("enqueued"), ackRate: rate("acked"),
        recent: [...(old?.recent ?? []), backlog].slice(-SPARK_POINTS),
      });
    }
  }
  const all = [...queues.values()], fields = ["backlog", "in_flight", ...(stats ? ["inRate", "ackRate"] : [])];
  history.push({ at: next.uptime, ...Object.fromEntries(fields.map((field) => [field, total(all, field)])) });
  history = history.filter((point) => point.at >= next.uptime - KEPT_S);
  stats = next;
}

function drawTroubles(all) {
  const found = [
    ...Object.values(stats.trouble).map((text) => ["daemon", text]),
    ...Object.entries(stats.topics).flatMap(([name, topic]) => topic.trouble.map((text) => [name, text])),
    ...all.map((q) => [`${q.topic} → ${q.subscriber}`, Object.values(q.trouble).join("; ")]).filter(([, text]) => text),
  ];
  const items = found.slice(0, TROUBLES).map(([where, text]) => element("li", "", element("b", "", named(where)), named(text)));
  if (found.length > TROUBLES) items.push(element("li", "faint", `and ${whole.format(found.length - TROUBLES)} more`));
  byId("troubles").replaceChildren(...items);
  setHealth(found.length ? `${found.length} to look at` : "all is well", found.length > 0);
}

function setHealth(text, bad) {
  if (byId("health").textContent !== text) byId("health").textContent = text;
  byId("health").classList.toggle("bad", bad);
  document.title = bad ? `ppmq: ${text}` : "ppmq";
}

function tile(label, value, note, { share = null, bad = false } = {}) {
  const made = element("div", bad ? "tile bad" : "tile", element("small", "", label), element("b", "", value), element("small", "", note));
  if (share !== null) {
    const bar = element("div");
    bar.style.width = `${Math.min(100, 100 * share)}%`;
    made.append(element("div", "gauge", bar));
  }
  return made;
}

function drawTiles(all) {
  const { disk, buffers, trouble } = stats, dead = total(all, "dead");
  const room = disk.max_bytes ?? (disk.free_bytes === null ? null : disk.bytes + disk.free_bytes);
  const diskNote = disk.max_bytes ? `of ${size(disk.max_bytes)}` : room === null ? "" : `${size(disk.free_bytes)} free`;
  byId("tiles").replaceChildren(
    tile("Backlog", whole.format(total(all, "backlog")), `${whole.format(total(all, "delayed"))} delayed`),
    tile("Dead letters", whole.format(dead), `in ${all.filter((q) => q.dead).length} of ${all.length} queues`, { bad: dead > 0 }),
    tile("Disk", size(disk.bytes), diskNote, { share: room ? disk.bytes / room : null, bad: disk.full || "disk_low" in trouble }),
    tile("Memory", size(stats.memory_bytes), `buffers ${size(buffers.bytes)} of ${size(buffers.max_bytes)}`,
      { share: buffers.bytes / buffers.max_bytes, bad: "buffers" in trouble }),
    tile("Connections", whole.format(stats.connections), `of ${whole.format(stats.max_connections)}`,
      { share: stats.connections / stats.max_connections, bad: "connections" in trouble }),
  );
}

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return unit * [2, 4, 6, 8, 10].find((factor) => factor * unit >= value);
}

function drawChart(id, series, format) {
  const svg = byId(id).querySelector("svg"), { width, height } = svg.getBoundingClientRect();
  const [left, right, top, bottom] = [38, width - 2, 7, height - 18];
  const points = history.filter((point) => series[0][0] in point);
  const highest = roundedUp(Math.max(0, ...points.flatMap((point) => series.map(([field]) => point[field]))));
  const shown = Math.max(30, stats.uptime - (points[0]?.at ?? stats.uptime));
  const x = (at) => right - ((stats.uptime - at) / shown) * (right - left);
  const y = (value) => bottom - (value / highest) * (bottom - top);
  svg.replaceChildren(
    ...[0, highest / 2, highest].flatMap((value) => [
      shape("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
      shape("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, short.format(value)),
    ]),
    shape("text", { x: left, y: height - 2 }, `${span(shown)} ago`),
    shape("text", { x: right, y: height - 2, "text-anchor": "end" }, "now"),
    ...(points.length ? series : []).map(([field], index) => {
      const line = points.map((point) => `${x(point.at)},${y(point[field])}`).join(" ");
      const area = `${x(points[0].at)},${bottom} ${line} ${right},${bottom}`;
      return shape("g", { class: `series${index}` }, shape("polygon", { points: area }), shape("polyline", { points: line }));
    }),
  );
  byId(id).querySelector(".legend").replaceChildren(
    ...series.map(([field, label], index) => element("span", `series${index}`, `${label} ${format(points.at(-1)?.[field] ?? 0)}`)),
  );
}

function sparkline(values) {
  const highest = Math.max(1, ...values), step = 90 / Math.max(values.length - 1, 1);
  const points = values.map((value, index) => `${index * step},${18 - (16 * value) / highest}`).join(" ");
  return shape("svg", { class: "series0", viewBox: "0 0 90 20", "aria-hidden": "true" }, shape("polyline", { points }));
}

// A head that starts with # marks a column of numbers.
function drawTable(id, heads, items, cellsOf, omitted = 0) {
  const kind = (index) => (heads[index].startsWith("#") ? "number" : "");
  const cell = (value, index) =>
    element("td", `${kind(index)} ${value === 0 || value === "0" ? "zero" : ""}`, typeof value === "number" ? whole.format(value) : value);
  const head = element("tr", "", ...heads.map((text, index) => element("th", kind(index), text.replace("#", ""))));
  const rows = items.slice(0, ROWS).map((item) => element("tr", "", ...cellsOf(item).map(cell)));
  const more = omitted + items.length - rows.length;
  byId(id).hidden = !items.length;
  byId(id).lastElementChild.replaceChildren(
    element("table", "", element("thead", "", head), element("tbody", "", ...rows)),
    more > 0 ? element("small", "", `and ${whole.format(more)} more`) : "",
  );
}

const badges = (words) => element("span", "", ...words.map((word) => element("span", "badge bad", word.replace("_", " "))));

function drawTables(all) {
  const wanted = byId("filter").value.toLowerCase();
  const fits = (...names) => names.some((name) => name.toLowerCase().includes(wanted));
  const troubled = (q) => Object.keys(q.trouble).length > 0;
  const shown = all.filter((q) => fits(q.topic, q.subscriber)).sort((a, b) => troubled(b) - troubled(a) || (a.id < b.id ? -1 : 1));
  drawTable("queues",
    ["Topic", "Subscriber", "#Ready", "#In flight", "#Delayed", "#Dead", "#Oldest", "#In/s", "#Acks/s", "#Workers", "Backlog", ""], shown,
    (q) => [named(q.topic), named(q.subscriber), q.ready, q.in_flight, q.delayed, q.dead, q.oldest === null ? "–" : span(q.oldest),
      perSecond(q.inRate), perSecond(q.ackRate), q.consumers, sparkline(q.recent), badges(Object.keys(q.trouble))]);
  drawTable("dead", ["Topic", "Subscriber", "Reason", "#Count"],
    shown.flatMap((q) => Object.entries(q.dead_reasons).map(([reason, count]) => [q.topic, q.subscriber, reason, count])),
    (row) => [...row.slice(0, 3).map(named), row[3]]);
  const cursors = Object.entries(stats.topics)
    .flatMap(([topic, { cursors }]) => Object.entries(cursors).map(([name, cursor]) => ({ ...cursor, name, topic })))
    .filter((c) => fits(c.name, c.topic));
  const ago = (time) => (time ? `${span(Math.max(0, Date.now() - Date.parse(time)) / 1000)} ago` : "–");
  drawTable("pipelines", ["Name", "State", "#Lag", "#Last batch", "#Read", "#Written", "#Malformed", "#Late", "Last error"],
    [...new Map(cursors.filter((c) => c.health).map((c) => [c.name, c.health]))],
    ([name, h]) => [named(name), ["failed", "down"].includes(h.state) ? badges([h.state]) : h.state,
      total(cursors.filter((c) => c.health && c.name === name), "lag"), ago(h.last_batch), h.read, h.written, h.malformed, h.late,
      named(ago(h.error_time) + (h.error ? `: ${h.error}` : ""))]);
  drawTable("cursors", ["Name", "Kind", "Topic", "#Lag", ""], cursors,
    (c) => [named(c.name), c.pipeline ? "pipeline" : "cursor", named(c.topic), c.lag, badges(["orphaned", "lost"].filter((word) => c[word]))]);
  const clients = Object.entries(stats.mqtt?.clients ?? {}).map(([id, client]) => ({ ...client, id }));
  drawTable("mqtt", ["Client", "User", "State", "#Waiting", "#In flight", "#Dropped"], clients.filter((c) => fits(c.id, c.user)),
    (c) => [named(c.id), named(c.user), c.connected ? "connected" : "away", c.ready + c.delayed, c.in_flight, c.dropped],
    (stats.mqtt?.sessions ?? 0) - clients.length);
}

function draw() {
  if (!stats) return;
  const all = [...queues.values()];
  byId("uptime").textContent = `up ${span(stats.uptime)}, topics: ${whole.format(stats.topic_count)}`;
  drawTiles(all);
  drawChart("backlog", [["backlog", "queued"], ["in_flight", "in flight"]], whole.format);
  drawChart("rate", [["inRate", "in"], ["ackRate", "acked"]], perSecond);
  drawTables(all);
}

async function poll() {
  try {
    // The address is absolute, since fetch refuses a relative one if the page's own has credentials.
    const address = new URL("stats", location.origin + location.pathname);
    const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (!response.ok) throw new Error((await response.text()).slice(0, 200));
    take(await response.json());
    document.querySelector("main").classList.remove("stale");
    drawTroubles([...queues.values()]);
    draw();
  } catch (error) {
    document.querySelector("main").classList.add("stale");
    setHealth(`no answer from the daemon: ${error.message}`, true);
  }
  setTimeout(poll, POLL_MS);
}

byId("filter").addEventListener("input", draw);
addEventListener("resize", draw);
poll();
