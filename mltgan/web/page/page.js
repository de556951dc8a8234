// To prevent XSS, user input reaches the DOM only as text nodes and attribute values.

const MAX_RANDOM_SEED = 1e6;
const MAX_FILE_NAME_SLUG_LENGTH = 60;
const POLL_INTERVAL_MS = 1000;
const COPY_FEEDBACK_MS = 1500;
const SLOW_RESPONSE_MS = 800;
const HTTP_CONFLICT = 409;
const STORAGE_KEY = "controls";
const STORED_CONTROL_IDS = ["caption", "seed", "truncation", "image-count"];
// An unconditional model hides these elements.
const CAPTION_ELEMENT_IDS = ["caption", "suggestions", "result-caption", "attention-panel", "interpolation-form"];

let modelInfo;
let reference = null; // The chosen `file`, and its content as `base64`.
// What the grid shows: its `request`, `reference` and `commands`. The request's `number` is the selected image's index,
// and its `checksum` makes the server refuse to explain or interpolate that image with other weights.
let displayed;
let explanation;
let interpolation;
const latestRequestIds = new Map(); // By endpoint. The response to any other request is stale.

function getElement(id) {
  return document.getElementById(id);
}

function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

function createFigure(src, alt, ...captionChildren) {
  const image = createElement("img", { src, alt });
  return createElement("figure", {}, image, createElement("figcaption", {}, ...captionChildren));
}

function formatPercent(fraction) {
  return `${Math.round(100 * fraction)}%`;
}

function setDownload(elementId, url, fileNameSuffix) {
  const { caption, seed, number } = displayed.request;
  const words = caption.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? [];
  const slug = words.join("-").slice(0, MAX_FILE_NAME_SLUG_LENGTH) || "sample";
  getElement(elementId).href = url;
  getElement(elementId).download = `${slug}-seed-${seed}-${number}${fileNameSuffix}`;
}

function showStatus(message) {
  getElement("status").textContent = message;
}

/** Show `message` in an alert element, or hide the element if `message` is empty. */
function showError(message, elementId = "error") {
  getElement(elementId).textContent = message;
  getElement(elementId).hidden = !message;
}

/** Each option is an element, so that no line breaks at its hyphens. */
function showCommand(elementId, command) {
  const parts = command.split(/(--[a-z-]+)/);
  const nodes = parts.map((part) => (part.startsWith("--") ? createElement("span", {}, part) : part));
  getElement(elementId).replaceChildren(...nodes);
}

function showTokens(elementId, tokens) {
  const chips = tokens.map(({ text, state }) => createElement("span", { className: state }, text));
  getElement(elementId).replaceChildren(...chips);
}

/** POST `body` to `endpoint` and return the JSON response, null if it is an error, or undefined if it is stale. */
async function postRequest(endpoint, body = {}, errorElementId = "error") {
  const requestId = Symbol();
  latestRequestIds.set(endpoint, requestId);
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  let httpResponse;
  let response;
  try {
    httpResponse = await fetch(endpoint, options);
    response = await httpResponse.json();
  } catch {
    response = { error: "No response from the server. Check that mltgan serve is still running." };
  }
  if (latestRequestIds.get(endpoint) !== requestId) return undefined;
  if (httpResponse?.status === HTTP_CONFLICT) {
    showStatus("The server has loaded other weights, so the images are generated again.");
    regenerateImages();
    return undefined;
  }
  showError(response.error ?? "", errorElementId);
  return response.error ? null : response;
}

/** Return the typed caption or, if there is none, the example that the placeholder shows. */
function getCaption() {
  if (!modelInfo.takes_caption) return "";
  return getElement("caption").value || modelInfo.examples[0];
}

/** Replace the grid. The controls show its options afterward, also if the request fails and the grid stays. */
async function generateImages(caption, seed, selectedIndex = 0) {
  const requestedReference = reference;
  const request = {
    caption,
    seed,
    reference: reference?.base64,
    reference_name: reference?.file.name,
    truncation: Number(getElement("truncation").value),
    count: Number(getElement("image-count").value),
  };
  const results = getElement("results");
  results.ariaBusy = true;
  // A CSS transition would render frames, even during its delay, on the CPU that the server is using.
  const dimTimer = setTimeout(() => results.classList.add("slow"), SLOW_RESPONSE_MS);
  const response = await postRequest("api/draw", request);
  clearTimeout(dimTimer);
  if (response === undefined) return;
  results.ariaBusy = false;
  results.classList.remove("slow");
  if (response === null) {
    if (displayed) restoreDisplayedOptions();
    return;
  }

  request.checksum = response.model.checksum;
  displayed = { request, reference: requestedReference, commands: response.commands };
  setModelInfo(response.model);
  const isTypingSeed = document.activeElement === getElement("seed") && getElement("lock-seed").checked;
  if (!isTypingSeed) getElement("seed").value = seed;
  saveControls();
  getElement("result-caption").textContent = caption;
  getElement("result-seed").textContent = `seed ${seed}`;
  showTokens("tokens", response.words);
  showImageGrid(response.pictures);
  results.hidden = false;
  await selectImage(selectedIndex < request.count ? selectedIndex : 0);
}

/** Generate the grid's caption again, with the current options and weights. */
function regenerateImages() {
  if (!displayed) return;
  const seed = getElement("seed").reportValidity() ? Number(getElement("seed").value) : displayed.request.seed;
  generateImages(displayed.request.caption, seed, displayed.request.number);
}

function generateFromControls() {
  if (getElement("generate-form").reportValidity()) generateImages(getCaption(), Number(getElement("seed").value));
}

function restoreDisplayedOptions() {
  getElement("seed").value = displayed.request.seed;
  getElement("truncation").value = displayed.request.truncation;
  getElement("image-count").value = displayed.request.count;
  showTruncation();
  setReference(displayed.reference);
  saveControls();
}

function showTruncation() {
  getElement("truncation-value").value = Number(getElement("truncation").value).toFixed(2);
}

/** Store the controls for a reload of this tab. Other tabs have their own session storage. */
function saveControls() {
  const values = Object.fromEntries(STORED_CONTROL_IDS.map((id) => [id, getElement(id).value]));
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify({ values, isSeedLocked: getElement("lock-seed").checked }));
}

function loadControls() {
  const storedControls = JSON.parse(sessionStorage.getItem(STORAGE_KEY));
  if (!storedControls) return;
  for (const id of STORED_CONTROL_IDS) {
    getElement(id).value = storedControls.values[id];
  }
  getElement("lock-seed").checked = storedControls.isSeedLocked;
  showTruncation();
}

function showImageGrid(imageUrls) {
  const buttons = imageUrls.map((src, imageIndex) => {
    const image = createElement("img", { src, alt: `Image ${imageIndex}` });
    return createElement("button", { onclick: () => selectImage(imageIndex) }, image);
  });
  getElement("grid").style.setProperty("--column-count", Math.ceil(Math.sqrt(imageUrls.length)));
  getElement("grid").replaceChildren(...buttons);
}

async function selectImage(selectedIndex) {
  displayed.request.number = selectedIndex;
  latestRequestIds.delete("api/blend"); // A pending interpolation starts from the previously selected image.
  getElement("interpolation-result").hidden = true;
  const buttons = [...getElement("grid").children];
  for (const [imageIndex, button] of buttons.entries()) {
    button.ariaPressed = imageIndex === selectedIndex;
  }
  setDownload("download-image", buttons[selectedIndex].firstChild.src, ".png");
  showCommand("image-command", displayed.commands[selectedIndex]);

  // Until the response arrives, these panels belong to another image, and page.css hides them.
  getElement("stages").ariaBusy = true;
  getElement("attention").ariaBusy = true;
  latestRequestIds.delete("api/explain");
  const request = displayed.request;
  // The server shares the CPU with the browser, so the grid is painted first.
  await Promise.allSettled(buttons.map((button) => button.firstChild.decode()));
  if (request !== displayed.request || request.number !== selectedIndex) return;
  const response = await postRequest("api/explain", request);
  if (!response) return;
  explanation = response;
  const figures = explanation.stages.map((stage) => createFigure(stage.picture, "", `${stage.size} pixels`));
  getElement("stages").replaceChildren(...figures);
  showAttentionMaps();
  getElement("stages").ariaBusy = false;
  getElement("attention").ariaBusy = false;
}

function showAttentionMaps() {
  if (!explanation) return;
  const memory = explanation.memories[getElement("memory-index").value];
  const figures = memory.map(({ word, attention, gate, picture: imageUrl }) =>
    createFigure(
      imageUrl,
      `Attention map of ${word}`,
      createElement("b", { title: word }, word),
      createElement("span", {}, `attention ${formatPercent(attention)}`),
      createElement("span", {}, `gate ${formatPercent(gate)}`),
    ),
  );
  getElement("attention").replaceChildren(...figures);
}

async function interpolateCaptions() {
  const request = { ...displayed.request, other_caption: getElement("target-caption").value };
  const response = await postRequest("api/blend", request, "interpolation-error");
  if (response === null) getElement("interpolation-result").hidden = true;
  if (!response) return;
  interpolation = response;
  showTokens("target-tokens", interpolation.words);
  getElement("frame-index").max = interpolation.frames.length - 1;
  getElement("frame-index").value = Math.floor(interpolation.frames.length / 2);
  setDownload("download-animation", interpolation.animation, ".gif");
  showSelectedFrame();
  getElement("interpolation-result").hidden = false;
}

function showSelectedFrame() {
  const frameIndex = getElement("frame-index").value;
  getElement("frame").src = interpolation.frames[frameIndex];
  setDownload("download-frame", interpolation.frames[frameIndex], `-frame-${frameIndex}.png`);
  showCommand("frame-command", interpolation.commands[frameIndex]);
}

async function copyCommand(elementId, button) {
  await navigator.clipboard.writeText(getElement(elementId).textContent);
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), COPY_FEEDBACK_MS);
}

function setModelInfo(response) {
  if (response.checksum === modelInfo?.checksum) return;
  modelInfo = response;
  let summary = `${modelInfo.name}, ${modelInfo.size} pixels`;
  if (modelInfo.can_reload && modelInfo.step) summary += `, step ${modelInfo.step.toLocaleString("en")}`;
  getElement("model-summary").textContent = summary;
  getElement("reload").hidden = !modelInfo.can_reload;
  getElement("reference-label").hidden = !modelInfo.takes_reference;
  getElement("seed").max = modelInfo.limits.seed;
  getElement("caption").placeholder = modelInfo.examples[0] ?? "Describe an image";
  getElement("caption").required = modelInfo.takes_caption && modelInfo.examples.length === 0;
  for (const id of CAPTION_ELEMENT_IDS) {
    getElement(id).hidden = !modelInfo.takes_caption;
  }
  getElement("generate").disabled = false;
  getElement("suggestions").replaceChildren(...createSuggestions());
}

/** Return a button per example caption or, for a model without examples, its most frequent words. */
function createSuggestions() {
  if (modelInfo.examples.length === 0) {
    return [createElement("span", { className: "muted" }, `Frequent words: ${modelInfo.common_words.join(", ")}`)];
  }
  return modelInfo.examples.map((caption) =>
    createElement("button", { type: "button", onclick: () => generateExample(caption) }, caption),
  );
}

function generateExample(caption) {
  getElement("caption").value = caption;
  generateFromControls();
}

async function reloadModel() {
  const response = await postRequest("api/reload");
  if (!response) return;
  if (response.checksum === modelInfo.checksum) {
    showStatus("There are no newer weights.");
    return;
  }
  showStatus("");
  // With a grid, the summary changes together with its images.
  if (displayed) regenerateImages();
  else setModelInfo(response);
}

/** Poll until the server has a model, which a new run has not written yet. */
async function waitForModel() {
  while (true) {
    const response = await postRequest("api/describe");
    if (response?.checksum) {
      showStatus("");
      return response;
    }
    if (response) showStatus(`Waiting for training to write ${response.name}.`);
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
  }
}

/** Set the reference image, or remove it with null. */
function setReference(newReference) {
  reference = newReference;
  const transfer = new DataTransfer();
  if (reference) transfer.items.add(reference.file);
  getElement("reference").files = transfer.files;
  getElement("remove-reference").hidden = !reference;
}

function changeReference(newReference) {
  setReference(newReference);
  regenerateImages();
}

function readReferenceFile() {
  const [file] = getElement("reference").files;
  if (!file) {
    changeReference(null);
    return;
  }
  if (file.size > modelInfo.limits.upload) {
    setReference(reference);
    showError(`${file.name} exceeds the limit of ${modelInfo.limits.upload / 1e6} MB.`);
    return;
  }
  const reader = new FileReader();
  reader.onload = () => changeReference({ file, base64: reader.result.split(",").at(-1) });
  reader.readAsDataURL(file);
}

getElement("generate-form").onsubmit = (event) => {
  event.preventDefault();
  showStatus("");
  if (displayed && !getElement("lock-seed").checked) {
    generateImages(getCaption(), Math.floor(Math.random() * MAX_RANDOM_SEED));
  } else {
    generateFromControls();
  }
};
getElement("generate-form").oninput = saveControls;
getElement("interpolation-form").onsubmit = (event) => {
  event.preventDefault();
  interpolateCaptions();
};
getElement("seed").oninput = () => {
  getElement("lock-seed").checked = true; // Otherwise the next submit would replace the typed seed.
};
getElement("truncation").oninput = showTruncation;
for (const id of ["seed", "truncation", "image-count"]) {
  getElement(id).onchange = regenerateImages;
}
for (const id of ["image-command", "frame-command"]) {
  getElement(`copy-${id}`).onclick = (event) => copyCommand(id, event.target);
}
getElement("memory-index").onchange = showAttentionMaps;
getElement("frame-index").oninput = showSelectedFrame;
getElement("remove-reference").onclick = () => changeReference(null);
getElement("reference").onchange = readReferenceFile;
getElement("reload").onclick = reloadModel;

loadControls();
const hasStoredCaption = getElement("caption").value !== "";
setModelInfo(await waitForModel());
if (hasStoredCaption || modelInfo.examples.length > 0 || !modelInfo.takes_caption) generateFromControls();
