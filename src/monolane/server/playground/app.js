// The conversation and the page's controls.

import { Answer } from "./answer.js";
import { streamChat } from "./api.js";
import { connect, currentModel } from "./connection.js";
import { byId, element, showText } from "./dom.js";
import { Meter } from "./meters.js";
import { follow, followAgain } from "./scrolling.js";
import { readNumbers, showSettings } from "./settings.js";
import { keep, recall } from "./storage.js";

const DOUBLE_TAP_MS = 400;

const prompt = byId("prompt");

let turns = []; // each is { text, answer, note }: the user's message, its Answer, and the line beneath that
let running = null; // the turn under way, which has a `controller` too

function showProblem(message) {
  showText(byId("problem"), message);
}

function setPrompt(text) {
  prompt.value = text;
  fitPrompt();
}

function fitPrompt() {
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

/** The draft, after a message that came to nothing has gone back to where it can be changed and sent again. */
function draftWith(text) {
  return [text, prompt.value].filter(Boolean).join("\n");
}

/** Keeps the chat and the draft as they would be if the answer under way were stopped now. */
function save() {
  const unanswered = running?.answer.empty;
  const all = running && !unanswered ? [...turns, { ...running, note: "Stopped" }] : turns;
  const chat = all.map(({ text, answer, note }) => ({ text, message: answer.message, note }));
  const kept = [keep("draft", draftWith(unanswered && running.text)), keep("chat", chat)];
  return kept.every(Boolean);
}

function restore() {
  for (const { text, message, note } of recall("chat", [])) {
    const answer = showTurn(text);
    answer.add(message);
    answer.end(note);
    turns.push({ text, answer, note });
  }
  setPrompt(recall("draft", ""));
  if (turns.length) follow();
}

function showTurn(text) {
  const answer = new Answer(follow);
  byId("messages").append(element("article", "user", text), answer.node);
  byId("welcome").hidden = true;
  return answer;
}

function setRunning(turn) {
  running = turn;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  byId("meters").classList.toggle("live", Boolean(running));
}

function messagesFor(text) {
  const system = byId("system").value.trim();
  return [
    ...(system ? [{ role: "system", content: system }] : []),
    ...turns.flatMap((turn) => [{ role: "user", content: turn.text }, turn.answer.message]),
    { role: "user", content: text },
  ];
}

/** Streams one answer onto the page. It returns the error that ended it early, if one did. */
async function receive({ text, answer, controller }, model, numbers, meter) {
  let frame = 0;
  const draw = () => {
    frame = 0;
    answer.draw();
    meter.show();
    follow();
  };
  draw();
  try {
    await streamChat({ model: model.id, messages: messagesFor(text) }, numbers, controller.signal, (chunk) => {
      answer.read(chunk);
      meter.read(chunk);
      frame ||= requestAnimationFrame(draw);
    });
    return null;
  } catch (error) {
    return error;
  } finally {
    cancelAnimationFrame(frame);
  }
}

/** Sends an example's text, or else the draft. */
async function send(example) {
  if (running || !(example ?? prompt.value).trim()) return;
  const numbers = readNumbers();
  const model = numbers && (await currentModel());
  const text = example ?? prompt.value;
  if (!model || running || !text.trim()) return;

  const turn = { text, answer: showTurn(text), controller: new AbortController() };
  const [conversation, answer, meter] = [turns, turn.answer, new Meter(model.monolane)];
  if (!example) setPrompt("");
  followAgain();
  showProblem(null);
  setRunning(turn);
  const error = await receive(turn, model, numbers, meter);
  if (conversation !== turns) return; // a new chat began meanwhile
  setRunning(null);

  const stopped = turn.controller.signal.aborted;
  const full = answer.cutShort && meter.stats.prompt_tokens + meter.stats.generated_tokens >= model.max_model_len;
  const ending = stopped ? "Stopped" : error ? "Failed" : answer.cutShort ? "Cut at the token limit" : null;
  if (error && answer.empty) {
    answer.node.previousSibling.remove();
    answer.node.remove();
    byId("welcome").hidden = turns.length > 0;
    setPrompt(draftWith(text));
  } else {
    const note = [ending, ...meter.summary()].filter(Boolean).join(" · ");
    answer.end(note);
    turns.push({ text, answer, note });
  }
  const saved = save();
  if (full || error?.code === "context_length_exceeded") showProblem(noRoom(model, full));
  else if (error && !stopped) showProblem(error.status === 401 ? null : error.message);
  else if (!saved) showProblem("The browser has no room to keep this chat, so a reload would lose its latest part.");
  meter.show();
  byId("announcer").textContent = `${ending ?? "Answered"}. ${meter.summary().join(", ")}`;
  follow();
  connect(); // a failure may be the server's, and an answer may be from a model that has just replaced the last
}

function noRoom(model, full) {
  const context = `the model's context of ${model.max_model_len.toLocaleString("en")} tokens`;
  if (full) return `This chat has filled ${context}. Press New chat to go on.`;
  if (turns.length) return `This chat and your message do not fit ${context}. Press New chat; your message will stay.`;
  return `Your message does not fit ${context}. Shorten it, or the system prompt.`;
}

function clear() {
  running?.controller.abort();
  setRunning(null);
  turns = [];
  byId("messages").replaceChildren();
  byId("welcome").hidden = false;
  new Meter().show();
  showProblem(null);
  save();
  prompt.focus();
}

function switchTheme() {
  const root = document.documentElement;
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = root.dataset.theme = dark ? "light" : "dark";
}

// Send and Stop take each other's place, so the second half of a double click would undo the first.
let lastPressMs = -Infinity;
function onSinglePress(id, action) {
  byId(id).addEventListener("click", (event) => {
    const doubleTap = event.pointerType === "touch" && event.timeStamp - lastPressMs < DOUBLE_TAP_MS;
    lastPressMs = event.timeStamp;
    if (event.detail > 1 || doubleTap) return;
    if (event.pointerType !== "touch") prompt.focus(); // the button is about to be hidden
    action();
  });
}

onSinglePress("send", () => send());
onSinglePress("stop", () => running?.controller.abort());
prompt.addEventListener("input", () => {
  fitPrompt();
  keep("draft", prompt.value);
});
prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  // A phone's keyboard has no Shift+Enter, so there Enter adds a line.
  if (matchMedia("(pointer: coarse)").matches && !event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  send();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape") return;
  if (running) running.controller.abort();
  else showSettings(false);
});
byId("clear").addEventListener("click", clear);
byId("theme").addEventListener("click", switchTheme);
for (const example of byId("examples").children) {
  example.addEventListener("click", () => {
    prompt.focus();
    send(example.textContent);
  });
}
document.addEventListener("connected", () => turns.forEach((turn) => turn.answer.finishDrawing()));
// A phone may discard a hidden tab without another word.
document.addEventListener("visibilitychange", save);
window.addEventListener("pagehide", save);

restore();
if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
