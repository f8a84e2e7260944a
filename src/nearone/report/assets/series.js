// Long series: unpacking them, and choosing the points to draw for a range of steps.

// The twin of `unpack` in packing.py.
async function unpack({ bytes, width, differences }) {
  const compressed = Uint8Array.from(atob(bytes), (character) => character.charCodeAt(0));
  const stream = new Blob([compressed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const count = planes.length / width;
  const joined = new Uint8Array(planes.length);
  for (let plane = 0; plane < width; plane++) {
    for (let i = 0; i < count; i++) joined[i * width + plane] = planes[plane * count + i];
  }
  const values = new (width === 4 ? Float32Array : Float64Array)(joined.buffer);
  if (differences) for (let i = 1; i < count; i++) values[i] += values[i - 1];
  return values;
}

async function unpackSeries({ x, y }) {
  return { x: await unpack(x), y: await unpack(y) };
}

// The first index at which the sorted values reach the target.
function bisect(values, target) {
  let [low, high] = [0, values.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle] < target) low = middle + 1;
    else high = middle;
  }
  return low;
}

// The points in a range, and `beyond` more on each side.
function within(series, [from, to], beyond) {
  const start = Math.max(bisect(series.x, from) - beyond, 0);
  const stop = bisect(series.x, to) + beyond;
  return { x: series.x.slice(start, stop), y: series.y.slice(start, stop) };
}

function* buckets(length, count) {
  count = Math.min(count, length);
  for (let i = 0; i < count; i++) {
    yield [Math.floor((i * length) / count), Math.floor(((i + 1) * length) / count)];
  }
}

// Both ends, and each bucket's lowest and highest point. With a bucket a pixel, the line looks whole.
function extremes({ x, y }, count) {
  const kept = new Set([0]);
  for (const [start, stop] of buckets(x.length, count)) {
    let [low, high] = [start, start];
    for (let i = start; i < stop; i++) {
      if (y[i] < y[low]) low = i;
      if (y[i] > y[high]) high = i;
    }
    kept.add(Math.min(low, high)).add(Math.max(low, high));
  }
  const indices = [...kept.add(x.length - 1)];
  return { x: indices.map((i) => x[i]), y: indices.map((i) => y[i]) };
}

function means({ x, y }, count) {
  const mean = (values) => values.reduce((sum, value) => sum + value / values.length, 0);
  const ranges = [...buckets(x.length, count)];
  const of = (values) => ranges.map((range) => mean(values.slice(...range)));
  return { x: of(x), y: of(y) };
}

