// Charts, drawn at the width that they are given. A series is one path, so that thousands of dots cost little.

const MARGIN = { left: 52, right: 16, top: 10, bottom: 36 };
const HEIGHT = 240;
const COLOURS = 7;
const NAMED_COLOURS = new Map([["failed", "bad"], ["known to fail", "doubtful"], ["exact data", "series-2"]]);
const REACH = 14;
const PRODUCT = "all sizes";

const blankChart = document.getElementById("blank-chart").content.firstChild;
const shape = (tag, attributes, ...children) =>
  filled(document.createElementNS(blankChart.namespaceURI, tag), attributes, children);
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });
const short = (value) => (value && (value < 1e-3 || value >= 1e15) ? value.toExponential(0) : compact.format(value));
const range = (values) => values.reduce(([a, b], v) => [Math.min(a, v), Math.max(b, v)], [Infinity, -Infinity]);
const steps = (first, last, step) =>
  Array.from({ length: Math.floor((last - first) / step + 1e-9) + 1 }, (_, index) => first + index * step);

// A scale has `at`, from a value to its place between 0 and 1, and ticks: each a value and its label.
function logScale(values) {
  const [least, most] = range(values).map(Math.log10);
  const margin = Math.max(0.05 * (most - least), (0.7 - (most - least)) / 2);
  const [low, high] = [least - margin, most + margin];
  const powers = steps(Math.floor(low), Math.ceil(high), Math.ceil((high - low) / 6));
  const digits = high - low < 2.2 ? [1, 2, 5] : high - low < 3.5 ? [1, 3] : [1];
  const ticks = powers.flatMap((power) => digits.map((digit) => digit * 10 ** power));
  const at = (value) => (Math.log10(value) - low) / (high - low);
  return { at, ticks: ticks.filter((tick) => at(tick) >= 0 && at(tick) <= 1).map((tick) => [tick, short(tick)]) };
}

function linearScale(values, isPercentage) {
  const [least, most] = range([...values, ...(isPercentage ? [95, 105] : [0])]);
  const rough = (most - least || 1) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const round = [1, 2, 5, 10].map((digit) => digit * power).find((step) => step >= rough);
  const step = values.every(Number.isInteger) ? Math.max(1, round) : round;
  const low = Math.floor(least / step) * step;
  const high = Math.max(Math.ceil(most / step) * step, low + step);
  return { at: (value) => (value - low) / (high - low), ticks: steps(low, high, step).map((tick) => [tick, short(tick)]) };
}

function categoryScale(names) {
  const ticks = steps(0, names.length - 1, Math.ceil(names.length / 6)).map((index) => [index, names[index]]);
  return { at: (index) => (index + 0.5) / names.length, ticks };
}

// Passes lie between 0 and 1, and failures anywhere up to infinity.
function shareScale(values) {
  const power = Math.ceil(Math.log10(range([1, ...values.filter(Number.isFinite)])[1]));
  const hasInfinity = values.includes(Infinity);
  const [limit, top] = [power ? 0.5 : hasInfinity ? 0.84 : 0.96, hasInfinity ? 0.84 : 1];
  const at = (value) =>
    value === Infinity ? 0.98 : value <= 1 ? value * limit : limit + ((top - limit) * Math.log10(value)) / power;
  const step = Math.ceil(power / 3);
  const ticks = [0, 0.5, 1, ...(power ? steps(step, power, step).map((exponent) => 10 ** exponent) : [])];
  return { at, ticks: [...ticks.map((tick) => [tick, short(tick)]), ...(hasInfinity ? [[Infinity, "NaN, Inf"]] : [])] };
}

function scalesOf(chart, points) {
  const [xs, ys] = [0, 1].map((axis) => points.map((point) => point[axis]));
  if (chart.categories?.length) return [categoryScale(chart.categories), linearScale(ys, chart.y.startsWith("%"))];
  return [logScale(xs), chart.isShare ? shareScale(ys) : logScale(ys)];
}

function colourOf(series, index) {
  if (NAMED_COLOURS.has(series.name)) return `var(--${NAMED_COLOURS.get(series.name)})`;
  return /limit|reference/.test(series.style) ? "var(--faint)" : `var(--series-${index % COLOURS})`;
}

function axes(chart, [across, up], placeX, placeY, width) {
  const [left, right, bottom] = [MARGIN.left, width - MARGIN.right, HEIGHT - MARGIN.bottom];
  const text = (x, y, anchor, words) => shape("text", { x, y, "text-anchor": anchor }, words);
  const rule = (x1, y1, x2, y2) => shape("line", { class: "rule", x1, y1, x2, y2 });
  return [
    ...up.ticks.flatMap(([tick, words]) => {
      const y = placeY(tick);
      return [rule(left, y, right, y), text(left - 6, y + 4, "end", words)];
    }),
    ...across.ticks.flatMap(([tick, words]) => {
      const x = placeX(tick);
      return [rule(x, bottom, x, bottom + 5), text(x, bottom + 17, "middle", words)];
    }),
    rule(left, bottom, right, bottom),
    text((left + right) / 2, HEIGHT - 3, "middle", chart.x),
    filled(text(-bottom / 2, 10, "middle", chart.y), { transform: "rotate(-90)" }, []),
  ];
}

function drawn(chart, width, onPick) {
  const isPlaced = ([x]) => chart.categories?.length || x > 0;
  const allSeries = chart.series.map((series) => ({ ...series, points: series.points.filter(isPlaced) }));
  const points = allSeries.flatMap((series) => series.points);
  if (!points.length) return [element("p", { class: "note" }, "There is nothing to plot.")];
  const scales = scalesOf(chart, points);
  const placeX = (x) => MARGIN.left + scales[0].at(x) * (width - MARGIN.left - MARGIN.right);
  const placeY = (y) => HEIGHT - MARGIN.bottom - scales[1].at(y) * (HEIGHT - MARGIN.bottom - MARGIN.top);
  const svg = filled(blankChart.cloneNode(), { "aria-label": `${chart.y} against ${chart.x}` }, []);
  const behind = svg.appendChild(shape("g", {}, ...axes(chart, scales, placeX, placeY, width)));
  const keys = element("div", { class: "keys" });
  const spots = [];
  allSeries.forEach((series, index) => {
    if (!series.points.length) return;
    const style = `color: ${colourOf(series, index)}`;
    // One for each pixel.
    const places = new Map();
    for (const [x, y, words] of series.points) {
      const spot = { x: Math.round(placeX(x)), y: Math.round(placeY(y)), name: series.name, words };
      places.set(`${spot.x} ${spot.y}`, spot);
    }
    const corners = [...places.keys()];
    const path = (kind, d) => shape("path", { class: kind, style, d });
    const layer = /limit|reference/.test(series.style) ? behind : svg;
    if (series.style === "limit") {
      const { x, y } = [...places.values()].at(-1);
      const name = shape("text", { class: "limit", x, y: y + 13, "text-anchor": "end" }, series.name);
      layer.append(path("limit", `M${corners.join("L")}`), name);
    } else {
      if (series.style.endsWith("line")) layer.append(path("line", `M${corners.join("L")}`));
      layer.append(path("dots", `M${corners.join("h0M")}h0`));
      keys.append(element("span", {}, element("i", { style }), series.name));
    }
    for (const spot of places.values()) if (spot.words) spots.push(spot);
  });
  followPointer(svg, spots, onPick);
  return [svg, keys];
}

function followPointer(svg, spots, onPick) {
  const tip = document.getElementById("tip");
  const nearest = (event) => {
    const box = svg.getBoundingClientRect();
    const distance = (spot) => Math.hypot(spot.x + box.left - event.clientX, spot.y + box.top - event.clientY);
    return spots.reduce((best, spot) => (distance(spot) <= (best ? distance(best) : REACH) ? spot : best), null);
  };
  svg.addEventListener("pointermove", (event) => {
    const spot = nearest(event);
    tip.hidden = !spot;
    svg.style.cursor = spot && onPick ? "pointer" : "";
    if (!spot) return;
    tip.textContent = `${spot.name}: ${spot.words}`;
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 24))}px`;
    tip.style.top = `${event.clientY + 16}px`;
  });
  svg.addEventListener("pointerleave", () => (tip.hidden = true));
  svg.addEventListener("click", (event) => {
    const spot = nearest(event);
    if (spot) onPick?.(spot.words.split("\n").at(-1));
  });
}

// `chartOf` is given one value from each list of choices. A hidden figure has no width, and waits until it is shown.
function mount(figure, title, choices, chartOf, onPick) {
  const area = element("div");
  let width = 0;
  const draw = () => area.replaceChildren(...drawn(chartOf(...choosers.map((one) => one.value)), width, onPick));
  const choosers = Object.entries(choices).map(([label, names]) => chooser(label, names, draw));
  const offered = choosers.filter((one) => one.value);
  figure.replaceChildren(element("figcaption", {}, element("b", {}, title), ...offered), area);
  new ResizeObserver(() => {
    if (!figure.clientWidth || figure.clientWidth === width) return;
    width = figure.clientWidth;
    requestAnimationFrame(draw);
  }).observe(figure);
}

function mountFigure(figure) {
  const { title, views } = dataOf(figure);
  mount(figure, title, { shape: Object.keys(views) }, (name) => views[name]);
}

function mountAccuracy(figure, results, onPick) {
  const { op, sizes, shares, exact, ...subject } = dataOf(figure);
  const at = Object.fromEntries(results.columns.map((name, column) => [name, column]));
  const filters = Object.entries(subject);
  const isOwn = (row) => row[at.case].startsWith(`${op}:`) && filters.every(([name, value]) => row[at[name]] === value);
  const chartOf = (share, size) => {
    const points = { "realistic data": [], "exact data": [], "known to fail": [], failed: [] };
    for (const row of results.rows.filter((row) => row[at[share]] && isOwn(row))) {
      const fields = Object.fromEntries(row[at.case].slice(op.length + 1).split(",").map((entry) => entry.split("=")));
      const x = (size === PRODUCT ? sizes : [size]).reduce((product, name) => product * (fields[name] ?? 1), 1);
      const data = exact.includes(fields.data) ? "exact data" : "realistic data";
      const kind = { passed: data, "known to fail": "known to fail" }[row[at.status]] ?? "failed";
      points[kind].push([x, numberOf(row[at[share]]), `${row[at[share]]}\n${row[at.case]}`]);
    }
    const series = Object.entries(points).map(([name, found]) => ({ name, style: "dots", points: found }));
    const ends = range(series.flatMap((one) => one.points.map(([x]) => x)).filter((x) => x > 0));
    const limit = ends[0] <= ends[1] ? [[ends[0] / 1.5, 1], [ends[1] * 2.5, 1]] : [];
    const x = size === PRODUCT ? sizes.join(" \u00d7 ") : size;
    return { x, y: share, isShare: true, series: [...series, { name: "limit", style: "limit", points: limit }] };
  };
  const pick = (id) => onPick({ ...subject, case: id });
  mount(figure, `${op}: ${subject.kernel}`, { figure: shares, size: [PRODUCT, ...sizes] }, chartOf, pick);
}
