"""The whole radar job from ready-made parts, with their best settings and all cores.

    python -m benchmarks.ready_made CATALOG LABELS OUTPUT [--parcels]

odc-stac reads, Savitzky-Golay smooths, zarr stores, scikit-learn grows 500 trees and ONNX Runtime
serves them. With parcels, SLIC segments the 12 most important layers and each segment votes.
"""

import argparse
import os
from pathlib import Path

import dask.array as da
import geopandas
import numpy as np
import odc.stac
import onnxruntime
import pystac
import xarray as xr
from odc.geo.cog import write_cog
from odc.geo.xr import wrap_xr
from scipy.signal import savgol_filter
from skimage.segmentation import slic
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier

BANDS = ["vv", "vh"]
CHUNK = 1024
TREES = 500
SEGMENT_PIXELS = 25
"""This and SLIC's other settings are about the most accurate on the default county."""


def load_decibels(items: list[pystac.Item], **options) -> xr.Dataset:
    cube = odc.stac.load(items, BANDS, chunks={"x": 2048, "y": 2048}, **options)
    return cube.copy(data={band: 10 * da.log10(_positive(cube[band].data)) for band in BANDS})


def _positive(values: da.Array) -> da.Array:
    return da.where(values > 0, values, np.float32("nan"))


def smooth(block: np.ndarray) -> np.ndarray:
    """Seven dates at 12 days span the same 80 days as the LOESS window."""
    return savgol_filter(block, 7, 2, axis=0, mode="nearest")


def build_cube(catalog: Path, store: Path) -> tuple[da.Array, object]:
    items = list(pystac.Catalog.from_file(catalog).get_items(recursive=True))
    cube = load_decibels([item for item in items if "vv" in item.assets])
    bands = [cube[band].data.rechunk((-1, CHUNK, CHUNK)) for band in BANDS]
    features = da.concatenate([band.map_blocks(smooth, dtype="float32") for band in bands])
    features.to_zarr(str(store))
    return da.from_zarr(str(store)), cube.odc.geobox


def train(features: da.Array, geobox, labels: Path) -> RandomForestClassifier:
    points = geopandas.read_file(labels).to_crs(geobox.crs.wkt)
    cols, rows = np.floor(~geobox.transform @ (points.geometry.x, points.geometry.y)).astype(int)
    samples = features.vindex[:, rows, cols].compute()
    return RandomForestClassifier(TREES, n_jobs=-1, random_state=0).fit(samples, points["crop"])


def predict(features: da.Array, forest: RandomForestClassifier) -> np.ndarray:
    example = np.zeros((1, features.shape[0]), np.float32)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Dask runs one block a core.
    graph = to_onnx(forest, example, options={"zipmap": False}).SerializeToString()
    session = onnxruntime.InferenceSession(graph, options)

    def classify(block: np.ndarray) -> np.ndarray:
        pixels = np.ascontiguousarray(block.reshape(len(block), -1).T)
        batches = np.array_split(pixels, max(len(pixels) // 16_384, 1))
        shares = np.vstack([session.run(["probabilities"], {"X": each})[0] for each in batches])
        layers = [shares.argmax(axis=1), 100 * shares.max(axis=1)]
        return np.array(layers, np.uint8).reshape(2, *block.shape[1:])

    whole = features.rechunk((-1, CHUNK // 2, CHUNK // 2))
    return whole.map_blocks(classify, chunks=(2, *whole.chunks[1:]), dtype="uint8").compute()


def vote(
    features: da.Array,
    forest: RandomForestClassifier,
    classes: np.ndarray,
    segment_pixels: int = SEGMENT_PIXELS,
) -> np.ndarray:
    def vote_in_block(layers: np.ndarray, block: np.ndarray) -> np.ndarray:
        segments = segment(layers, segment_pixels)
        n_classes = len(forest.classes_)
        pairs = (segments * n_classes + block).ravel()
        votes = np.bincount(pairs, minlength=(segments.max() + 1) * n_classes)
        return votes.reshape(-1, n_classes).argmax(axis=1).astype(np.uint8)[segments]

    layers = features[np.sort(np.argsort(forest.feature_importances_)[-12:])].rechunk({0: -1})
    blocks = da.from_array(classes, chunks=layers.chunks[1:])
    return da.map_blocks(vote_in_block, layers, blocks, drop_axis=0, dtype="uint8").compute()


def segment(layers: np.ndarray, segment_pixels: int) -> np.ndarray:
    count = max(layers[0].size // segment_pixels, 1)
    return slic(layers, count, compactness=0.15, sigma=0.5, channel_axis=0, convert2lab=False)


def run(catalog: Path, labels: Path, output: Path, *, parcels: bool) -> list[str]:
    """Write map.tif, pixel_map.tif and confidence.tif, and return the classes."""
    output.mkdir(parents=True)
    features, geobox = build_cube(catalog, output / "cube.zarr")
    forest = train(features, geobox, labels)
    classes, confidence = predict(features, forest)
    final = vote(features, forest, classes) if parcels else classes
    for name, values in {"map": final, "pixel_map": classes, "confidence": confidence}.items():
        raster = wrap_xr(values, geobox, nodata=255)
        write_cog(raster, output / f"{name}.tif", num_threads=os.cpu_count())
    return list(forest.classes_)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for argument in ("catalog", "labels", "output"):
        parser.add_argument(argument, type=Path)
    parser.add_argument("--parcels", action="store_true")
    run(**vars(parser.parse_args()))
