// What the export tells the page, and what the page and its worker tell each other.

/** The model, as web_page.py describes it. */
interface Model {
  channels: number;
  height: number;
  width: number;
  classes: string[];
  guidance: number;
  canBeGuided: boolean;
  clipsEstimates: boolean;
  /** The first noisy image is standard normal noise times this. */
  firstScale: number;
  calls: Call[];
  /** Whether each class has noises of its own. */
  hasNoiseByClass: boolean;
  /** Evenly spread values of what the network makes of a test pattern at this level, as torch computed them. */
  probe: { halfLogsnr: number; values: number[] };
  inputs: Inputs | null;
  /** Its graphs, and the file "weights" that they share. The graph "palette.onnx" finishes pixel art. */
  files: Record<string, Place>;
  /** Each backend's module and its WebAssembly. */
  runtimes: Record<Backend, Place[]>;
}

/** One call of the denoiser, and the sum that follows it. See recurrence.py. */
interface Call {
  graph: string;
  halfLogsnr: number;
  isGuided: boolean;
  /** Of this call's noisy and clean images, of the last call's, and of fresh noise. */
  weights: number[];
  freshStep: number;
}

/** How an image-to-image model reads its inputs. See config/inputs.py. */
interface Inputs {
  task: "pairs" | "upscale" | "colour" | "inpaint";
  channels: number;
  factor: number;
  growth: number;
  filter: Filter | "auto" | "labels";
  white: number;
  scale: number;
  largestSide: number | null;
  isPadded: boolean;
  background: string;
}

type Backend = "wasm" | "webgpu";
type Filter = "nearest" | "box" | "bilinear" | "bicubic" | "lanczos";
type Download = { url: string; integrity: string };
type Place = Download | { scripts: string[] };
/** A file as the worker gets it: still to be downloaded, or as the parts of its gzip in base64. */
type Packed = Download | { parts: string[] };

interface Size {
  width: number;
  height: number;
}

/** Bytes, as [height, width, channels]. */
interface Pixels extends Size {
  channels: number;
  data: Uint8ClampedArray;
}

/** Floats, as [channels, height, width]. Images are in -1..1. */
type Planes = Float32Array;

/** One picture of `ddpm-trainer sample`, with its part in a mix. The squares of a mix's weights sum to 1. */
interface Source {
  /** In decimal digits, since a seed has 63 bits. */
  seed: string;
  index: number;
  /** The number of a class, or -1 for none. */
  label: number;
  weight: number;
}

/** A line or a box. Its points are shares of the picture's sides, and its thickness a share of the longer side. */
interface Stroke {
  shape: "line" | "box";
  colour: string;
  thickness: number;
  points: [x: number, y: number][];
}

/** A picture for an image-to-image model, with what has been painted on it. */
interface Given {
  file: Blob;
  strokes: Stroke[];
  /** At which it is read. */
  size: Size;
  /** At which the model sees it. */
  workingSize: Size;
}

/** One picture to draw. */
interface Job {
  mix: Source[];
  guidance: number;
  given?: Given;
}

/** The model's estimate of the clean image, for a picture or a tile of the model's own size. */
type Denoiser = (noisy: Planes, call: Call, told: Record<string, Planes>) => Promise<Planes>;

/** Takes the share of a job that is done, and a way to get the picture so far. It throws if the job was stopped. */
type Reporter = (share: number, preview: () => Pixels) => Promise<void>;

type ToWorker =
  | { kind: "start"; model: Model; backend: Backend; runtime: Packed[]; files: Record<string, Packed> }
  | { kind: "draw"; job: Job }
  | { kind: "stop" };

/** Each message to the worker brings a port, on which these come back. The last is "done" or "failed". */
type FromWorker =
  | { kind: "progress"; share: number; preview: Blob | null }
  | { kind: "done"; picture: Blob | null }
  | { kind: "failed"; name: string; message: string };
