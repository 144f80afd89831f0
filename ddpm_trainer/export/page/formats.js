// Writing PNG and zip files. A canvas would round the colours of transparent pixels, and some browsers add noise to it.

const PNG_SIGNATURE = Uint8Array.of(137, 80, 78, 71, 13, 10, 26, 10);
/** @type {Record<number, number>} */
const PNG_COLOUR_TYPES = { 1: 0, 3: 2, 4: 6 };

/**
 * Return a PNG file, with a text chunk for each note.
 * @param {Pixels} pixels @param {Record<string, string | number>} notes
 */
export async function toPng({ data, width, height, channels }, notes = {}) {
  // Each row begins with the number of its filter. Filter 2 stores the difference from the row above.
  const stride = width * channels;
  const rows = new Uint8Array(height * (stride + 1)).fill(2);
  for (let y = 0, place = 0; y < height; y++) {
    for (let x = 0; x < stride; x++, place++) rows[place + y + 1] = data[place] - (y ? data[place - stride] : 0);
  }
  const deflated = await new Response(new Blob([rows]).stream().pipeThrough(new CompressionStream("deflate"))).blob();
  const chunks = await Promise.all([
    pngChunk("IHDR", bigEndian(width), bigEndian(height), Uint8Array.of(8, PNG_COLOUR_TYPES[channels], 0, 0, 0)),
    ...Object.entries(notes).map(([key, value]) => pngChunk("tEXt", `${key}\0${value}`)),
    pngChunk("IDAT", deflated),
    pngChunk("IEND"),
  ]);
  return new Blob([PNG_SIGNATURE, ...chunks], { type: "image/png" });
}

/** @param {string} name @param {BlobPart[]} content */
async function pngChunk(name, ...content) {
  const body = new Blob([name, ...content]);
  return new Blob([bigEndian(body.size - name.length), body, bigEndian(await crc32(body))]);
}

/**
 * Return a zip file that stores some files as they are. Their names must be in ASCII.
 * @param {File[]} files
 */
export async function toZip(files) {
  const now = new Date();
  const time = (now.getHours() << 11) | (now.getMinutes() << 5);
  const date = ((now.getFullYear() - 1980) << 9) | ((now.getMonth() + 1) << 5) | now.getDate();
  const [entries, records] = /** @type {Blob[][]} */ ([[], []]);
  let offset = 0;
  for (const file of files) {
    const { name, size } = file;
    // The version needed, no flags and no compression; the checksum and both sizes; no extra field.
    const facts = [shorts(10, 0, 0, time, date), longs(await crc32(file), size, size), shorts(name.length, 0)];
    const entry = new Blob(["PK\x03\x04", ...facts, name, file]);
    entries.push(entry);
    records.push(new Blob(["PK\x01\x02", shorts(10), ...facts, shorts(0, 0, 0), longs(0, offset), name]));
    offset += entry.size;
  }
  const directory = new Blob(records);
  const end = ["PK\x05\x06", shorts(0, 0, files.length, files.length), longs(directory.size, offset), shorts(0)];
  return new Blob([...entries, directory, ...end], { type: "application/zip" });
}

/** @param {number} value */
const bigEndian = (value) => Uint8Array.of(value >> 24, value >> 16, value >> 8, value);
/** @param {number[]} values */
const shorts = (...values) => Uint16Array.from(values);
/** @param {number[]} values */
const longs = (...values) => Uint32Array.from(values);

const CRC_OF_BYTES = new Uint32Array(256).map((_, byte) => {
  let crc = byte;
  for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0xedb88320 : 0);
  return crc;
});

/** @param {Blob} content */
async function crc32(content) {
  const bytes = new Uint8Array(await content.arrayBuffer());
  return ~bytes.reduce((crc, byte) => CRC_OF_BYTES[(crc ^ byte) & 255] ^ (crc >>> 8), -1);
}
