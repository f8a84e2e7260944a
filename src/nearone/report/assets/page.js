// Starting the page.

for (const button of document.querySelectorAll(".code button")) {
  button.addEventListener("click", async () => {
    const code = button.nextElementSibling;
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      // A page served over plain HTTP has no clipboard.
      getSelection().selectAllChildren(code);
      button.textContent = "Selected: press Ctrl+C";
    }
  });
}

const charts = [...document.querySelectorAll("figure")].map((figure) => new Chart(figure));
if (history.state) restoreView(history.state, charts);
history.replaceState(null, "");
history.scrollRestoration = "auto";

(async () => {
  const distance = (chart) => Math.abs(chart.figure.getBoundingClientRect().top);
  for (const chart of [...charts].sort((a, b) => distance(a) - distance(b))) {
    await chart.start();
    matchMedia("screen and (prefers-color-scheme: dark)").addEventListener("change", () => chart.draw());
    // Let the page paint and scroll between charts.
    await new Promise((resume) => setTimeout(resume));
  }
  document.body.dataset.drawn = "all";
  if (document.body.dataset.refresh) refreshAfter(Number(document.body.dataset.refresh), charts);
})();
