// Charts, drawn at the width that they are given. A series is one path, so that thousands of dots cost little.

const MARGIN = { left: 52, right: 16, top: 16, bottom: 36 };
const HEIGHT = 240;
const COLOURS = 7;
const NAMED_COLOURS = new Map([["failed", "bad"], ["known to fail", "doubtful"], ["exact data", "series-2"]]);
const [REACH, DOT_WIDTH] = [14, 6.5];
const MOST_TOLD = 5;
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
  const limits = allSeries.filter((series) => series.style === "limit" && series.points.length);
  allSeries.forEach((series, index) => {
    if (!series.points.length) return;
    const style = `color: ${colourOf(series, index)}`;
    const own = series.points.map(([x, y, words]) => ({ x: placeX(x), y: placeY(y), name: series.name, words }));
    // One for each pixel.
    const corners = [...new Set(own.map(({ x, y }) => `${Math.round(x)} ${Math.round(y)}`))];
    const path = (kind, d) => shape("path", { class: kind, style, d });
    const layer = /limit|reference/.test(series.style) ? behind : svg;
    if (series.style === "limit") {
      // Two ceilings lie only a line of text apart, so the upper one's name goes above it.
      const { x, y } = own.at(-1);
      const isAbove = limits.some((other) => other.points.at(-1)[1] < series.points.at(-1)[1]);
      const name = shape("text", { class: "limit", x, y: y + (isAbove ? -4 : 12), "text-anchor": "end" }, series.name);
      layer.append(path("limit", `M${corners.join("L")}`), name);
    } else if (series.style === "ring") {
      layer.append(...own.map(({ x, y }) => shape("circle", { class: "ring", cx: x, cy: y, r: 7 })));
      keys.append(element("span", {}, element("i", { class: "ring" }), series.name));
    } else {
      if (series.style.endsWith("line")) layer.append(path("line", `M${corners.join("L")}`));
      layer.append(path("dots", `M${corners.join("h0M")}h0`));
      keys.append(element("span", {}, element("i", { style }), series.name));
      spots.push(...own.filter((spot) => spot.words));
    }
  });
  followPointer(svg, spots, onPick);
  return [svg, keys];
}

function followPointer(svg, spots, onPick) {
  const tip = document.getElementById("tip");
  // The nearest dot, and then those that it may hide.
  const under = (event) => {
    const box = svg.getBoundingClientRect();
    const pointer = { x: event.clientX - box.left, y: event.clientY - box.top };
    const apart = (a, b) => Math.hypot(a.x - b.x, a.y - b.y);
    const near = spots.filter((spot) => apart(spot, pointer) <= REACH);
    near.sort((a, b) => apart(a, pointer) - apart(b, pointer));
    return near.filter((spot) => apart(spot, near[0]) <= DOT_WIDTH / 2);
  };
  svg.addEventListener("pointermove", (event) => {
    const found = under(event);
    tip.hidden = !found.length;
    svg.style.cursor = found.length && onPick ? "pointer" : "";
    const told = found.slice(0, MOST_TOLD).map((spot) => `${spot.name}: ${spot.words}`);
    tip.textContent = [...told, ...(found.length > MOST_TOLD ? [`and ${found.length - MOST_TOLD} more`] : [])].join("\n\n");
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 24))}px`;
    tip.style.top = `${Math.max(0, Math.min(event.clientY + 16, innerHeight - tip.offsetHeight))}px`;
  });
  svg.addEventListener("pointerleave", () => (tip.hidden = true));
  svg.addEventListener("click", (event) => {
    const ids = [...new Set(under(event).map((spot) => spot.words.split("\n").at(-1)))];
    tip.hidden = true;
    if (ids.length) onPick?.(ids.length === 1 ? { case: ids[0] } : { text: `case="${ids.join("|")}"` });
  });
}

// A hidden figure has no width, and waits until it is shown.
function mount(figure, { title, choices, chartOf, captionOf }, onChange, onPick) {
  const [area, caption] = [element("div"), element("p", { class: "note" })];
  const chosen = () => choosers.map((one) => one.value);
  const tell = () => onChange(Object.fromEntries(choosers.map((one) => [one.ariaLabel, one.value])));
  const choosers = Object.entries(choices).map(([label, names]) => chooser(label, names, tell));
  let width = 0;
  const draw = () => width && area.replaceChildren(...drawn(chartOf(...chosen()), width, onPick));
  const offered = choosers.filter((one) => one.length > 1);
  figure.replaceChildren(element("figcaption", {}, element("b", {}, title), ...offered), area, caption);
  new ResizeObserver(() => {
    if (!figure.clientWidth || figure.clientWidth === width) return;
    width = figure.clientWidth;
    requestAnimationFrame(draw);
  }).observe(figure);
  const show = (view) => {
    for (const one of choosers) one.selectedIndex = Math.max(0, choices[one.ariaLabel].indexOf(view[one.ariaLabel]));
    caption.textContent = captionOf?.(...chosen()) ?? "";
    draw();
  };
  return { show };
}

function mountFigure(figure, onChange, go) {
  const { title, views, caption } = dataOf(figure);
  const choices = { shape: Object.keys(views) };
  const captionOf = (name) => [choices.shape.length > 1 && name, caption].filter(Boolean).join("; ");
  const onPick = figure.dataset.table ? (view) => go(figure.dataset.table, view) : null;
  return mount(figure, { title, choices, chartOf: (name) => views[name], captionOf }, onChange, onPick);
}

function mountAccuracy(figure, onChange, go, results) {
  const { op, sizes, shares, exact, ...subject } = dataOf(figure);
  const at = Object.fromEntries(results.columns.map((name, column) => [name, column]));
  const filters = Object.entries(subject);
  const isOwn = (row) => row[at.case].startsWith(`${op}:`) && filters.every(([name, value]) => row[at[name]] === value);
  const chartOf = (share, size) => {
    const points = { "realistic data": [], "exact data": [], "known to fail": [], failed: [] };
    for (const row of results.rows.filter((row) => row[at[share]] && isOwn(row))) {
      const fields = fieldsOfCase(row[at.case]);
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
  const [title, choices] = [`${op}: ${subject.kernel}`, { figure: shares, size: [PRODUCT, ...sizes] }];
  return mount(figure, { title, choices, chartOf }, onChange, (view) => go("results", { ...subject, ...view }));
}
