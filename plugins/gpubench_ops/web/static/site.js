// Filters and sorts the site's tables. Without a script, every table is there to be read.
// The address holds the filters, so that Back, a reload and a shared link all show the same.
"use strict";

const form = document.querySelector("form.filters");
const tests = [...document.querySelectorAll("section.test")];
const { test, q, order, size, environment } = form.elements;
const fixedOrders = [...order.options];
const byName = new Intl.Collator("en", { numeric: true }).compare;

function sort(table) {
  const body = table.tBodies[0];
  const sign = table.dataset.better === "higher" ? -1 : 1;
  const keyOf = (row) => {
    if (order.value === "size") return parseFloat(row.dataset.size);
    return sign * parseFloat([...row.cells].find((one) => order.value === `in:${one.dataset.name}`)?.dataset.value);
  };
  const rows = [...body.rows].map((row) => [keyOf(row), row]);
  rows.sort(([a, x], [b, y]) => isNaN(a) - isNaN(b) || a - b || byName(x.dataset.model, y.dataset.model));
  body.append(...rows.map(([, row]) => row));
  for (const heading of table.tHead.rows[0].cells) {
    heading.ariaSort = order.value === `in:${heading.dataset.name}` ? "other" : null;
  }
}

function filter(period) {
  const words = q.value.toLowerCase().split(/[\s*]+/);
  const wanted = environment.value.toLowerCase().split(/[\s,]+/).filter(Boolean);
  const table = period.querySelector("table.ranking");
  [...table.tHead.rows[0].cells].slice(1).forEach((heading, index) => {
    const hidden = wanted.length > 0 && !wanted.some((word) => heading.dataset.name.toLowerCase().includes(word));
    for (const row of table.rows) row.cells[index + 1].hidden = hidden;
  });
  table.classList.toggle("narrowed", wanted.length > 0);
  const shown = new Set();
  for (const row of table.tBodies[0].rows) {
    const matches = words.every((word) => row.dataset.model.toLowerCase().includes(word));
    const fits = !size?.value || parseFloat(row.dataset.size) <= size.valueAsNumber;
    if (matches && fits && row.querySelector("td:not(.none, [hidden])")) shown.add(row.dataset.model);
  }
  for (const row of period.querySelectorAll("tr[data-model]")) row.hidden = !shown.has(row.dataset.model);
  period.hidden = shown.size === 0;
  sort(table);
}

function show(wantedOrder) {
  for (const section of tests) section.hidden = section.id !== test.value;
  const section = tests.find((one) => !one.hidden);
  const names = new Set([...section.querySelectorAll("th[data-name]")].map((one) => one.dataset.name));
  order.replaceChildren(...fixedOrders, ...[...names].map((name) => new Option(`best in ${name}`, `in:${name}`)));
  order.value = wantedOrder;
  order.value ||= "name";
  section.querySelectorAll(".period").forEach(filter);
  section.querySelector(".empty").hidden = Boolean(section.querySelector(".period:not([hidden])"));
}

function change(wantedOrder) {
  show(wantedOrder);
  const filled = [...new FormData(form)].filter(([, value]) => value);
  history.replaceState(null, "", `#${new URLSearchParams(filled)}`);
}

function followAddress() {
  const asked = new URLSearchParams(location.hash.slice(1));
  for (const field of form.elements) field.value = asked.get(field.name) ?? "";
  test.value ||= tests[0].id;
  show(asked.get("order"));
}

for (const label of document.querySelectorAll("table.ranking thead th[data-name] b")) {
  const button = Object.assign(document.createElement("button"), { type: "button", title: "Sort by this column" });
  button.append(...label.childNodes);
  label.append(button);
  button.onclick = () => change(`in:${label.parentElement.dataset.name}`);
}
form.oninput = () => change(order.value);
form.onsubmit = (event) => event.preventDefault();
form.hidden = false;
onpageshow = followAddress;
onhashchange = () => (location.hash === "#main" ? change(order.value) : followAddress());
followAddress();
