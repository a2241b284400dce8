// The page: files that are chosen or dropped, the camera, and a card for each answer.

const SIDE = 420; // of a picture as it is shown
const CLASSES_SHOWN = 5;
const [answers, status, files, camera] = ["answers", "status", "files", "camera"].map((id) => document.getElementById(id));
const opening = openModel();
opening.then(
  () => (status.textContent = "or drop them here"),
  (error) => (status.textContent = `This browser cannot run the model: ${error}`),
);

let queue = Promise.resolve(); // a session runs one picture at a time
function classified(picture) {
  const outputs = queue.then(async () => (await opening)(picture));
  queue = outputs.catch(() => {});
  return outputs;
}

function newCard(name) {
  const card = document.getElementById("answer").content.firstElementChild.cloneNode(true);
  card.querySelector(".note").textContent = name;
  return card;
}

function fill(card, picture, outputs) {
  const probabilities = outputs.probabilities.data;
  const { ranked, present, words, shown } = decide(probabilities);
  const scale = SIDE / Math.max(picture.width, picture.height);
  const image = drawn(picture, Math.ceil(picture.width * scale), Math.ceil(picture.height * scale));
  const canvas = Object.assign(card.querySelector("canvas"), { width: image.width, height: image.height });
  const listed = ranked.filter((index, place) => place < CLASSES_SHOWN || present.includes(index));
  const rows = listed.map((index) => classRow(model.classes[index], probabilities[index], () => draw(index)));

  function draw(index) {
    let pixels = image;
    if (outputs.maps) {
      const heat = heatOf(outputs.maps, index, probabilities[index], present.includes(index));
      pixels = overlaid(image, heat, outputs.maps.dims.slice(2));
      rows.forEach((row, place) => row.setAttribute("aria-pressed", listed[place] === index));
    }
    canvas.getContext("2d").putImageData(pixels, 0, 0);
  }

  card.querySelector("h2").textContent = words;
  card.querySelector(".classes").replaceChildren(...rows);
  draw(shown);
}

function classRow(name, probability, onclick) {
  const row = Object.assign(document.createElement("button"), { className: "class", value: probability, onclick });
  const percent = `${(100 * probability).toFixed(1)}%`;
  row.style.setProperty("--part", percent);
  row.append(name, Object.assign(document.createElement("b"), { textContent: percent }));
  return row;
}

function complain(text) {
  answers.prepend(Object.assign(document.createElement("p"), { className: "concern", textContent: text }));
}

async function answerFiles(chosen) {
  for (const file of [...chosen]) {
    try {
      const picture = await createImageBitmap(file);
      const card = newCard(file.name);
      fill(card, picture, await classified(picture));
      picture.close();
      answers.prepend(card);
    } catch (error) {
      complain(`${file.name} got no answer. ${error.message}`);
    }
  }
}

async function watch() {
  const stream = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
  const video = Object.assign(document.createElement("video"), { srcObject: stream, muted: true, playsInline: true });
  const card = newCard("The camera");
  let watching = true;
  Object.assign(camera, { textContent: "Stop the camera", onclick: () => (watching = false) });
  try {
    await video.play();
    while (watching) {
      const picture = await createImageBitmap(video);
      fill(card, picture, await classified(picture));
      picture.close();
      if (!card.isConnected) answers.prepend(card);
      await new Promise(requestAnimationFrame);
    }
  } finally {
    stream.getTracks().forEach((track) => track.stop());
    Object.assign(camera, { textContent: "Use the camera", onclick: startCamera });
  }
}

function startCamera() {
  watch().catch((error) => complain(`The camera cannot be used. ${error.message}`));
}

camera.onclick = startCamera;
document.getElementById("choose").onclick = () => files.click();
files.onchange = () => {
  answerFiles(files.files);
  files.value = "";
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  answerFiles(event.dataTransfer.files);
};
