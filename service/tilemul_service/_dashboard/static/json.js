// Reads JSON without rounding it: an id, a field or an integer result may need all 64 bits.

// Each number keeps its spelling, for `JSON.stringify` to write again. A browser that cannot do that throws.
export const parseExactly = (text) =>
  JSON.parse(text, (_, value, context) => (typeof value === "number" ? JSON.rawJSON(context.source) : value));
