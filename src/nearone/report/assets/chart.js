// One chart. Its zoom, hidden lines and keyboard cursor live here, and every change redraws it.

const [BUCKETS, MEAN_POINTS, MARKERS_UP_TO] = [1000, 150, 60];
const PLOTLY_CONFIG = { responsive: true, displayModeBar: false, doubleClick: false, showTips: false };

// A copy in which each colour that names a CSS variable has its value under the current theme.
function themed(value, key = "") {
  if (typeof value === "string" && /color/.test(key) && value.startsWith("var(")) {
    return getComputedStyle(document.body).getPropertyValue(value.slice(4, -1)).trim();
  }
  if (Array.isArray(value)) return value.map((item) => themed(item, key));
  if (value?.constructor !== Object) return value;
  return Object.fromEntries(Object.entries(value).map(([name, item]) => [name, themed(item, name)]));
}

// The inverse of `chart_text`.
function plainText(text) {
  return text.replaceAll("&lt;", "<").replaceAll("&gt;", ">").replaceAll("&amp;", "&");
}

function spelt(value, digits) {
  return Number.isFinite(value) ? String(Number(value.toPrecision(digits))) : "not finite";
}

class Chart {
  range = null; // of the x axis, in Plotly's units: exponents on a log axis
  hidden = [];
  cursor = null; // a track, and an index in it
  pointedAt = null;

  constructor(figure) {
    this.figure = figure;
    this.element = figure.querySelector(".chart");
    this.title = figure.querySelector("h3").firstChild.textContent.trim();
  }

  async start() {
    Object.assign(this, JSON.parse(this.element.nextElementSibling.textContent));
    for (const trace of this.data) {
      if (trace.packed) Object.assign(trace, await unpackSeries(trace.packed));
      if (trace.means) trace.means = await unpackSeries(trace.means);
      if (trace.cells) trace.cells = await unpack(trace.cells);
    }
    this.tracks = this.data.flatMap((trace) => this.tracksOf(trace));
    await this.draw();
    this.wholeRange = this.layout.xaxis.range ?? (this.range ? null : this.shownRange());
    this.listen();
  }

  listen() {
    const { element } = this;
    element.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) this.zoomTo(this.shownRange());
    });
    element.on("plotly_doubleclick", () => this.press("0"));
    element.on("plotly_hover", ({ points }) => (this.pointedAt = points[0].x));
    element.on("plotly_legendclick", ({ data, curveNumber }) => {
      const { name } = data[curveNumber];
      const others = this.hidden.filter((other) => other !== name);
      this.hidden = this.hidden.includes(name) ? others : [...others, name];
      this.draw();
      return false;
    });
    element.on("plotly_legenddoubleclick", () => false);
    // Plotly would take a swipe for a zoom. Kept from it, a swipe scrolls and a tap acts as a mouse.
    element.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
    element.addEventListener("keydown", (event) => {
      if (!(event.ctrlKey || event.metaKey || event.altKey) && this.press(event.key)) event.preventDefault();
    });
    for (const button of this.figure.querySelectorAll(".tools button")) {
      button.addEventListener("click", () => (button.value === "s" ? this.save() : this.press(button.value)));
    }
  }

  draw() {
    const layout = themed(this.layout);
    if (this.range) Object.assign(layout.xaxis, { range: [...this.range], autorange: false });
    if (this.range && this.follows) Object.assign(layout.yaxis, this.rangeOfVisibleValues());
    if (this.cursor) {
      const x = this.tracks[this.cursor.track].x[this.cursor.index];
      const line = themed({ color: "var(--ink)", width: 1 });
      layout.shapes = [...(layout.shapes ?? []), { type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line }];
    }
    const traces = this.data.flatMap(({ packed, means, cells, noisy, digits, readings, ...rest }) => {
      const trace = { ...themed(rest), visible: this.hidden.includes(rest.name) ? "legendonly" : true };
      if (cells) return this.heatmapTraces(trace, cells);
      return packed ? this.lineTraces(trace, noisy, means) : [trace];
    });
    traces.sort((a, b) => (a.opacity ?? 1) - (b.opacity ?? 1)); // the faint ones go underneath
    return Plotly.react(this.element, traces, layout, PLOTLY_CONFIG);
  }

  // A thinned line brings its own means, as those of its extremes would be biased.
  lineTraces(trace, noisy, ownMeans) {
    const range = this.range ?? [-Infinity, Infinity];
    const visible = within(trace, range, 1);
    const line = { ...trace, ...extremes(visible, BUCKETS) };
    if (visible.x.length <= MARKERS_UP_TO) line.mode = "lines+markers";
    if (!noisy || visible.x.length <= 2 * MEAN_POINTS) return [line];
    const mean = means(ownMeans ? within(ownMeans, range, 1) : visible, MEAN_POINTS);
    return [
      { ...line, opacity: 0.3, showlegend: false, line: { ...line.line, width: 1 } },
      { ...trace, ...mean, hoverinfo: "skip", hovertemplate: null },
    ];
  }

  // Cells hold NaN for no value and Infinity for a non-finite one, which gets a layer of its own.
  heatmapTraces(trace, cells) {
    const columns = trace.x.length - 1;
    const grid = (show) => trace.y.map((_, row) => Array.from(cells.subarray(row * columns, (row + 1) * columns), show));
    const z = grid((value) => (value > 0 && value < Infinity ? Math.log10(value) : null));
    const traces = [{ ...trace, z, text: grid((value) => spelt(value, 3)) }];
    if (cells.includes(Infinity)) {
      const colorscale = themed([[0, "var(--broken)"], [1, "var(--broken)"]], "color");
      const broken = grid((value) => (value === Infinity ? 1 : null));
      traces.push({ ...traces[0], z: broken, zmin: 0, zmax: 1, colorscale, showscale: false });
    }
    return traces;
  }

  rangeOfVisibleValues() {
    const isLog = this.layout.yaxis.type === "log";
    const range = this.range.map((end) => (this.layout.xaxis.type === "log" ? 10 ** end : end));
    let [low, high] = [Infinity, -Infinity];
    for (const trace of this.data.filter(({ name }) => !this.hidden.includes(name))) {
      const inside = within(trace, range, 0).y;
      for (const value of inside.length ? inside : within(trace, range, 1).y) {
        const height = isLog ? Math.log10(value) : value;
        if (Number.isFinite(height)) [low, high] = [Math.min(low, height), Math.max(high, height)];
      }
    }
    const margin = (high - low) / 15 || Math.abs(high) / 15 || 1;
    return low <= high ? { range: [low - margin, high + margin], autorange: false } : {};
  }

  // What the keyboard moves along: a line, or a row of a heatmap.
  tracksOf(trace) {
    const name = plainText(trace.name || "") || this.title;
    const at = (x) => x.toLocaleString("en", { maximumSignificantDigits: 12 });
    if (trace.readings) return [{ x: trace.x, read: (i) => `${name}, ${trace.readings[i]}` }];
    if (trace.cells) {
      const x = trace.x.slice(1);
      return trace.y.map((tensor, row) => ({
        x,
        read(i) {
          const value = trace.cells[row * x.length + i];
          const steps = `steps ${at(trace.x[i] + 1)} to ${at(x[i])}`;
          return `${plainText(tensor)}, ${steps}: ${Number.isNaN(value) ? "no value" : spelt(value, 3)}`;
        },
      }));
    }
    if (trace.hoverinfo === "skip") return [];
    const axis = this.layout.xaxis.title.text;
    return [{ x: trace.x, read: (i) => `${name}, ${axis} ${at(trace.x[i])}: ${spelt(trace.y[i], trace.digits)}` }];
  }

  // Returns whether the key does anything.
  press(key) {
    const along = { ArrowLeft: -1, ArrowRight: 1, PageUp: -100, PageDown: 100, Home: -Infinity, End: Infinity };
    const across = { ArrowUp: -1, ArrowDown: 1 };
    const factors = { "+": 1 / 4, "=": 1 / 4, "-": 4 };
    if (key in along || key in across) this.moveCursor(along[key] ?? 0, across[key] ?? 0);
    else if (key in factors) this.zoomBy(factors[key]);
    else if (key === "0" || key === "Escape") {
      this.cursor = this.pointedAt = null;
      this.figure.querySelector("output").textContent = "";
      this.zoomTo(null);
    } else return false;
    return true;
  }

  moveCursor(along, across) {
    const clamp = (index, list) => Math.max(Math.min(index, list.length - 1), 0);
    const track = clamp((this.cursor?.track ?? 0) + (this.cursor ? across : 0), this.tracks);
    const { x, read } = this.tracks[track];
    const isSorted = !this.data.some((trace) => trace.readings);
    let index = this.cursor?.index ?? 0;
    if (isSorted && this.cursor) index = bisect(x, this.tracks[this.cursor.track].x[index]);
    else if (isSorted && this.range) index = bisect(x.map((each) => this.onAxis(each)), this.range[0]);
    index = clamp(index + (this.cursor || Math.abs(along) > 1 ? along : 0), x);
    this.cursor = { track, index };
    this.pointedAt = x[index];
    this.figure.querySelector("output").textContent = read(index);
    const place = this.onAxis(x[index]);
    if (this.range && (place < this.range[0] || place > this.range[1])) this.zoomBy(1);
    else this.draw();
  }

  zoomBy(factor) {
    const [from, to] = this.shownRange();
    const width = (to - from) * factor;
    const centre = this.pointedAt === null ? (from + to) / 2 : this.onAxis(this.pointedAt);
    const [first, last] = this.wholeRange ?? [-Infinity, Infinity];
    const start = Math.max(Math.min(centre - width / 2, last - width), first);
    this.zoomTo(width < last - first ? [start, start + width] : null);
  }

  zoomTo(range) {
    this.range = range;
    this.draw();
  }

  shownRange() {
    return [...this.element.layout.xaxis.range];
  }

  onAxis(x) {
    return this.layout.xaxis.type === "log" ? Math.log10(x) : x;
  }

  save() {
    Plotly.downloadImage(this.element, { format: "png", filename: this.title, scale: 2 });
  }
}

