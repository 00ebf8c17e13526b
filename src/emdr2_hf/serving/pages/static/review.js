// The owner's pages. A button names its route and its key, and a decision is followed by a fresh page.

import { makeSelectable } from "./selecting.js";

const DOWN = "The review server cannot be reached. Start it again with emdr2 review.";
const item = document.querySelector("#item");
const passages = [...document.querySelectorAll(".passage")];
let isSending = false;

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (button?.dataset.route) act(button);
  if (button?.dataset.focus) focusNext(button.dataset.focus);
});

document.addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input, textarea");
  if (isTyping && event.key === "Escape") event.target.blur();
  if (isTyping || event.repeat || event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.key === "Enter" && event.target.closest("a, button, summary")) return;
  const buttons = [...document.querySelectorAll("[aria-keyshortcuts]")];
  const button = buttons.find((other) => other.ariaKeyShortcuts.toLowerCase() === event.key.toLowerCase());
  if (!button) return;
  event.preventDefault();
  button.click();
});

passages.forEach((passage) => makeSelectable(passage, offerToSave));
document.querySelectorAll("form.list").forEach((form) => form.addEventListener("submit", addList));
followRun();

async function act(button) {
  const route = button.dataset.route;
  const body = JSON.parse(button.dataset.body ?? "{}");
  if (item) body.question = JSON.parse(item.dataset.question);
  if (route === "uncovered") {
    body.passages = passages.map(({ dataset }) => ({ passage_id: JSON.parse(dataset.passage), seen: dataset.seen }));
  }
  const reply = await post(route, JSON.stringify(body), "application/json");
  if (!reply) return;
  isSending = true; // or a second key would decide on this question again
  location.replace(location.pathname + (reply.question ? `?q=${encodeURIComponent(reply.question)}` : ""));
}

// Gives the reply, or else says what went wrong and gives nothing.
async function post(address, body, type) {
  if (isSending) return undefined;
  isSending = true;
  try {
    const url = new URL(address, location.href); // without any password that was typed into the address
    const reply = await fetch(url, { method: "POST", headers: { "Content-Type": type }, body });
    const content = await reply.json().catch(() => ({ detail: "The server has failed. Its terminal says why." }));
    showTrouble(reply.ok ? "" : (content.detail[0]?.msg ?? content.detail));
    return reply.ok ? (content ?? {}) : undefined;
  } catch {
    return showTrouble(DOWN);
  } finally {
    isSending = false;
  }
}

function showTrouble(message) {
  const trouble = document.querySelector("#trouble");
  trouble.hidden = !message;
  trouble.textContent = message;
}

function focusNext(selector) {
  const all = [...document.querySelectorAll(selector)];
  const next = all[(all.findIndex((element) => element.classList.contains("visited")) + 1) % all.length];
  all.forEach((element) => element.classList.toggle("visited", element === next));
  next.focus({ preventScroll: true });
  next.scrollIntoView({ block: "center" });
}

function offerToSave({ words, ...place }) {
  const correction = document.querySelector(".correction");
  const button = correction.querySelector("button");
  correction.hidden = button.disabled = false;
  correction.querySelector("output").textContent = words;
  button.dataset.body = JSON.stringify(place);
}

async function addList(event) {
  event.preventDefault();
  const lines = event.target.querySelector("textarea");
  const file = lines ? new File([`\ufeff${lines.value}`], "Your list.txt") : event.target.querySelector("input").files[0];
  const reply = await post(`list?name=${encodeURIComponent(file.name)}`, file, "application/octet-stream");
  document.querySelector("#added").textContent = reply?.message ?? "";
  if (!reply) return;
  event.target.reset();
  await refresh([".tabs"]);
}

async function followRun() {
  while (document.querySelector("#run .searching")) {
    await new Promise((resolve) => setTimeout(resolve, 1000));
    await refresh(["#run", "#starters"]);
  }
}

async function refresh(selectors) {
  try {
    const fresh = new DOMParser().parseFromString(await (await fetch(location.href)).text(), "text/html");
    for (const selector of selectors) {
      const [shown, current] = [document.querySelector(selector), fresh.querySelector(selector)];
      if (shown.innerHTML !== current.innerHTML) shown.replaceChildren(...current.childNodes);
    }
    showTrouble("");
  } catch {
    showTrouble(DOWN);
  }
}
