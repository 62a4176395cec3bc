// The utterance list. User text is inserted only as text nodes, never as HTML.
const PAGE_SIZE = 40;
const FIELDS = ["testSet", "id", "speaker", "seconds", "errorCount", "wordCount", "isUnspaced", "steps", "reference", "incorrectWords"];
const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]/u;
const getById = (id) => document.getElementById(id);
const [controls, list, moreButton, player] = ["controls", "list", "more", "player"].map(getById);
const audioByIndex = JSON.parse(getById("audio-data").textContent);
const getWer = (row) => row.errorCount / Math.max(1, row.wordCount);
const compareText = new Intl.Collator(undefined, { numeric: true }).compare;
const COMPARATORS = {
  errors: (a, b) => a.index - b.index,
  wer: (a, b) => getWer(b) - getWer(a),
  longest: (a, b) => b.seconds - a.seconds,
  shortest: (a, b) => a.seconds - b.seconds,
  speaker: (a, b) => compareText(a.speaker, b.speaker),
  id: (a, b) => compareText(a.id, b.id),
};

async function decodeRows(text) {
  const compressed = await fetch(`data:application/gzip;base64,${text}`);
  const table = await new Response(compressed.body.pipeThrough(new DecompressionStream("gzip"))).json();
  return table[0].map((_, index) => {
    const row = { index };
    FIELDS.forEach((name, column) => (row[name] = table[column][index]));
    return row;
  });
}

function getColumns(row) {
  const [referenceWords, incorrectWords] = [row.reference, row.incorrectWords].map((text) => text.split(" ").values());
  return Array.from(row.steps, (step) => {
    const reference = step === "I" ? "" : referenceWords.next().value;
    return { step, reference, hypothesis: step === "C" ? reference : step === "D" ? "" : incorrectWords.next().value };
  });
}

function buildSearchText(row) {
  const pairs = getColumns(row);
  const joinSide = (side) => pairs.map((pair) => pair[side]).filter(Boolean).join(row.isUnspaced ? "" : " ");
  return [row.id, row.speaker, joinSide("reference"), joinSide("hypothesis")].join("\n").toLowerCase();
}

// Decided by the majority of letters. The browser would use the first, which may belong to a loanword.
function detectDirection(text) {
  const letters = text.match(/\p{L}/gu) ?? [];
  return 2 * letters.filter((letter) => RIGHT_TO_LEFT.test(letter)).length > letters.length ? "rtl" : "ltr";
}

function createElement(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

function createPlayButton(row) {
  const button = createElement("button", "play", "Play");
  button.onclick = () => {
    const wasPlaying = button.textContent === "Stop";
    stopPlayback();
    if (wasPlaying) return;
    player.src = `data:audio/flac;base64,${audioByIndex[row.index]}`;
    button.textContent = "Stop";
    // Pressing another button aborts this playback, which is not an error.
    player.play().catch((error) => error.name === "AbortError" || console.error(error));
  };
  return button;
}

function stopPlayback() {
  player.pause();
  for (const button of list.querySelectorAll(".play")) button.textContent = "Play";
}

function createItem(row) {
  const labels = [row.testSet, row.speaker && `speaker ${row.speaker}`, `${row.seconds} s`].filter(Boolean).map((label) => createElement("bdi", "", label));
  const errors = createElement("span", "errors", `${row.errorCount} errors / ${row.wordCount} ${row.isUnspaced ? "characters" : "words"}`);
  const header = createElement("div", "metadata", createElement("bdi", "id", row.id), errors, ...labels);
  if (row.index in audioByIndex) header.append(createPlayButton(row));
  // A cell holds a complete word or grapheme cluster, so that element boundaries never break text shaping.
  const cells = getColumns(row).map(({ step, reference, hypothesis }) =>
    createElement("span", step, createElement("span", "", reference), createElement("span", "", hypothesis)),
  );
  const words = createElement("div", row.isUnspaced ? "words unspaced" : "words", ...cells);
  words.dir = detectDirection(row.reference || row.incorrectWords);
  return createElement("li", "", header, words);
}

function showMore() {
  const visibleCount = list.children.length;
  list.append(...matchingRows.slice(visibleCount, visibleCount + PAGE_SIZE).map(createItem));
  moreButton.hidden = list.children.length === matchingRows.length;
}

function updateList() {
  const { search, testSet, order, onlyErrors } = controls.elements;
  const query = search.value.trim().normalize().toLowerCase();
  matchingRows = rows
    .filter((row) => (!testSet.value || row.testSet === testSet.value) && (!onlyErrors.checked || row.errorCount))
    .filter((row) => !query || (row.searchText ??= buildSearchText(row)).includes(query))
    .sort(COMPARATORS[order.value]);
  getById("count").textContent = `${matchingRows.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")} utterances`;
  stopPlayback();
  list.replaceChildren();
  showMore();
}

const rows = await decodeRows(getById("rows").textContent);
let matchingRows;
controls.oninput = updateList;
controls.onsubmit = (event) => event.preventDefault();
moreButton.onclick = showMore;
player.onended = stopPlayback;
updateList();
