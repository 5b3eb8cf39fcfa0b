// Polls the daemon, and draws the view that the address names.

const POLL_MS = 2000, SILENCE_MS = 2000, TYPING_MS = 200;
let timer = null, polls = 0;

function drawHeader() {
  const count = stats && troubles().length, text = outage ?? (count ? `${whole.format(count)} to look at` : "all is well"), bad = Boolean(outage || count);
  update(byId("health"), [text]);
  byId("health").classList.toggle("bad", bad);
  document.title = bad ? `ppmq: ${text}` : "ppmq";
  document.body.classList.toggle("stale", outage !== null);
  const user = stats?.viewer.user;
  update(byId("viewer"), [user ? named(`${user} · `) : "",
    element("a", { href: addressOf("login", user ? { not: user } : {}) }, user ? "switch user" : "log in")]);
  if (stats) update(byId("uptime"), [`up ${span(stats.uptime)}, ${counted(stats.topic_count, "topic")}`]);
}

function draw() {
  const isOverview = openedId() === null;
  [byId("overview").hidden, byId("filter").hidden, byId("queue").hidden] = [!isOverview, !isOverview, isOverview];
  if (document.activeElement !== byId("filter")) byId("filter").value = chosen("filter") ?? "";
  if (isOverview) listsOf = null;
  if (stats || outage) drawHeader();
  if (stats) (isOverview ? drawOverview : drawQueue)();
}

function lose(cause) {
  outage = cause;
  draw();
}

async function poll() {
  clearTimeout(timer);
  const own = ++polls, query = { ...(searched() && { search: searched() }), ...(extraRows.mqtt && { sessions: sessionsWanted() }) };
  const silence = setTimeout(() => own === polls && lose("no answer from the daemon"), SILENCE_MS);
  const reply = await ask("stats", query).catch((error) => error);
  clearTimeout(silence);
  if (own !== polls) return; // A later poll has replaced this one.
  timer = setTimeout(poll, POLL_MS);
  if (reply instanceof Error) return lose(reply.status ? reply.message : "no answer from the daemon");
  take(reply);
  draw();
}

byId("filter").addEventListener("input", () => {
  location.replace(fragment({ filter: byId("filter").value }));
  if (stats?.mqtt) {
    clearTimeout(timer);
    timer = setTimeout(poll, TYPING_MS);
  }
});
addEventListener("hashchange", draw);
addEventListener("resize", draw);
draw();
poll();
