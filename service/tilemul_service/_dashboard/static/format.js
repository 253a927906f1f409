// Numbers, sizes, times and commands as people read them.

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

export const count = (number) => number.toLocaleString("en");

export const plural = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;

// Rounded down, so that nothing shows 100% before it is.
export const percent = (share) => `${Math.floor(share * 100 + 1e-9)}%`;

export const shape = (sizes) => (sizes.length ? sizes.map(count).join(" × ") : "one number");

export const shortId = (id) => id.slice(0, id.indexOf(":") + 9);

// The text's first characters as a reader counts them, so that no emoji or accent is cut in two.
export function beginning(text, most) {
  let seen = 0;
  for (const { index } of new Intl.Segmenter().segment(text)) {
    if (seen++ === most) return text.slice(0, index);
  }
  return text;
}

// One word for a POSIX shell.
export const shellWord = (text) => (/^[\w%+,./:=@-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

const brief = (number) => count(number < 100 ? Number(number.toPrecision(3)) : Math.round(number));

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log2(size || 1) / 10), BYTE_UNITS.length - 1);
  return `${brief(size / 1024 ** power)} ${BYTE_UNITS[power]}`;
}

export function duration(seconds) {
  if (seconds < 1) return `${brief(Math.max(seconds, 0) * 1e3)} ms`;
  if (seconds < 60) return `${brief(seconds)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

export function moment(text) {
  const date = new Date(text);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], isToday ? { timeStyle: "medium" } : { dateStyle: "medium", timeStyle: "short" });
}
