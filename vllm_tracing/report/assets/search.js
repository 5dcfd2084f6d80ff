// Finds requests as `explain --request` does, in analysis/search.py: the closest kind of match wins.

const TRACEPARENT = /^[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-[0-9a-f]{2}$/;
const SHORTEST_HEX_PREFIX = 4; // Anything shorter would be found in many random ids.

let foldedIds = null;
let lastSearch = { query: "", found: [] };

function findRequests(query) {
  if (query !== lastSearch.query) lastSearch = { query, found: search(query) };
  return lastSearch.found;
}

function search(query) {
  const folded = query.trim().toLowerCase();
  if (!folded) return [];
  foldedIds ??= requests.map(({ ids }) => ids.map((id) => id.toLowerCase()));
  const anyId = (request, test) => foldedIds[request.index].some(test);
  const header = TRACEPARENT.exec(folded);
  // The tools shorten a long id in the middle, and people paste what they see.
  const shortened = /^(.*?)(?:…|\.\.\.)(.*)$/.exec(folded);
  const isHex = folded.length >= SHORTEST_HEX_PREFIX && /^[0-9a-f]+$/.test(folded);
  const tiers = [
    (r) => r.id === query || (folded.length === 32 && r.key.startsWith(folded))
      || (folded.length === 16 && r.key.endsWith(folded)),
    header && ((r) => r.key === header[1] + header[2]),
    header && ((r) => r.key.startsWith(header[1])),
    // vLLM puts a prefix such as `chatcmpl-` before the client's X-Request-Id.
    (r) => anyId(r, (id) => id.endsWith(folded)
      && (id.length === folded.length || id.length === id.indexOf("-") + 1 + folded.length)),
    (r) => anyId(r, (id) => id.includes(folded)),
    isHex && ((r) => r.key.startsWith(folded) || r.key.startsWith(folded, 32)),
    shortened && ((r) => anyId(r, (id) => id.startsWith(shortened[1]) && id.endsWith(shortened[2]))),
  ];
  for (const matches of tiers.filter(Boolean)) {
    const found = requests.filter(matches);
    if (found.length) return found;
  }
  return [];
}
