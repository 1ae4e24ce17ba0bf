// Adds tabs, sorting and filtering. Without it the page shows everything, one part under another.
"use strict";

function showPart() {
  const links = [...document.querySelectorAll("nav a")];
  const current = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === current ? "page" : null;
    document.querySelector(link.hash).hidden = link !== current;
  }
}

// Figures start with the largest and text with A. What is unknown comes last either way.
function sortBy(header) {
  const isFigure = header.classList.contains("figure");
  const descending = header.ariaSort ? header.ariaSort === "ascending" : isFigure;
  for (const other of header.parentElement.cells) other.ariaSort = null;
  header.ariaSort = descending ? "descending" : "ascending";

  const body = header.closest("table").tBodies[0];
  const rows = [...body.rows].map((row) => {
    const cell = row.cells[header.cellIndex];
    return { row, key: isFigure ? cell.dataset.value : cell.textContent };
  });
  const compare = isFigure ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
  const known = rows.filter(({ key }) => key !== undefined);
  known.sort((a, b) => (descending ? compare(b.key, a.key) : compare(a.key, b.key)));
  const unknown = rows.filter(({ key }) => key === undefined);
  body.append(...[...known, ...unknown].map(({ row }) => row));
}

// Keeps the rows whose text, whole names included, has every word.
function filterBy(input) {
  const card = input.closest(".card");
  const words = input.value.toLowerCase().split(/\s+/);
  const rows = [...card.querySelector("tbody").rows];
  for (const row of rows) {
    const cells = [...row.querySelectorAll("td:not(.figure)")];
    const text = cells.map((cell) => cell.textContent.toLowerCase()).join(" ");
    row.hidden = !words.every((word) => text.includes(word));
  }
  const shown = rows.filter((row) => !row.hidden).length;
  card.querySelector("output").value = input.value ? `${shown} of ${rows.length} rows` : "";
}

for (const header of document.querySelectorAll("th")) {
  header.addEventListener("click", () => sortBy(header));
}
for (const input of document.querySelectorAll("input[type=search]")) {
  input.hidden = false;
  input.addEventListener("input", () => filterBy(input));
}
// In a notebook's frame a link is relative to the notebook, and would load that instead.
for (const link of document.querySelectorAll("a[href^='#']")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    location.hash = link.hash;
  });
}
document.body.classList.add("tabbed");
addEventListener("hashchange", showPart);
showPart();
