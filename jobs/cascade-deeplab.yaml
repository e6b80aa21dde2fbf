# "Cascade DeepLab Net: A Method for Accurate Extraction of Fragmented Cultivated Land in Mountainous
# Areas Based on a Cascaded Network": RGB at 0.54 m. Any georeferenced images will do.
sources:
  aerial: {files: "images/*.tif"}
labels: {path: "masks/*.tif", classes: {0: other, 1: cropland}}
model:
  kind: cascade-deeplab
  # Xception from random weights, SGD at 0.01, 100 epochs, batches of 12 patches of 256 pixels.
  # Without this line, the encoders are pretrained ResNet-50s.
  recipe: paper
  # The ablations: the first gives the paper's D2, the first two D1, and all three DeepLabV3+.
  # refiner: false      # It is binary, and takes about 95% of the arithmetic.
  # sam: false
  # srm: false
output: out/cropland
