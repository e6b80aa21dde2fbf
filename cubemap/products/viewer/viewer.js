// The map is drawn on its own grid, so that no pixel is warped: a LatLng is a row and a column.
"use strict";

const element = (id) => document.getElementById(id);
const [width, height, metresAcross, metresDown] = JSON.parse(element("map").dataset.grid);
const whole = L.latLngBounds([0, 0], [height, width]);
const ZOOMS = { minZoom: Math.min(Math.floor(Math.log2(256 / Math.max(width, height))), 0), maxZoom: 6 };

const map = L.map("map", {
  ...ZOOMS,
  crs: L.extend({}, L.CRS.Simple, {
    transformation: new L.Transformation(1, 0, metresDown / metresAcross, 0),
    distance: (a, b) => Math.hypot((a.lng - b.lng) * metresAcross, (a.lat - b.lat) * metresDown),
  }),
  zoomSnap: 0.25,
  preferCanvas: true,
}).fitBounds(whole, { padding: [12, 12] });
L.control.scale({ imperial: false }).addTo(map);

function boxQuery(first, last) {
  return new URLSearchParams({ left: first.lng, top: first.lat, right: last.lng, bottom: last.lat });
}

// Each call drops the request before it, whose late answer would replace the new one.
function latestOnly(show) {
  let request;
  return async (url) => {
    request?.abort();
    request = new AbortController();
    try {
      const reply = await fetch(url, { signal: request.signal });
      const text = await reply.text();
      if (!reply.ok) throw new Error(text);
      element("fault").textContent = "";
      show(text);
    } catch (error) {
      if (error.name !== "AbortError") element("fault").textContent = error.message;
    }
  };
}

const Tiles = L.TileLayer.extend({
  getTileUrl({ x, y, z }) {
    const corner = (step) => map.unproject(L.point(x + step, y + step).multiplyBy(256), z);
    return `${document.querySelector("[name=layer]:checked").value}.png?${boxQuery(corner(0), corner(1))}`;
  },
});
let tiles;

function showLayer() {
  tiles?.remove();
  tiles = new Tiles("", { ...ZOOMS, bounds: whole }).addTo(map);
}
element("layers").addEventListener("change", showLayer);
showLayer();

const outlines = L.geoJSON([], { interactive: false, style: { color: "#1d2a25", weight: 0.6, opacity: 0.7, fill: false } });
const loadParcels = latestOnly((text) => {
  const shapes = JSON.parse(text);
  outlines.clearLayers().addData(shapes ?? []);
  element("parcel-count").textContent = shapes ? `${shapes.length} in view` : "zoom in to see them";
});

function showParcels() {
  if (!element("parcels")?.checked) return outlines.remove();
  outlines.addTo(map);
  const view = map.getBounds();
  loadParcels(`parcels?${boxQuery(view.getSouthWest(), view.getNorthEast())}`);
}
element("parcels")?.addEventListener("change", showParcels);
map.on("moveend", showParcels);
showParcels();

const marker = L.circleMarker([0, 0], { radius: 7, color: "#fff", fillColor: "#1d2a25", fillOpacity: 1, interactive: false });
// The server has escaped every value in this HTML.
const loadPixel = latestOnly((html) => (element("pixel").innerHTML = html));
map.on("click", ({ latlng }) => {
  marker.setLatLng(latlng).addTo(map);
  loadPixel(`pixel?col=${latlng.lng}&row=${latlng.lat}`);
});
