// Tables that sort and filter. Only one page of rows is in the document, however many there are.

const FACETS = ["op", "kernel", "operands", "arch", "evidence", "status", "before", "group", "data", "bits", "flags"];
const MOST_FACET_VALUES = 200;
const CODE_COLUMNS = ["case", "config", "command"];
const STATUS_COLUMN = /^(status|outcome|verdict)( of .)?$/;
const BLANK = /^-?$/;
const NUMBER = /^(inf|nan|[+-]?\d[\d.]*(e[+-]\d+)?(%( \(\w+\))?| to [\d.]+)?)$/;

// T=9 comes before T=10.
const naturalKey = (text) => text.toLowerCase().replace(/\d+/g, (digits) => digits.padStart(20, "0"));

// Its view is one object: `text`, `sort`, `page`, `open`, and the exact value of any column under that column's name.
class Grid {
  constructor(holder, onChange) {
    Object.assign(this, dataOf(holder), { onChange });
    this.visible = this.columns.slice(0, this.shown);
    this.numeric = this.visible.map((_, column) => {
      const cells = this.rows.map((row) => row[column]).filter((cell) => !BLANK.test(cell));
      return cells.length > 0 && cells.every((cell) => NUMBER.test(cell));
    });
    this.keys = [];
    this.headers = this.visible.map((name, column) =>
      element("th", this.numeric[column] ? { class: "numeric" } : {}, button(name, () => this.sortBy(column))),
    );
    this.body = element("tbody");
    const table = element("table", {}, element("thead", {}, element("tr", {}, ...this.headers)), this.body);
    this.controls = this.madeControls(holder.dataset.title);
    this.controls.hidden = this.rows.length <= 5 && Boolean(holder.id);
    holder.replaceChildren(this.controls, element("div", { class: "scroll" }, table));
  }

  madeControls(title) {
    const placeholder = this.visible.includes("case") ? "Filter, as in: top_k=2 T>64 -data=exact" : "Filter";
    this.search = element("input", { type: "search", placeholder, "aria-label": `Filter ${title}` });
    this.search.addEventListener("input", () => this.refilter({ text: this.search.value }));
    this.facets = {};
    for (const name of FACETS.filter((name) => this.columns.includes(name))) {
      const column = this.columns.indexOf(name);
      const values = [...new Set(this.rows.map((row) => row[column]))].filter(Boolean);
      const isOfNumbers = name === "before" && !this.columns.includes("status");
      if (values.length < 2 || values.length > MOST_FACET_VALUES || isOfNumbers) continue;
      values.sort((a, b) => (naturalKey(a) < naturalKey(b) ? -1 : 1));
      this.facets[name] = chooser(name, values, (event) => this.refilter({ [name]: event.target.value }));
      this.facets[name].prepend(new Option(`any ${name === "before" ? "earlier status" : name}`, ""));
    }
    this.chips = element("span", { class: "chips" });
    this.clear = button("Clear", () => {
      this.onChange({ sort: this.view.sort });
      this.search.focus();
    });
    this.count = element("output");
    this.back = button("Previous", () => this.change({ page: this.pageNumber - 1, open: "" }));
    this.next = button("Next", () => this.change({ page: this.pageNumber + 1, open: "" }));
    const filters = [this.search, ...Object.values(this.facets), this.chips, this.clear];
    return element("div", { class: "controls" }, ...filters, this.count, this.back, this.next);
  }

  change(changes) {
    this.onChange({ ...this.view, ...changes });
  }

  refilter(changes) {
    this.change({ ...changes, page: "", open: "" });
  }

  // Numbers start with the largest, which is usually the worst.
  sortBy(column) {
    const name = this.visible[column];
    const [first, second] = this.numeric[column] ? [`-${name}`, name] : [name, `-${name}`];
    this.refilter({ sort: this.view.sort === first ? second : first });
  }

  show(view) {
    this.view = view;
    const exact = Object.entries(view).filter(([name, value]) => value && this.columns.includes(name));
    const { tests, strangers } = view.text ? parsedFilter(view.text, this.records()) : { tests: [], strangers: [] };
    const kept = this.sorted(view.sort ?? "").filter(
      (index) =>
        exact.every(([name, value]) => this.rows[index][this.columns.indexOf(name)] === value) &&
        tests.every((test) => test(this.records()[index])),
    );
    this.showFilters(view.text ?? "", exact);
    this.showPage(kept, view);
    if (strangers.length) this.count.value += `. There is no field ${strangers[0]}`;
  }

  records() {
    return (this.madeRecords ??= this.rows.map((row) => recordOf(this.columns, row)));
  }

  // Blanks go last either way.
  sorted(sort) {
    const [column, sign] = [this.visible.indexOf(sort.replace(/^-/, "")), sort.startsWith("-") ? -1 : 1];
    const order = this.rows.map((_, index) => index);
    this.headers.forEach((header, at) => (header.ariaSort = at === column ? (sign < 0 ? "descending" : "ascending") : null));
    if (column < 0) return order;
    const key = this.numeric[column] ? numberOf : naturalKey;
    const keys = (this.keys[column] ??= this.rows.map((row) => (BLANK.test(row[column]) ? null : key(row[column]))));
    return order.sort(
      (a, b) => (keys[a] === null) - (keys[b] === null) || sign * ((keys[a] > keys[b]) - (keys[a] < keys[b])),
    );
  }

  // A filter that no menu can show gets a chip, so that none is hidden.
  showFilters(text, exact) {
    if (this.search.value !== text) this.search.value = text;
    for (const [name, facet] of Object.entries(this.facets)) {
      facet.value = this.view[name] ?? "";
      if (facet.selectedIndex < 0) facet.value = "";
    }
    const chip = ([name, value]) => {
      const node = button(`${name}: ${value}`, () => {
        this.refilter({ [name]: "" });
        this.search.focus();
      });
      return filled(node, { title: "Remove this filter" }, []);
    };
    this.chips.replaceChildren(...exact.filter(([name, value]) => this.facets[name]?.value !== value).map(chip));
    this.clear.hidden = !text && !exact.length;
    this.controls.hidden &&= this.clear.hidden;
  }

  showPage(kept, view) {
    const pages = Math.ceil(kept.length / this.page);
    this.pageNumber = Math.max(1, Math.min(parseInt(view.page) || 1, pages));
    const first = (this.pageNumber - 1) * this.page;
    const indices = kept.slice(first, first + this.page);
    // A row that a filter leaves alone is open, until it is closed.
    const isAlone = kept.length === 1 && this.rows.length > 1;
    this.open = new Set(view.open ? String(view.open).split(",").map(Number) : isAlone ? kept : []);
    const focused = this.body.contains(document.activeElement) && document.activeElement.dataset.row;
    this.body.replaceChildren(...indices.flatMap((index) => this.lines(index)));
    if (focused) this.body.querySelector(`[data-row="${focused}"]`)?.focus({ preventScroll: true });
    const [from, to, count, whole] = [first + 1, first + indices.length, kept.length, this.rows.length].map((n) =>
      n.toLocaleString("en"),
    );
    const filtered = kept.length < this.rows.length ? `, from ${whole} in all` : "";
    this.count.value = indices.length ? `${from} to ${to} of ${count}${filtered}` : "No row matches";
    // Not `disabled`, which would drop the focus.
    this.back.ariaDisabled = this.pageNumber === 1;
    this.next.ariaDisabled = this.pageNumber >= pages;
    this.back.hidden = this.next.hidden = pages <= 1;
  }

  lines(index) {
    const row = this.rows[index];
    const line = element("tr", {}, ...this.visible.map((name, column) => this.cell(name, row[column], column)));
    if (this.columns.includes("status")) line.dataset.status = row[this.columns.indexOf("status")];
    if (!row.slice(this.shown).some(Boolean)) return [line];
    filled(line, { "aria-expanded": this.open.has(index), tabindex: 0, "data-row": index }, []);
    line.addEventListener("click", () => String(getSelection()) || this.toggle(index));
    line.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      this.toggle(index);
    });
    return this.open.has(index) ? [line, this.details(row)] : [line];
  }

  toggle(index) {
    if (!this.open.delete(index)) this.open.add(index);
    this.change({ open: [...this.open].filter((one) => one >= 0).join(",") || "none" });
  }

  details(row) {
    const named = (name, text) => [element("span", { class: "note" }, `${name}: `), text];
    const filledIn = this.columns.map((name, at) => [name, row[at]]).filter(([, text], at) => at >= this.shown && text);
    const plain = (name, text) => element("pre", text.length < 30 ? { class: "brief" } : {}, ...named(name, text));
    const parts = filledIn.map(([name, text]) => (name === "command" ? commandBox(text) : plain(name, text)));
    return element("tr", { class: "opened" }, element("td", { colspan: this.shown }, element("div", {}, ...parts)));
  }

  cell(name, text, column) {
    if (name === "evidence") return element("td", {}, element("span", { class: "badge", "data-evidence": text }, text));
    const plain = this.numeric[column] && /^\d{5,}$/.test(text) ? BigInt(text).toLocaleString("en") : text;
    // An id is one long word, which reads best if it is broken at its commas.
    const pieces = name === "case" ? text.split(/(?<=,)/).flatMap((piece) => [piece, element("wbr")]) : [plain];
    const cell = element("td", { "data-label": name }, ...pieces.filter(Boolean));
    if (STATUS_COLUMN.test(name)) cell.dataset.status = text;
    else if (name === "flags" && !BLANK.test(text)) cell.dataset.status = "flag";
    else if (CODE_COLUMNS.includes(name)) cell.className = "code";
    else if (this.numeric[column]) cell.className = "numeric";
    if (this.numeric[column] && /^\d+%/.test(text)) {
      filled(cell, { "data-share": "", style: `--share: ${Math.min(1, numberOf(text) / 100)}` }, []);
    }
    return cell;
  }
}
