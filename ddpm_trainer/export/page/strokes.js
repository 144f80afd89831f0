// Painting a mask or a sketch: on the screen, and again at the picture's full size for the model.

/**
 * @param {CanvasRenderingContext2D | OffscreenCanvasRenderingContext2D} context
 * @param {Stroke[]} strokes
 */
export function paintStrokes(context, strokes) {
  const { width, height } = context.canvas;
  context.lineCap = context.lineJoin = "round";
  for (const { shape, colour, thickness, points } of strokes) {
    const places = points.map(([x, y]) => [x * width, y * height]);
    const [[left, top], [right, bottom]] = [places[0], places[places.length - 1]].map((place) => place.map(Math.round));
    context.strokeStyle = context.fillStyle = colour;
    if (shape === "box") {
      context.fillRect(left, top, right - left, bottom - top);
      continue;
    }
    context.lineWidth = thickness * Math.max(width, height);
    context.beginPath();
    context.moveTo(places[0][0] + 0.01, places[0][1]); // a line of no length would leave no dot
    for (const [x, y] of places) context.lineTo(x, y);
    context.stroke();
  }
}
