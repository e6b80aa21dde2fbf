# "ES-Net Empowers Forest Disturbance Monitoring: Edge-Semantic Collaborative Network for Canopy Gap
# Mapping": drone RGB at 3.9 cm. The paper's images are not public; any georeferenced ones will do.
sources:
  drone: {files: "flight/*.tif"}    # An alpha band marks missing pixels.
labels: {path: "masks/*.tif", classes: {0: forest, 1: gap}}
model:
  kind: es-net
  # SGD at 1e-4, up to 50 epochs with a patience of 5, batches of 4 patches of 512 pixels.
  # Without this line, AdamW and one cycle learn in far fewer steps.
  recipe: paper
  # The ablations. With both, this is the paper's U-Net.
  # attention: false
  # edges: false
# resources: {gpus: 2}              # Wait for GPUs that an autoscaler has yet to start.
output: out/gaps
