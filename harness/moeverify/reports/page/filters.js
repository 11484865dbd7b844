// The language of a table's filter: words that a row must have, fields that it must match, and either after a minus.

const { defaultFields, failures } = dataOf(document.getElementById("vocabulary"));
const TERM = /(-?)(?:([^\s"=<>]+)(<=|>=|=|<|>))?(?:"([^"]*)"?|(\S*))/g;
const COMPARISONS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };
const SYNONYMS = new Map([["true", ["1"]], ["false", ["0"]], ["failed", ["failed", ...failures]]]);
const STATUS_WORDS = new Set(["passed", "failed", "unsupported", "invalid"]);

const numberOf = (text) => (text === "inf" || text === "nan" ? Infinity : parseFloat(text));
const fieldName = (column) => column.toLowerCase().replace(/\W+/g, "_");

// With the fields that the id leaves at their defaults.
function fieldsOfCase(id) {
  const [op, entries = ""] = id.split(":");
  return { op, ...defaultFields[op], ...Object.fromEntries(entries.split(",").map((entry) => entry.split("="))) };
}

// What a filter sees of a row, in lower case. A column goes before a field of the same name.
function recordOf(columns, row) {
  const id = row[columns.findIndex((name) => name.endsWith("case"))];
  const entries = [...Object.entries(id ? fieldsOfCase(id) : {}), ...columns.map((name, at) => [name, row[at]])];
  const fields = new Map(entries.map(([name, value = ""]) => [fieldName(name), value.toLowerCase()]));
  return { fields, text: row.join("\n").toLowerCase() };
}

function fieldTest(name, operator, wanted) {
  if (operator !== "=") return ({ fields }) => COMPARISONS[operator](numberOf(fields.get(name)), numberOf(wanted));
  const choices = wanted.split("|").flatMap((choice) => [choice, ...(SYNONYMS.get(choice) ?? [])]);
  // A cell may list several values, as that of a launch's flags does.
  const valuesOf = (cell) => (cell === undefined ? [] : [cell, ...cell.split(", ")]);
  return ({ fields }) => valuesOf(fields.get(name)).some((value) => choices.includes(value));
}

// Its tests of a record, and the names in it that no record has.
function parsedFilter(text, records) {
  const isKnown = (name) => records.some(({ fields }) => fields.has(name));
  const [tests, strangers] = [[], []];
  for (const [, minus, name, operator, quoted, plain] of text.toLowerCase().matchAll(TERM)) {
    const value = quoted ?? plain;
    let test = (record) => record.text.includes(name ? name + operator + value : value);
    // Anything else that looks like a field, such as a pasted id or a part of a config, is looked for as text.
    if (name && isKnown(fieldName(name)) && (quoted || !value.includes("="))) {
      test = fieldTest(fieldName(name), operator, value);
    } else if (!name && STATUS_WORDS.has(value) && isKnown("status")) {
      test = fieldTest("status", "=", value);
    } else if (name && !records.some(test)) {
      if (/^\w+$/.test(name) && !isKnown(name)) strangers.push(name);
    }
    if (value) tests.push(minus ? (record) => !test(record) : test);
  }
  return { tests, strangers };
}
