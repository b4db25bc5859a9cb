// Follows Airflow's theme, draws the charts, and keeps unsent notes. All else works without a script.
"use strict";

const assets = new URL(".", document.currentScript.src);
const airflow = window.frameElement?.ownerDocument.documentElement;

function followTheme() {
  if (airflow) {
    document.documentElement.style.colorScheme = airflow.classList.contains("dark") ? "dark" : "light";
  }
}

// Plotly cannot read a CSS variable, so an element is asked what it comes to.
function colour(variable) {
  const probe = document.body.appendChild(document.createElement("i"));
  probe.style.color = `var(${variable})`;
  const value = getComputedStyle(probe).color;
  probe.remove();
  return value;
}

function draw(chart) {
  const { data, layout } = JSON.parse(chart.dataset.figure, (key, value) =>
    key.endsWith("color") && value.startsWith?.("--") ? colour(value) : value,
  );
  const rule = colour("--rule");
  const axis = { gridcolor: rule, linecolor: rule, zerolinecolor: rule, automargin: true, title: { standoff: 10 } };
  const font = { family: getComputedStyle(chart).fontFamily, size: 12, color: colour("--muted") };
  layout.template = {
    layout: {
      font,
      xaxis: axis,
      yaxis: { ...axis, exponentformat: "none", separatethousands: true },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      margin: { t: 22, r: 16, b: 30, l: 50 },
      hovermode: "closest",
      legend: { orientation: "h", traceorder: "normal", x: 0, y: 1.06, yanchor: "bottom" },
      hoverlabel: { align: "left", bgcolor: colour("--card"), bordercolor: rule, font: { color: colour("--text") } },
    },
  };
  return Plotly.react(chart, data, layout, { displayModeBar: false, responsive: true });
}

async function start(chart) {
  await draw(chart);
  chart.on("plotly_click", ({ points: [{ customdata: result }] }) => {
    if (result) location.assign(`${chart.dataset.root}results/${encodeURIComponent(result)}`);
  });
}

function redraw() {
  followTheme();
  if (window.Plotly) document.querySelectorAll(".chart").forEach(draw);
}

// What is typed into a form outlives an expired login, for as long as the tab does.
function keepDraft(form) {
  const fields = form.querySelectorAll("input, textarea");
  const saved = JSON.parse(sessionStorage.getItem(form.dataset.draft)) ?? {};
  for (const field of fields) field.value = saved[field.name] ?? field.value;
  form.oninput = () => sessionStorage.setItem(form.dataset.draft, JSON.stringify(Object.fromEntries(new FormData(form))));
}

// After Back, a browser fills in the filters of the page that was left, over this one's table.
addEventListener("pageshow", () => document.querySelectorAll("form:not([method])").forEach((form) => form.reset()));

followTheme();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
if (airflow) new MutationObserver(redraw).observe(airflow, { attributeFilter: ["class"] });

document.addEventListener("DOMContentLoaded", () => {
  document.querySelectorAll("form[data-draft]").forEach(keepDraft);
  const charts = document.querySelectorAll(".chart");
  if (!charts.length) return;
  const library = document.createElement("script"); // several megabytes, so only where it is needed
  library.src = new URL("plotly.min.js", assets);
  library.onload = () => charts.forEach(start);
  library.onerror = () => charts.forEach((chart) => (chart.textContent = "The chart library did not load."));
  document.head.append(library);
});
