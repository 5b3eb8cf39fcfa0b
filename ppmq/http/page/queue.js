// Draws the view of one queue, and carries out what an admin asks for there.

const PAYLOAD_CHARACTERS = 2000;
let lists = {}; // This has the messages, the `next` and any error of the commands `peek` and `dead`.
let listsOf = null; // The lists belong to the queue of this id.

const openedId = () => (chosen("topic") === null ? null : queueId(chosen("topic"), chosen("subscriber") ?? ""));
const opened = () => ({ topic: chosen("topic"), subscriber: chosen("subscriber") ?? "" });

async function list(command, earlier = { messages: [], next: "" }) {
  if (!opened().subscriber) return; // No command lists or mends a holding queue.
  const id = openedId();
  let found;
  try {
    const reply = await ask(`queue/${command}`, { ...opened(), after: earlier.next });
    found = { messages: [...earlier.messages, ...reply.messages], next: reply.next };
  } catch (error) {
    found = { ...earlier, error: error.status === 403 ? "To see messages, log in as a user who may act as this subscriber." : error.message };
  }
  if (id !== openedId()) return;
  lists[command] = found;
  draw();
}

actions.list = (command) => list(command, lists[command]);
actions.refresh = () => Promise.all([list("dead"), list("peek"), poll()]);

async function mend(command, query, told) {
  const outcome = byId("outcome");
  try {
    const reply = await ask(`queue/${command}`, { ...opened(), ...query }, { method: "POST", headers: { "X-Ppmq-Page": "1" } });
    [outcome.className, outcome.textContent] = ["", told(reply.count)];
  } catch (error) {
    [outcome.className, outcome.textContent] = ["bad", `Could not ${command}: ${error.message}`];
  }
  actions.refresh();
}

actions.pause = () => mend("pause", {}, () => "Paused. Nothing is delivered until it is resumed.");
actions.resume = () => mend("resume", {}, () => "Resumed.");
actions.redrive = (offset) =>
  mend("redrive", offset ? { offset, epoch: queues.get(openedId()).epoch } : {}, (count) => `Requeued ${counted(count, "dead letter")}.`);

// What is published after the count that the admin was shown is spared.
actions.purge = (dead) => {
  const q = queues.get(openedId()), noun = dead ? "dead letter" : "waiting message";
  if (confirm(`Drop ${counted(dead ? q.dead : q.ready + q.delayed, noun)} of ${q.topic} → ${subscriberName(q)} for good?`)) {
    mend("purge", { dead: Boolean(dead), offset: q.offset, epoch: q.epoch }, (count) => `Dropped ${counted(count, noun)}.`);
  }
};

function messageItem(message, isDead) {
  const { Offset, Payload, Time, Attempt, Due, Reason, Detail } = message, cut = Payload.length - PAYLOAD_CHARACTERS;
  const facts = [
    `published ${ago(Time)}`,
    `key ${message.GivenKey ?? message.Key}`,
    message.RouteKey && `route ${message.RouteKey}`,
    message.Priority && `priority ${message.Priority}`,
    Attempt && (isDead ? counted(Attempt, "attempt") : `attempt ${Attempt} is next`),
    Due && `due ${new Date(Due).toLocaleString()}`,
    message.Encoding,
  ];
  return element("li", { "data-key": String(Offset) },
    element("div", "bar", element("span", "", element("b", "", `#${Offset} `), element("small", "", named(facts.filter(Boolean).join(" · ")))),
      isDead && stats.viewer.admin ? button("Redrive", "redrive", String(Offset)) : ""),
    element("pre", "payload", Payload.slice(0, PAYLOAD_CHARACTERS), cut > 0 ? element("small", "", ` … and ${counted(cut, "character")} more`) : ""),
    Reason ? element("p", "bad", named(Reason)) : "",
    Detail ? element("pre", "detail", Detail) : "");
}

function drawList(id, command, title, note, buttons) {
  const { messages, next, error } = lists[command] ?? { error: "Loading…", messages: [] };
  update(byId(id), [
    element("div", "bar", element("h2", "", `${title} `, element("small", "", note)), ...(stats.viewer.admin ? buttons : [])),
    element("ol", "messages", ...messages.map((message) => messageItem(message, command === "dead"))),
    error || !(messages.length || next) ? element("p", "faint", error ?? "There are none.") : "",
    next ? button("Show more", "list", command, "link") : "",
  ]);
}

function drawQueue() {
  if (listsOf !== openedId()) {
    [lists, listsOf, byId("outcome").textContent] = [{}, openedId(), ""];
    list("dead");
    list("peek");
  }
  const q = queues.get(openedId());
  const pause = q?.subscriber && stats.viewer.admin ? (q.paused ? button("Resume", "resume") : button("Pause", "pause")) : "";
  update(byId("title"), [element("div", "bar",
    element("h2", "", element("a", { href: fragment({ topic: null, subscriber: null }) }, "All queues"), " / ", named(`${opened().topic} → ${subscriberName(opened())}`)),
    button("Refresh", "refresh"), pause)]);
  update(byId("queue-troubles"), Object.values(q?.trouble ?? ["There is no such queue."]).map((text) => element("li", "", named(text))));
  byId("counts").hidden = !q;
  for (const id of ["dead-letters", "waiting"]) byId(id).hidden = !q?.subscriber;
  if (!q) return;
  update(byId("counts"), [
    tile("Ready", whole.format(q.ready), `${whole.format(q.delayed)} delayed, ${perSecond(q.inRate)} in/s`),
    tile("In flight", whole.format(q.in_flight), `with ${counted(q.consumers, "worker")}`),
    tile("Acked", whole.format(q.acked), `${perSecond(q.ackRate)} a second`),
    tile("Failed attempts", whole.format(q.failed), "", { bad: "failing" in q.trouble }),
    tile("Dead letters", whole.format(q.dead), "", { bad: q.dead > 0 }),
    tile("Dropped", whole.format(q.dropped), `${whole.format(q.expired)} expired`, { bad: "dropping" in q.trouble }),
  ]);
  drawList("dead-letters", "dead", "Dead letters", "newest first", q.dead ? [button("Redrive all", "redrive"), button("Purge", "purge", "dead", "bad")] : []);
  drawList("waiting", "peek", "Waiting", "next first", q.ready + q.delayed ? [button("Purge", "purge", "", "bad")] : []);
}
