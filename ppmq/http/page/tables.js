// Draws tables that can be sorted and lengthened. On a narrow screen, the style sheet makes each row a card.

const ROWS = 50, MORE_ROWS = 500;
const extraRows = {}; // The viewer has asked for this many more rows, by the id of the list.

// A column has a head, the value that it sorts by, and what a cell shows if that is not the value.
const textColumn = (head, value, cell = (item) => named(value(item))) => ({ head, value, cell, kind: "text" });
const numberColumn = (head, value, cell = (item) => whole.format(value(item))) => ({ head, value, cell, kind: "number" });

const moreButton = (id, count) => (count > 0 ? button(`and ${whole.format(count)} more`, "more", id, "link") : "");

actions.more = (id) => {
  extraRows[id] = (extraRows[id] ?? 0) + MORE_ROWS;
  draw();
  if (id === "mqtt") poll();
};

// A head's first click sorts by it, the second reverses that, and the third brings back the worst first.
actions.sort = (argument) => {
  const [id, head] = JSON.parse(argument), now = chosen(id);
  location.replace(fragment({ [id]: now === head ? `-${head}` : now === `-${head}` ? null : head }));
};

// Each item has an `id`, and they come with the worst first. `unlisted` counts those that the daemon has left out.
function drawTable(id, columns, items, unlisted = 0) {
  const order = chosen(id) ?? "", sorted = columns.find(({ head }) => head === order.replace(/^-/, ""));
  const sign = order.startsWith("-") === (sorted?.kind === "number") ? 1 : -1;
  const compare = (a, b) => (sorted.kind === "number" ? a - b : a.localeCompare(b, "en", { numeric: true }));
  const listed = sorted ? [...items].sort((a, b) => sign * compare(sorted.value(a), sorted.value(b))) : items;
  const heads = columns.map((column) => element("th",
    { class: column.kind, "aria-sort": column === sorted && (sign > 0 ? "ascending" : "descending") },
    button(column.head, "sort", JSON.stringify([id, column.head]), "link")));
  const rows = listed.slice(0, ROWS + (extraRows[id] ?? 0)).map((item) => element("tr", { "data-key": item.id },
    ...columns.map(({ head, kind, value, cell }) => element("td", { class: `${kind} ${value(item) ? "" : "zero"}`, "data-head": head }, cell(item)))));
  byId(id).hidden = !items.length;
  update(byId(id).lastElementChild, [
    element("table", "", element("thead", "", element("tr", "", ...heads)), element("tbody", "", ...rows)),
    moreButton(id, unlisted + items.length - rows.length),
  ]);
  return items.length;
}
