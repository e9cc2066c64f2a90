const token = document.getElementById("token");
const operations = [...document.querySelectorAll("[data-path]")];
let examplesLoaded = Promise.resolve();

// Relative, so that it works under a proxy's prefix.
async function call(path, method, body) {
  const headers = { Authorization: `Bearer ${token.value.trim()}`, "Content-Type": "application/json" };
  return fetch(`.${path}`, { method, headers, body });
}

async function loadExamples() {
  const answer = await call("/openapi.json", "GET");
  if (!answer.ok) return "The server does not accept this token.";
  const { paths } = await answer.json();
  for (const operation of operations) {
    const box = operation.querySelector("textarea");
    if (box && box.value === box.defaultValue) {
      const { example } = paths[operation.dataset.path].post.requestBody.content["application/json"];
      box.value = box.defaultValue = JSON.stringify(example, null, 2);
    }
  }
  return "The token is accepted. The examples can be sent as they are.";
}

async function send(operation) {
  await examplesLoaded;
  const { path, method } = operation.dataset;
  const answer = await call(path, method, operation.querySelector("textarea")?.value);
  const isJson = answer.headers.get("Content-Type")?.includes("json");
  const body = isJson ? JSON.stringify(await answer.json(), null, 2) : await answer.text();
  return `${answer.status} ${answer.statusText}\n${body}`;
}

async function show(element, work) {
  element.textContent = await work.catch((error) => `No answer: ${error.message}`);
}

token.onchange = () => (examplesLoaded = show(document.getElementById("status"), loadExamples()));
for (const operation of operations) {
  operation.querySelector("button").onclick = () => show(operation.querySelector("pre"), send(operation));
}
