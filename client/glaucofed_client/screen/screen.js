"use strict";

const CSV_COLUMNS = ["time", "file", "recommendation", "probability", "vertical_cdr", "status", "model"];
const RECOMMENDATIONS = ["refer", "retake", "no referral"];

const fileInput = document.querySelector("input");
const uploads = document.querySelector("#uploads");
let rows = [];
let uploadCount = 0;
let queue = Promise.resolve();

async function fetchResult(file) {
  if (file.size > Number(fileInput.dataset.maxBytes)) return { status: fileInput.dataset.tooLargeStatus };
  try {
    return await (await fetch("/score", { method: "POST", body: file })).json();
  } catch {
    return { status: "it could not be sent. Is it a file, and is glaucofed screen still running?" };
  }
}

function formatPercentage(probability) {
  // Never round to 0% or 100%, which would imply certainty.
  if (probability > 0.999) return "over 99.9%";
  return probability < 0.001 ? "under 0.1%" : `${(100 * probability).toFixed(probability < 0.01 ? 2 : 1)}%`;
}

function formatTime(date) {
  const localDate = new Date(date.getTime() - 60_000 * date.getTimezoneOffset());
  return localDate.toISOString().slice(0, 19).replace("T", " ");
}

function formatCell(value) {
  // A spreadsheet would evaluate text with a formula prefix. The leading apostrophe marks it as literal text.
  if (typeof value !== "string") return value ?? "";
  return `"${value.replace(/^[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"`;
}

function cloneTemplate(id) {
  return document.getElementById(id).content.firstElementChild.cloneNode(true);
}

function showResult(card, { status, recommendation, probability, vertical_cdr: ratio, hint, image }) {
  card.dataset.recommendation = recommendation ?? "";
  card.querySelector(".recommendation").textContent = recommendation ?? "no result";
  card.querySelector(".details").textContent = image
    ? `Probability of glaucoma: ${formatPercentage(probability)}. ` +
      `Vertical cup-to-disc ratio: ${ratio?.toFixed(2) ?? "not measurable"}.`
    : `${status.replace(/[^.?]$/, "$&.")} ${hint ?? ""}`;
  if (image) {
    card.querySelector("img").src = `data:image/jpeg;base64,${image}`;
    card.querySelector("figure").hidden = false;
  }
}

function updateToolbar() {
  const states = rows.map((row) => row.recommendation ?? (row.status ? "without a result" : "waiting"));
  document.querySelector("#summary").textContent = [...RECOMMENDATIONS, "without a result", "waiting"]
    .filter((state) => states.includes(state))
    .map((state) => `${states.filter((other) => other === state).length} ${state}`)
    .join(", ");
  for (const button of document.querySelectorAll("button")) {
    button.disabled = !rows.length || (button.id !== "clear" && states.includes("waiting"));
  }
}

function enqueueFiles(files) {
  if (!files.length) return;
  const time = formatTime(new Date());
  const section = cloneTemplate("upload-template");
  const fileCount = `${files.length} ${files.length === 1 ? "file" : "files"}`;
  section.querySelector("h2").textContent = `Upload ${++uploadCount}: ${fileCount}, ${time}`;
  for (const file of files) {
    const card = section.appendChild(cloneTemplate("result-template"));
    const row = { time, file: file.name, model: document.body.dataset.model };
    card.querySelector("h3").textContent = file.name;
    rows.push(row);
    queue = queue.then(async () => {
      if (!card.isConnected) return;
      const result = await fetchResult(file);
      Object.assign(row, result, { image: null });
      showResult(card, result);
      updateToolbar();
    });
  }
  uploads.prepend(section);
  updateToolbar();
}

function downloadCsv() {
  const lines = [CSV_COLUMNS, ...rows.map((row) => CSV_COLUMNS.map((column) => formatCell(row[column])))];
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(lines.map((cells) => `${cells.join(",")}\n`), { type: "text/csv" }));
  link.download = `screening-${formatTime(new Date()).replace(" ", "-").replaceAll(":", "")}.csv`;
  link.click();
  URL.revokeObjectURL(link.href);
}

function clearResults() {
  rows = [];
  uploadCount = 0;
  uploads.replaceChildren();
  updateToolbar();
  fileInput.focus();
}

function updatePrintTime() {
  const time = formatTime(new Date());
  document.querySelector("#print-time").textContent = time;
  document.documentElement.style.setProperty("--page-footer", `"${CSS.escape(`${time}, ${document.body.dataset.model}`)}"`);
}

fileInput.addEventListener("change", () => {
  enqueueFiles([...fileInput.files]);
  fileInput.value = "";
});
for (const eventType of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(eventType, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", eventType === "dragover");
    if (eventType === "drop") enqueueFiles([...event.dataTransfer.files]);
  });
}
document.querySelector("#download").addEventListener("click", downloadCsv);
document.querySelector("#print").addEventListener("click", () => window.print());
document.querySelector("#clear").addEventListener("click", clearResults);
window.addEventListener("beforeprint", updatePrintTime);
document.querySelector("#threshold").textContent = formatPercentage(Number(document.body.dataset.threshold));
updatePrintTime();
