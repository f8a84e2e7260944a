// Sorting a table by a column.

const collator = new Intl.Collator("en", { numeric: true });

// A non-finite value ranks above every number, and a missing one below.
function numberIn(text) {
  const special = { nan: Infinity, inf: Infinity, "-inf": -Infinity, "-": -Infinity, none: -Infinity };
  return Object.hasOwn(special, text) ? special[text] : parseFloat(text.replace(/[,×Δ]/g, ""));
}

function sortBy(header, order) {
  const body = header.closest("table").tBodies[0];
  const text = (row) => row.cells[header.cellIndex]?.textContent ?? "-";
  const rows = [...body.rows];
  // Tensors may be called 0.weight, so a first column is never taken for numbers.
  const isNumeric = header.cellIndex > 0 && !rows.some((row) => Number.isNaN(numberIn(text(row))));
  order ??= isNumeric ? "descending" : "ascending";
  const compare = isNumeric ? (a, b) => numberIn(a) - numberIn(b) || 0 : collator.compare;
  rows.sort((a, b) => (order === "ascending" ? 1 : -1) * compare(text(a), text(b)));
  body.append(...rows);
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", order);
}

for (const header of document.querySelectorAll("th")) {
  const opposite = { ascending: "descending", descending: "ascending" };
  header.addEventListener("click", () => sortBy(header, opposite[header.getAttribute("aria-sort")]));
}

