// Tables that sort and filter. Only one page of rows is in the document, however many there are.

const FACETS = ["op", "kernel", "arch", "evidence", "status", "group", "data", "flags"];
const MOST_FACET_VALUES = 200;
const CODE_COLUMNS = ["case", "config", "command"];
const STATUS_COLUMNS = ["status", "outcome", "verdict"];
const BLANK = /^-?$/;
const NUMBER = /^(inf|nan|[+-]?\d[\d.]*(e[+-]\d+)?(%( \(\w+\))?| to [\d.]+)?)$/;

const numberOf = (text) => (text === "inf" || text === "nan" ? Infinity : parseFloat(text));
// T=9 comes before T=10.
const naturalKey = (text) => text.toLowerCase().replace(/\d+/g, (digits) => digits.padStart(20, "0"));

// A word must occur in a row, and -word must not. A field such as T=1 matches whole, and so is not found in T=19.
function matcher(word) {
  if (word.length > 1 && word.startsWith("-")) {
    const matches = matcher(word.slice(1));
    return (text) => !matches(text);
  }
  if (!/^\w+=[\w.]+$/.test(word)) return (text) => text.includes(word);
  const field = new RegExp(`\\b${word.replaceAll(".", "\\.")}(?![\\w.])`);
  return (text) => field.test(text);
}

class Grid {
  constructor(holder) {
    Object.assign(this, dataOf(holder));
    this.visible = this.columns.slice(0, this.shown);
    this.numeric = this.visible.map((_, column) => {
      const cells = this.rows.map((row) => row[column]).filter((cell) => !BLANK.test(cell));
      return cells.length > 0 && cells.every((cell) => NUMBER.test(cell));
    });
    this.order = this.rows.map((_, index) => index);
    this.exact = {};
    this.keys = [];
    this.headers = this.visible.map((name, column) =>
      element("th", this.numeric[column] ? { class: "numeric" } : {}, button(name, () => this.sort(column))),
    );
    this.body = element("tbody");
    const table = element("table", {}, element("thead", {}, element("tr", {}, ...this.headers)), this.body);
    holder.replaceChildren(this.controls(holder.dataset.title), element("div", { class: "scroll" }, table));
    this.filter();
  }

  controls(title) {
    const placeholder = this.visible.includes("case") ? "Filter, as in: top_k=2 -data=exact" : "Filter";
    this.search = element("input", { type: "search", placeholder, "aria-label": `Filter ${title}` });
    this.search.addEventListener("input", () => this.filter());
    this.facets = {};
    for (const name of FACETS.filter((name) => this.visible.includes(name))) {
      const column = this.columns.indexOf(name);
      const values = [...new Set(this.rows.map((row) => row[column]))].filter(Boolean);
      if (values.length < 2 || values.length > MOST_FACET_VALUES) continue;
      values.sort((a, b) => (naturalKey(a) < naturalKey(b) ? -1 : 1));
      this.facets[name] = chooser(name, values, (event) => {
        this.exact[name] = event.target.value;
        this.filter();
      });
      this.facets[name].prepend(new Option(`any ${name}`, "", true, true));
    }
    this.clear = button("Clear", () => this.select({}));
    this.count = element("output");
    this.back = button("Previous", () => this.show(this.first - this.page));
    this.next = button("Next", () => this.show(this.first + this.page));
    const parts = [this.search, ...Object.values(this.facets), this.clear, this.count, this.back, this.next];
    return element("div", { class: "controls", ...(this.rows.length > 5 ? {} : { hidden: "" }) }, ...parts);
  }

  // By free text, and by the exact value of any column.
  select({ text = "", ...exact }) {
    this.search.value = text;
    this.exact = exact;
    for (const [name, facet] of Object.entries(this.facets)) facet.value = exact[name] ?? "";
    this.filter();
    this.count.parentNode.hidden = false;
  }

  filter() {
    const words = this.search.value.toLowerCase().split(/\s+/).filter(Boolean).map(matcher);
    const exact = Object.entries(this.exact)
      .filter(([, value]) => value)
      .map(([name, value]) => [this.columns.indexOf(name), value]);
    if (words.length) this.texts ??= this.rows.map((row) => row.join("\n").toLowerCase());
    this.kept = this.order.filter(
      (index) =>
        exact.every(([column, value]) => this.rows[index][column] === value) &&
        words.every((matches) => matches(this.texts[index])),
    );
    this.clear.hidden = !words.length && !exact.length;
    this.show(0);
  }

  // Numbers start with the largest, which is usually the worst. Blanks go last either way.
  sort(column) {
    const header = this.headers[column];
    const before = header.getAttribute("aria-sort");
    const descending = before ? before === "ascending" : this.numeric[column];
    this.headers.forEach((other) => other.removeAttribute("aria-sort"));
    header.setAttribute("aria-sort", descending ? "descending" : "ascending");
    const key = this.numeric[column] ? numberOf : naturalKey;
    const keys = (this.keys[column] ??= this.rows.map((row) => (BLANK.test(row[column]) ? null : key(row[column]))));
    const sign = descending ? -1 : 1;
    this.order.sort(
      (a, b) => (keys[a] === null) - (keys[b] === null) || sign * ((keys[a] > keys[b]) - (keys[a] < keys[b])),
    );
    this.filter();
  }

  show(first) {
    this.first = first;
    const indices = this.kept.slice(first, first + this.page);
    this.body.replaceChildren(...indices.map((index) => this.line(this.rows[index])));
    const [from, to, kept] = [first + 1, first + indices.length, this.kept.length].map((n) => n.toLocaleString("en"));
    this.count.value = indices.length ? `${from} to ${to} of ${kept}` : "No row matches";
    this.back.disabled = first === 0;
    this.next.disabled = first + this.page >= this.kept.length;
    this.back.hidden = this.next.hidden = this.kept.length <= this.page;
    if (this.kept.length === 1 && this.rows.length > 1) this.body.firstChild.click();
  }

  line(row) {
    const line = element("tr", {}, ...this.visible.map((name, column) => this.cell(name, row[column], column)));
    if (row.slice(this.shown).some(Boolean)) {
      filled(line, { "aria-expanded": false, tabindex: 0 }, []);
      line.addEventListener("click", (event) => (event.isTrusted && String(getSelection())) || this.toggle(line, row));
      line.addEventListener("keydown", (event) => event.key === "Enter" && this.toggle(line, row));
    }
    return line;
  }

  cell(name, text, column) {
    if (name === "evidence") return element("td", {}, element("span", { class: "badge", "data-evidence": text }, text));
    // An id is one long word, which reads best if it is broken at its commas.
    const pieces = name === "case" ? text.split(/(?<=,)/).flatMap((piece) => [piece, element("wbr")]) : [text];
    const cell = element("td", {}, ...pieces);
    if (STATUS_COLUMNS.includes(name)) cell.dataset.status = text;
    else if (name === "flags" && !BLANK.test(text)) cell.dataset.status = "flag";
    else if (CODE_COLUMNS.includes(name)) cell.className = "code";
    else if (this.numeric[column]) cell.className = "numeric";
    if (this.numeric[column] && /^\d+%/.test(text)) {
      filled(cell, { "data-share": "", style: `--share: ${Math.min(1, numberOf(text) / 100)}` }, []);
    }
    return cell;
  }

  toggle(line, row) {
    const wasOpen = line.getAttribute("aria-expanded") === "true";
    line.setAttribute("aria-expanded", !wasOpen);
    if (wasOpen) return line.nextSibling.remove();
    const detail = (name, text) =>
      name === "command" ? commandBox(text) : element("pre", {}, element("span", { class: "note" }, `${name}: `), text);
    const details = this.columns.flatMap((name, i) => (i >= this.shown && row[i] ? [detail(name, row[i])] : []));
    line.after(element("tr", { class: "opened" }, element("td", { colspan: this.shown }, ...details)));
  }
}
