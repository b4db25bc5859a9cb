// Filters and sorts the site's tables. Without a script, every table is there to be read.
"use strict";

const form = document.querySelector("form.filters");
const tests = [...document.querySelectorAll("section.test")];
const { test, q, order, size, environment } = form.elements;

function sort(table) {
  const body = table.tBodies[0];
  const name = order.value.replace(/^in:/, "");
  const sign = table.dataset.better === "higher" ? -1 : 1;
  const keyOf = (row) => {
    if (order.value === "size") return parseFloat(row.dataset.size);
    const cell = [...row.cells].find((one) => order.value.startsWith("in:") && one.dataset.name === name);
    return sign * parseFloat(cell?.dataset.value);
  };
  const rows = [...body.rows].map((row) => [keyOf(row), row]);
  rows.sort(([a, x], [b, y]) => isNaN(a) - isNaN(b) || a - b || x.dataset.model.localeCompare(y.dataset.model));
  body.append(...rows.map(([, row]) => row));
  for (const heading of table.tHead.rows[0].cells) {
    heading.ariaSort = order.value === `in:${heading.dataset.name}` ? "other" : null;
  }
}

function filter(section) {
  const words = q.value.toLowerCase().split(/\s+/);
  const table = section.querySelector("table.cards");
  const shown = new Set();
  for (const row of table.tBodies[0].rows) {
    const matches = words.every((word) => row.dataset.model.toLowerCase().includes(word));
    if (matches && (!size?.value || parseFloat(row.dataset.size) <= size.valueAsNumber)) shown.add(row.dataset.model);
  }
  for (const row of section.querySelectorAll("tr[data-model]")) row.hidden = !shown.has(row.dataset.model);
  const wanted = environment.value.toLowerCase().split(/[\s,]+/).filter(Boolean);
  [...table.tHead.rows[0].cells].slice(1).forEach((heading, index) => {
    const hidden = wanted.length > 0 && !wanted.some((word) => heading.dataset.name.toLowerCase().includes(word));
    for (const row of table.rows) row.cells[index + 1].hidden = hidden;
  });
  section.querySelector(".empty").hidden = shown.size > 0;
}

function show() {
  for (const section of tests) section.hidden = section.id !== test.value;
  const section = tests.find((one) => !one.hidden);
  filter(section);
  sort(section.querySelector("table.cards"));
}

for (const label of document.querySelectorAll("table.cards thead th[data-name] b")) {
  const button = Object.assign(document.createElement("button"), { type: "button", title: "Sort by this column" });
  button.append(...label.childNodes);
  label.append(button);
  button.onclick = () => {
    order.value = `in:${label.parentElement.dataset.name}`;
    show();
  };
}
if (tests.some((one) => `#${one.id}` === location.hash)) test.value = location.hash.slice(1);
test.onchange = () => history.replaceState(null, "", `#${test.value}`);
form.oninput = show;
form.onsubmit = (event) => event.preventDefault();
form.hidden = false;
show();
