// Calls the gateway with the key, and asks for one where it is refused.

import { byId, notify } from "./dom.js";

const KEY = "baton-key";
const TIMEOUT_MS = 5000;

export class Refusal extends Error {
  constructor(status, { message = `HTTP ${status}.`, code } = {}) {
    super(message);
    this.status = status;
    this.needsKey = code === "invalid_api_key";
  }
}

// Paths are relative, so that the page works under a proxy's prefix.
export async function call(method, path, { body, signal, key = sessionStorage[KEY] } = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${asBytes(key)}`;
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  throw new Refusal(response.status, answer?.error);
}

// A header carries bytes, and the gateway reads them as UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

// The JSON of a call that a healthy gateway answers at once.
export async function ask(method, path, options) {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  return (await call(method, path, { signal, ...options })).json();
}

export const explain = (error) =>
  error instanceof Refusal ? error.message : "The gateway does not answer.";

// An operator's call. `describe` words its answer.
export async function operate(method, path, body, describe) {
  try {
    notify("good", describe(await (await call(method, path, { body })).json()));
  } catch (error) {
    if (error.needsKey && (await askForKey("This action needs the admin key.", checkAdminKey))) {
      return operate(method, path, body, describe);
    }
    notify("bad", explain(error));
  }
}

// Each of the following resolves to whether the page has a new key.
export function askForMissingKey() {
  const problem = sessionStorage[KEY] ? "The gateway no longer accepts this page's key. " : "";
  return askForKey(`${problem}This page needs the API key or the admin key.`, checkAnyKey);
}

export function changeKey() {
  const reason = "The API key shows and chats. The admin key also aborts and changes workers.";
  return askForKey(reason, checkAnyKey);
}

const [dialog, input] = [byId("key-dialog"), byId("key")];

export const isAskingForKey = () => dialog.open;

byId("cancel-key").onclick = () => dialog.close();

// The dialog stays open, and the page keeps its key, until `check` finds nothing wrong with one.
function askForKey(reason, check) {
  byId("key-reason").textContent = reason;
  byId("key-problem").textContent = input.value = dialog.returnValue = "";
  input.form.onsubmit = async (event) => {
    event.preventDefault();
    const key = input.value.trim();
    byId("key-problem").textContent = "";
    const problem = await check(key).catch(explain);
    if (!dialog.open) return;
    if (problem) {
      byId("key-problem").textContent = problem;
      input.select();
    } else {
      sessionStorage[KEY] = key;
      dialog.close("accepted");
    }
  };
  dialog.showModal();
  return new Promise((resolve) => {
    const answer = () => resolve(dialog.returnValue === "accepted");
    dialog.addEventListener("close", answer, { once: true });
  });
}

async function checkAdminKey(key) {
  if (await opens("workers", key)) return null;
  return (await isApiKey(key)) ? "That is the API key, not the admin key." : "That key is wrong.";
}

async function checkAnyKey(key) {
  if (await opens("workers", "")) return "This gateway has no keys, so the page needs none.";
  return (await opens("workers", key)) || (await isApiKey(key)) ? null : "That key is wrong.";
}

// A gateway without an API key lets any key through, which proves nothing about the key.
const isApiKey = async (key) => (await opens("v1/models", key)) && !(await opens("v1/models", ""));

async function opens(path, key) {
  try {
    await ask("GET", path, { key });
    return true;
  } catch (error) {
    if (error.status === 401) return false;
    throw error;
  }
}
