// Draws the view of the whole daemon.

const TROUBLES = 6, SESSIONS = 100, MOST_SESSIONS = 1000;

const subscriberName = (q) => q.subscriber || "(none yet)";
const queueLink = (q, text) => element("a", { href: fragment({ topic: q.topic, subscriber: q.subscriber }) }, named(text));
const fits = (...names) => names.some((name) => name.toLowerCase().includes(searched()));
const worstFirst = () => [...queues.values()].sort((a, b) => b.badness - a.badness || (a.id < b.id ? -1 : 1));
const sessionsWanted = () => Math.min(MOST_SESSIONS, SESSIONS + (extraRows.mqtt ?? 0));

function troubles() {
  return [
    ...Object.values(stats.trouble).map((text) => ({ names: ["daemon"], text })),
    ...Object.entries(stats.topics).flatMap(([name, topic]) => topic.trouble.map((text) => ({ names: [name], text }))),
    ...worstFirst().map((q) => ({ q, names: [q.topic, subscriberName(q)], text: Object.values(q.trouble).join("; ") })).filter(({ text }) => text),
  ];
}

function drawTroubles() {
  const found = troubles().filter(({ names }) => fits(...names)), shown = found.slice(0, TROUBLES + (extraRows.troubles ?? 0));
  update(byId("troubles"), [
    ...shown.map(({ q, names, text }) => element("li", { "data-key": q?.id ?? names + text },
      element("b", "", q ? queueLink(q, names.join(" → ")) : named(names[0])), " ", named(text))),
    found.length > shown.length ? element("li", { "data-key": "more" }, moreButton("troubles", found.length - shown.length)) : "",
  ]);
}

function drawTiles() {
  const all = [...queues.values()], { disk, buffers, trouble } = stats, dead = total(all, "dead");
  const room = disk.max_bytes ?? (disk.free_bytes === null ? null : disk.bytes + disk.free_bytes);
  const diskNote = disk.max_bytes ? `of ${size(disk.max_bytes)}` : room === null ? "" : `${size(disk.free_bytes)} free`;
  update(byId("tiles"), [
    tile("Backlog", whole.format(total(all, "backlog")), `${whole.format(total(all, "delayed"))} delayed`),
    tile("Dead letters", whole.format(dead), `in ${all.filter((q) => q.dead).length} of ${counted(all.length, "queue")}`, { bad: dead > 0 }),
    tile("Disk", size(disk.bytes), diskNote, { share: room ? disk.bytes / room : null, bad: disk.full || "disk_low" in trouble }),
    tile("Memory", size(stats.memory_bytes), `buffers ${size(buffers.bytes)} of ${size(buffers.max_bytes)}`,
      { share: buffers.bytes / buffers.max_bytes, bad: "buffers" in trouble }),
    tile("Connections", whole.format(stats.connections), `of ${whole.format(stats.max_connections)}`,
      { share: stats.connections / stats.max_connections, bad: "connections" in trouble }),
  ]);
}

const field = (name) => (item) => item[name];
const QUEUE_NAMES = [
  textColumn("Topic", field("topic"), (q) => queueLink(q, q.topic)),
  textColumn("Subscriber", subscriberName, (q) => queueLink(q, subscriberName(q))),
];

function drawQueues(shown) {
  return drawTable("queues", [
    ...QUEUE_NAMES,
    numberColumn("Ready", field("ready")),
    numberColumn("In flight", field("in_flight")),
    numberColumn("Delayed", field("delayed")),
    numberColumn("Dead", field("dead")),
    numberColumn("Failed", field("failed")),
    numberColumn("Dropped", field("dropped")),
    numberColumn("Oldest", field("oldest"), (q) => (q.oldest === null ? "–" : span(q.oldest))),
    numberColumn("In/s", field("inRate"), (q) => perSecond(q.inRate)),
    numberColumn("Acks/s", field("ackRate"), (q) => perSecond(q.ackRate)),
    numberColumn("Workers", field("consumers")),
    numberColumn("Backlog", field("backlog"), (q) => sparkline(q.recent)),
    textColumn("Trouble", (q) => Object.keys(q.trouble).join(), (q) => badges(Object.keys(q.trouble))),
  ], shown);
}

function drawReasons(shown) {
  const reasons = shown.flatMap((q) => Object.entries(q.dead_reasons).map(([reason, count]) => ({ ...q, id: q.id + reason, reason, count })));
  drawTable("dead", [...QUEUE_NAMES, textColumn("Reason", field("reason")), numberColumn("Count", field("count"))], reasons);
}

function drawCursors() {
  const all = Object.entries(stats.topics)
    .flatMap(([topic, { cursors }]) => Object.entries(cursors).map(([name, cursor]) => ({ ...cursor, id: queueId(topic, name), name, topic })))
    .sort((a, b) => b.lag - a.lag);
  const shown = all.filter((c) => fits(c.name, c.topic)), flags = (c) => ["orphaned", "lost"].filter((word) => c[word]);
  const isBad = (p) => ["failed", "down"].includes(p.state);
  const pipelines = [...new Map(shown.filter((c) => c.health).map((c) => [c.name, c.health]))]
    .map(([id, health]) => ({ ...health, id, lag: total(all.filter((c) => c.health && c.name === id), "lag") }))
    .sort((a, b) => isBad(b) - isBad(a));
  drawTable("pipelines", [
    textColumn("Name", field("id")),
    textColumn("State", field("state"), (p) => (isBad(p) ? badges([p.state]) : p.state)),
    numberColumn("Lag", field("lag")),
    numberColumn("Last batch", (p) => Date.parse(p.last_batch) || 0, (p) => ago(p.last_batch)),
    numberColumn("Read", field("read")),
    numberColumn("Written", field("written")),
    numberColumn("Malformed", field("malformed")),
    numberColumn("Late", field("late")),
    textColumn("Last error", (p) => ago(p.error_time) + (p.error ? `: ${p.error}` : "")),
  ], pipelines);
  return drawTable("cursors", [
    textColumn("Name", field("name")),
    textColumn("Kind", (c) => (c.pipeline ? "pipeline" : "cursor")),
    textColumn("Topic", field("topic")),
    numberColumn("Lag", field("lag")),
    textColumn("Trouble", (c) => flags(c).join(), (c) => badges(flags(c))),
  ], shown);
}

function drawSchedules() {
  const listed = Object.entries(stats.schedules).map(([id, schedule]) => ({ ...schedule, id })), unlisted = stats.schedule_count - listed.length;
  const ahead = (time) => (time ? `in ${span(Math.max(0, Date.parse(time) - Date.now()) / 1000)}` : "–");
  update(byId("schedules").firstElementChild, ["Schedules ",
    element("small", "", unlisted > 0 ? `the first ${whole.format(listed.length)}; ppmq status TOPIC finds the other ${whole.format(unlisted)}` : "")]);
  return drawTable("schedules", [
    textColumn("Name", field("id")),
    textColumn("Cron", field("cron")),
    textColumn("Time zone", field("time_zone")),
    textColumn("Topic", field("topic")),
    numberColumn("Last tick", (s) => Date.parse(s.last) || 0, (s) => ago(s.last)),
    numberColumn("Next tick", (s) => Date.parse(s.next) || 0, (s) => ahead(s.next)),
    textColumn("Trouble", (s) => s.trouble ?? ""),
  ], listed.filter((s) => fits(s.id, s.topic)).sort((a, b) => Boolean(b.trouble) - Boolean(a.trouble) || (a.id < b.id ? -1 : 1)));
}

// The daemon lists only the fullest sessions, so it is given the filter too.
function drawSessions() {
  const listed = Object.entries(stats.mqtt?.clients ?? {}).map(([id, client]) => ({ ...client, id, waiting: client.ready + client.delayed }));
  const unlisted = (stats.mqtt?.found ?? 0) - listed.length, isAll = listed.length >= MOST_SESSIONS;
  update(byId("mqtt").firstElementChild, ["MQTT sessions ",
    element("small", "", isAll && unlisted ? `the ${whole.format(listed.length)} fullest; the filter finds the other ${whole.format(unlisted)}` : "")]);
  return drawTable("mqtt", [
    textColumn("Client", field("id")),
    textColumn("User", field("user")),
    textColumn("State", (c) => (c.connected ? "connected" : "away")),
    numberColumn("Waiting", field("waiting")),
    numberColumn("In flight", field("in_flight")),
    numberColumn("Dropped", field("dropped")),
  ], listed.filter((c) => fits(c.id, c.user)).sort((a, b) => b.waiting - a.waiting), isAll ? 0 : unlisted);
}

function drawOverview() {
  // The result of a search must be the first thing on a small screen.
  for (const id of ["tiles", "charts"]) byId(id).hidden = searched() !== "";
  byId("overview").classList.toggle("filtered", searched() !== "");
  drawTroubles();
  drawTiles();
  drawChart("backlog", [["backlog", "queued"], ["in_flight", "in flight"]], whole.format);
  drawChart("rate", [["inRate", "in"], ["ackRate", "acked"]], perSecond);
  const shown = worstFirst().filter((q) => fits(q.topic, q.subscriber));
  drawReasons(shown);
  const count = drawQueues(shown) + drawCursors() + drawSchedules() + drawSessions();
  byId("nothing").hidden = count > 0;
  update(byId("nothing"), [searched() ? `No queue, cursor, schedule or session matches “${chosen("filter").trim()}”.` : "There are no queues yet."]);
}
