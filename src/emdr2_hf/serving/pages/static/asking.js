// The asking page. Each question has a card of its own from the start, and only its own reply can fill that card.

import { makeSelectable } from "./selecting.js";

const PATIENCE = 300_000; // milliseconds
const LONGEST_ADDRESS = 8000;
const results = document.querySelector("#results");
const box = document.querySelector("#question");
const waiting = document.querySelector("#waiting");
const problems = JSON.parse(waiting.dataset.problems);

document.querySelector("#ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = box.value.trim();
  if (!question) return;
  box.value = "";
  const card = waitingCard(question);
  results.append(card);
  card.scrollIntoView({ block: "start" });
  ask(question, card);
});
results.querySelectorAll(".result").forEach(offerFeedback);

function waitingCard(question) {
  const card = waiting.content.firstElementChild.cloneNode(true);
  card.querySelector(".question").textContent = question.length > 600 ? `${question.slice(0, 600)}…` : question;
  card.querySelector("button").addEventListener("click", () => {
    card.focus();
    ask(question, card);
  });
  return card;
}

async function ask(question, card) {
  showProblem(card, "");
  announce("Searching the documents.");
  const sections = partOf(await post("sections", { question }), ".sections");
  if (sections) card.append(sections);
  const reply = await post("result", { question });
  const [status, result] = [reply.status, partOf(reply, ".result")];
  if (result) return showResult(card, result);
  if (sections) sections.remove();
  const problem = problems[status] ?? problems.other;
  const needsEditing = status === 413 || status === 422;
  showProblem(card, problem, !needsEditing);
  if (needsEditing && !box.value) box.value = question;
  announce(`${card.querySelector(".question").textContent} ${problem}`);
}

function partOf({ status, text }, selector) {
  return status === 200 && new DOMParser().parseFromString(text, "text/html").querySelector(selector);
}

// The status is "down" if there is no reply, or if a proxy has replied in the server's place.
async function post(address, body) {
  try {
    const headers = { "Content-Type": "application/json" };
    const signal = AbortSignal.timeout(PATIENCE);
    const url = new URL(address, location.href); // without any password that was typed into the address
    const reply = await fetch(url, { method: "POST", headers, body: JSON.stringify(body), signal });
    const isFromProxy = reply.status >= 502 && !reply.headers.get("Content-Type")?.includes("json");
    return { status: isFromProxy ? "down" : reply.status, text: await reply.text() };
  } catch {
    return { status: "down" };
  }
}

function showProblem(card, problem, mayRetry = false) {
  card.ariaBusy = String(!problem);
  card.querySelector(".searching").hidden = Boolean(problem);
  card.querySelector(".problem").hidden = !problem;
  card.querySelector(".problem").textContent = problem;
  card.querySelector("button").hidden = !mayRetry;
}

function showResult(card, result) {
  card.replaceChildren(...result.childNodes);
  card.ariaBusy = "false";
  offerFeedback(card);
  const parts = [".question", ".said", ".sureness"].map((part) => card.querySelector(part)?.textContent ?? "");
  announce(parts.join(" "));
  if (card !== results.lastElementChild) return;
  card.scrollIntoView({ block: "start" });
  const address = card.querySelector(".share").href;
  history.replaceState(null, "", address.length <= LONGEST_ADDRESS ? address : "./");
}

function announce(text) {
  document.querySelector("#announcement").textContent = text;
}

function offerFeedback(card) {
  const verdict = card.querySelector(".verdict");
  if (!verdict) return;
  const [thanks, correction] = [card.querySelector(".thanks"), card.querySelector(".correction")];
  const buttons = [...verdict.querySelectorAll("button")];
  let selected, lastSent;
  verdict.hidden = card.querySelector(".how").hidden = false;

  async function send(mark, gratitude) {
    if (JSON.stringify(mark) === lastSent) return false; // a second click
    lastSent = JSON.stringify(mark);
    const { status } = await post("feedback", { ...JSON.parse(verdict.dataset.result), ...mark });
    const isStored = status === 200;
    thanks.textContent = isStored ? gratitude : `This was not stored. ${whyNotStored(status)}`;
    thanks.classList.toggle("problem", !isStored);
    if (isStored) buttons.forEach((button) => (button.ariaPressed = String(button.value === mark.verdict)));
    else lastSent = undefined;
    return isStored;
  }

  async function sendWords() {
    if (!selected) return;
    const mark = { verdict: "wrong", words: selected.words, passage_id: selected.passage_id };
    if (await send(mark, "Thank you. The owner will review your words.")) {
      correction.hidden = true;
      card.querySelector(".passages").open = false;
      buttons[1].focus();
    }
    thanks.scrollIntoView({ block: "nearest" });
  }

  buttons[0].addEventListener("click", () => send({ verdict: "right" }, "Thank you."));
  buttons[1].addEventListener("click", async () => {
    const isStored = await send({ verdict: "wrong" }, "Thank you. The owner will review it.");
    if (isStored) card.querySelector(".passages").open = true;
  });
  correction.querySelector("button").addEventListener("click", sendWords);
  for (const passage of card.querySelectorAll(".passage")) {
    passage.addEventListener("keydown", (event) => event.key === "Enter" && event.target === passage && sendWords());
    makeSelectable(passage, (selection) => {
      selected = selection;
      correction.hidden = false;
      correction.querySelector("output").textContent = selection.words;
    });
  }
}

function whyNotStored(status) {
  const reasons = {
    down: problems.down,
    422: "The selection is too long.",
    429: "There is too much feedback at the moment. Try again in a minute.",
    507: "The server has no room for more until its owner has reviewed some.",
  };
  return reasons[status] ?? "Try again later.";
}
