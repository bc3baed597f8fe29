// Shortens the names of requests so that those in one list can still be told apart.

const HEAD = 12;
const TAIL = 11;
const PIECE = 7; // of each of three pieces

// Both ends are kept. Where other names have the same ends, so is the place at which they differ.
export function shorten(name, names) {
  const letters = [...name];
  if (letters.length <= HEAD + 1 + TAIL) return name;
  const alike = names.map((other) => [...other]).filter((other) => ends(other) === ends(letters));
  const at = Math.max(...alike.map((other) => letters.findIndex((one, i) => one !== other[i])));
  if (at < 0) return ends(letters);
  const middle = letters.slice(at - 2, at - 1 + PIECE);
  return join(letters.slice(0, PIECE), middle, letters.slice(-PIECE));
}

const ends = (letters) => join(letters.slice(0, HEAD), letters.slice(-TAIL));

const join = (...pieces) => pieces.map((piece) => piece.join("")).join("…");
