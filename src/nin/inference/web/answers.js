// From a picture to the model's input, and from its outputs to an answer and a map, as `predict` and `explain` do it.

const model = JSON.parse(document.getElementById("model").textContent);

async function unpacked(name) {
  const text = atob(document.getElementById(`packed-${name}`).textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

async function openModel() {
  const [script, wasm, onnx] = await Promise.all(["script", "wasm", "onnx"].map(unpacked));
  const ort = await import(URL.createObjectURL(new Blob([script], { type: "text/javascript" })));
  ort.env.wasm.wasmBinary = wasm;
  ort.env.wasm.numThreads = 1;
  const session = await ort.InferenceSession.create(onnx);
  return (picture) => session.run({ images: new ort.Tensor("uint8", inputOf(picture), [1, ...model.size, model.channels]) });
}

function drawn(picture, width, height) {
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  context.fillStyle = `rgb(${model.backdrop} ${model.backdrop} ${model.backdrop})`;
  context.fillRect(0, 0, width, height);
  context.imageSmoothingQuality = "high";
  context.drawImage(picture, 0, 0, width, height);
  return context.getImageData(0, 0, width, height);
}

// Pillow's bilinear filter along the rows, which a canvas does not have. The result is transposed.
function stretched(image, width) {
  const result = new ImageData(image.height, width);
  const scale = image.width / width;
  const reach = Math.max(scale, 1);
  for (let x = 0; x < width; x++) {
    const centre = (x + 0.5) * scale;
    const first = Math.max(0, Math.round(centre - reach));
    const length = Math.min(image.width, Math.round(centre + reach)) - first;
    const weights = Array.from({ length }, (_, i) => Math.max(0, 1 - Math.abs(first + i + 0.5 - centre) / reach));
    const total = weights.reduce((a, b) => a + b);
    for (let y = 0; y < image.height; y++) {
      for (let channel = 0; channel < 3; channel++) {
        let sum = 0;
        for (let i = 0; i < length; i++) sum += weights[i] * image.data[4 * (y * image.width + first + i) + channel];
        result.data[4 * (x * image.height + y) + channel] = Math.round(sum / total);
      }
    }
  }
  return result;
}

function inputOf(picture) {
  const [height, width] = model.size;
  const { data } = stretched(stretched(drawn(picture, picture.width, picture.height), width), height);
  const input = new Uint8Array(height * width * model.channels);
  for (let i = 0; i < height * width; i++) {
    const [red, green, blue] = data.subarray(4 * i, 4 * i + 3);
    if (model.channels === 1) input[i] = Math.round(0.299 * red + 0.587 * green + 0.114 * blue);
    else input.set([red, green, blue], 3 * i);
  }
  return input;
}

// The classes, the likeliest first; those that are present; and the answer in words.
function decide(probabilities) {
  const ranked = [...probabilities.keys()].sort((a, b) => probabilities[b] - probabilities[a]);
  const things = ranked.filter((index) => index !== model.background);
  let present = things.slice(0, 1);
  if (model.kind === "labels") present = things.filter((index) => probabilities[index] >= model.thresholds[index]);
  if (model.kind === "background" && 1 - probabilities[model.background] < model.thresholds[model.background]) present = [];
  const nothing = model.kind === "labels" ? "Nothing is present" : model.classes[model.background];
  const words = model.classes.filter((_, index) => present.includes(index)).join(", ") || nothing;
  return { ranked, present, words, shown: present[0] ?? things[0] };
}

// One class's cells, from 0 for cold to 1.
function heatOf(maps, index, probability, isPresent) {
  const cells = maps.dims[2] * maps.dims[3];
  const own = maps.data.slice(index * cells, (index + 1) * cells);
  const highest = (values) => values.reduce((a, b) => Math.max(a, b));
  if (model.kind === "one") {
    const mean = maps.data.reduce((a, b) => a + b) / maps.data.length;
    const span = Math.max(highest(maps.data) - mean, 1e-6);
    return own.map((value) => Math.max(0, value - mean) / span);
  }
  let strength = isPresent ? 1 : model.absentHeat * Math.min(1, probability / model.thresholds[index]);
  if (index === model.background) strength = 0;
  const peak = highest(own);
  return own.map((value) => strength * Math.max(0, 1 + (value - peak) / model.oddsDepth));
}

// For each pixel along an axis, the two cells that it lies between, and how far it is towards the second.
function between(axis, pixels, cells) {
  return Array.from({ length: pixels }, (_, pixel) => {
    const seen = ((pixel + 0.5) * model.size[axis]) / pixels;
    const place = Math.min(Math.max((seen - model.grid.offset[axis]) / model.grid.stride, 0), cells - 1);
    return { before: Math.floor(place), after: Math.ceil(place), part: place % 1 };
  });
}

function overlaid(image, heat, [rows, columns]) {
  const result = new ImageData(image.data.slice(), image.width, image.height);
  const across = between(1, image.width, columns);
  const mixed = (a, b, part) => a + (b - a) * part;
  const along = (row, x) => mixed(heat[row * columns + x.before], heat[row * columns + x.after], x.part);
  let at = 0;
  for (const y of between(0, image.height, rows)) {
    for (const x of across) {
      const colour = 4 * Math.floor(255 * mixed(along(y.before, x), along(y.after, x), y.part));
      const cover = model.palette[colour + 3] / 255;
      for (let channel = 0; channel < 3; channel++) {
        result.data[at + channel] = mixed(image.data[at + channel], model.palette[colour + channel], cover);
      }
      at += 4;
    }
  }
  return result;
}
