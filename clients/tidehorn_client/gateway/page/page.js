// What models and users write reaches the page only as text nodes.
const $ = (id) => document.getElementById(id);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const clock = (seconds) => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;

async function api(path, { headers, ...options } = {}) {
  const response = await fetch(`v1/${path}`, { ...options, headers: { ...headers, Authorization: `Bearer ${$("key").value}` } });
  if (response.status === 401) $("unlock").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

// A handler whose failure is shown.
const reporting = (work) => async (event) => {
  event?.preventDefault();
  $("problem").hidden = true;
  try {
    await work(event);
  } catch (error) {
    if (error.name !== "AbortError") Object.assign($("problem"), { hidden: false, textContent: error.message });
  }
};

async function listModels() {
  const { data } = await (await api("models")).json();
  $("unlock").hidden = true;
  for (const kind of ["speech", "text"]) {
    const options = data.filter((model) => model.kind === kind).map((model) => new Option(model.id));
    $(`${kind}-model`).replaceChildren(...options);
    $(kind).hidden = !options.length;
  }
}

let transcribing, recorder, replying, messages = [];

async function transcribe(file) {
  if (!file || $("speech").hidden) return;
  transcribing?.abort();
  const own = (transcribing = new AbortController()), body = new FormData();
  URL.revokeObjectURL($("player").src);
  Object.assign($("player"), { src: URL.createObjectURL(file), hidden: false });
  $("segments").replaceChildren();
  $("progress").textContent = "Transcribing…";
  body.set("file", file);
  body.set("model", $("speech-model").value);
  body.set("response_format", "verbose_json");
  let outcome = "";
  try {
    const result = await (await api("audio/transcriptions", { method: "POST", body, signal: own.signal })).json();
    outcome = `${clock(result.duration)}, ${result.segments.length ? `language: ${result.language}` : "no speech"}`;
    for (const segment of result.segments) {
      const line = make("li", { segment }), onclick = () => ($("player").currentTime = segment.start);
      line.append(make("button", { textContent: clock(segment.start), onclick }), segment.text.trim());
      $("segments").append(line);
    }
  } finally {
    if (own === transcribing) $("progress").textContent = outcome;
  }
}

async function record() {
  if (recorder?.state === "recording") return recorder.stop();
  if (!navigator.mediaDevices) throw new Error("Browsers record only on localhost or over HTTPS.");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
  recorder = new MediaRecorder(stream);
  recorder.ondataavailable = reporting(({ data }) => {
    stream.getTracks().forEach((track) => track.stop());
    $("record").textContent = "Record";
    return transcribe(data);
  });
  recorder.start();
  $("record").textContent = "Stop";
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const parts = (rest + read.value).split("\n\n");
    rest = parts.pop();
    for (const part of parts) if (part !== "data: [DONE]") yield JSON.parse(part.slice("data: ".length));
  }
}

async function ask() {
  if (replying) return replying.abort();
  const content = $("message").value.trim(), chat = messages;
  if (!content) return;
  const question = make("li", { className: "user", textContent: content }), reply = make("li", { className: "assistant" });
  $("turns").append(question, reply);
  [$("message").value, $("send").textContent, replying] = ["", "Stop", new AbortController()];
  try {
    const request = { model: $("text-model").value, messages: [...chat, { role: "user", content }], stream: true, temperature: 0.3 };
    const options = { method: "POST", headers: { "Content-Type": "application/json" }, signal: replying.signal };
    for await (const event of events(await api("chat/completions", { ...options, body: JSON.stringify(request) }))) {
      if (event.error) throw new Error(event.error.message);
      reply.append(event.choices[0].delta.content);
      $("turns").scrollTop = $("turns").scrollHeight;
    }
  } finally {
    [$("send").textContent, replying] = ["Send", null];
    if (reply.textContent) chat.push({ role: "user", content }, { role: "assistant", content: reply.textContent });
    else [question.remove(), reply.remove(), ($("message").value ||= content)];
  }
}

$("unlock").onsubmit = reporting(listModels);
$("file").onchange = reporting(() => transcribe($("file").files[0]));
$("record").onclick = reporting(record);
$("ask").onsubmit = reporting(ask);
$("clear").onclick = () => [replying?.abort(), (messages = []), $("turns").replaceChildren()];
$("player").ontimeupdate = ({ target: { currentTime } }) => {
  for (const line of $("segments").children)
    line.classList.toggle("playing", line.segment.start <= currentTime && currentTime < line.segment.end);
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = reporting((event) => transcribe(event.dataTransfer.files[0]));
reporting(listModels)();
