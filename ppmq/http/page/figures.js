// Asks the daemon, and keeps what it has said. The address's fragment keeps what the viewer has chosen.

const PATIENCE_MS = 10000, KEPT_S = 300, SPARK_POINTS = 30;
const HARMLESS = ["dead", "no_worker", "orphaned", "paused"]; // With these troubles, nothing is being lost or stuck in a worker.

let stats = null;
let queues = new Map(); // This has each queue's counts, rates and recent backlog, by `queueId`.
let runs = []; // Each run has the totals of consecutive polls. An outage or a restart begins a new one.
let outage = null; // While the daemon does not answer, this says why.

const total = (items, field) => items.reduce((sum, item) => sum + item[field], 0);
const queueId = (topic, subscriber) => JSON.stringify([topic, subscriber]);
const nowS = () => performance.now() / 1000;

const chosen = (name) => new URLSearchParams(location.hash.slice(1)).get(name);
function fragment(changes) {
  const choices = { ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))), ...changes };
  return `#${new URLSearchParams(Object.entries(choices).filter(([, value]) => value))}`;
}
const searched = () => (chosen("filter") ?? "").trim().toLowerCase();

// The address is absolute, since fetch refuses a relative one if the page's own has credentials.
const addressOf = (path, query) => `${new URL(path, location.origin + location.pathname)}?${new URLSearchParams(query)}`.replace(/\?$/, "");

async function ask(path, query, options = { signal: AbortSignal.timeout(PATIENCE_MS) }) {
  const response = await fetch(addressOf(path, query), options);
  if (!response.ok) throw Object.assign(new Error((await response.text()).slice(0, 300).trim()), { status: response.status });
  return response.json();
}

// A queue is worse the more it holds, and by far if it loses messages or its workers do not get on.
function badness(counts, backlog) {
  const codes = Object.keys(counts.trouble);
  return (backlog + counts.dead + 1) * (codes.some((code) => !HARMLESS.includes(code)) ? 1e6 : codes.length ? 10 : 1);
}

function take(next) {
  // A shorter uptime means that the daemon has restarted.
  const elapsed = stats && !outage && next.uptime > stats.uptime ? next.uptime - stats.uptime : null, before = queues;
  queues = new Map();
  for (const [topic, { subscribers, epoch, offset }] of Object.entries(next.topics)) {
    for (const [subscriber, counts] of Object.entries(subscribers)) {
      const id = queueId(topic, subscriber), old = before.get(id);
      const rate = (field) => (elapsed ? Math.max(0, counts[field] - (old?.[field] ?? 0)) / elapsed : null);
      const backlog = counts.ready + counts.in_flight + counts.delayed;
      queues.set(id, {
        ...counts, id, topic, subscriber, epoch, offset, backlog, badness: badness(counts, backlog),
        inRate: rate("enqueued"), ackRate: rate("acked"),
        recent: [...((elapsed && old?.recent) || []), backlog].slice(-SPARK_POINTS),
      });
    }
  }
  const all = [...queues.values()], fields = ["backlog", "in_flight", ...(elapsed ? ["inRate", "ackRate"] : [])];
  if (!elapsed) runs.push([]);
  runs.at(-1).push({ at: nowS(), ...Object.fromEntries(fields.map((field) => [field, total(all, field)])) });
  runs = runs.map((run) => run.filter((point) => point.at >= nowS() - KEPT_S)).filter((run) => run.length);
  [stats, outage] = [next, null];
}
