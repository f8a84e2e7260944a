// Reloading a watched page, and putting the reader back where they were.

// Step numbers in a title change as a run goes on.
const tableKey = (details) => details.querySelector("summary").textContent.replace(/steps [\d,]+ to [\d,]+/, "");

function currentView(charts) {
  const tables = [...document.querySelectorAll("details")].map((details) => {
    const sorted = details.querySelector("th[aria-sort]");
    return [tableKey(details), { open: details.open, column: sorted?.cellIndex, order: sorted?.ariaSort }];
  });
  const zooms = charts.map(({ title, range, hidden }) => [title, { range, hidden }]);
  return { scroll: scrollY, tables: new Map(tables), charts: new Map(zooms) };
}

function restoreView(view, charts) {
  for (const chart of charts) Object.assign(chart, view.charts.get(chart.title));
  for (const details of document.querySelectorAll("details")) {
    const { open = details.open, column, order } = view.tables.get(tableKey(details)) ?? {};
    const header = details.querySelectorAll("th")[column];
    details.open = open;
    if (header) sortBy(header, order);
  }
  scrollTo(0, view.scroll);
}

// Any input puts the reload off, and a hidden tab waits until it is shown.
function refreshAfter(seconds, charts) {
  let timer;
  const reload = () => {
    if (document.hidden) return document.addEventListener("visibilitychange", reload, { once: true });
    history.scrollRestoration = "manual";
    history.replaceState(currentView(charts), "");
    location.reload();
  };
  const wait = () => {
    clearTimeout(timer);
    timer = setTimeout(reload, 1000 * seconds);
  };
  for (const type of ["pointerdown", "pointermove", "keydown", "scroll"]) {
    addEventListener(type, wait, { capture: true, passive: true });
  }
  wait();
}

