# "UNet-DFH: A Semantic Segmentation Network Combining Multi-Scale Edge Fusion and
# Attention-Deformable Modules for Sugarcane Mapping in Heterogeneous Karst Regions": Chongzuo, 2024.
# The paper's labels are not public. Put your own outline and polygons beside this file.
region: chongzuo.gpkg
period: {start: 2024-10-17, end: 2024-12-04, step_days: 12}
sources:
  s2:
    catalog: earth-search
    collection: sentinel-2-l2a
    bands: [B02, B03, B04, B08]
  s1:                   # Remove this source and `fusion` for the optical baseline.
    catalog: planetary-computer
    collection: sentinel-1-rtc
    bands: [vv]
    speckle: refined-lee
# Label what is not sugarcane too: a pixel outside every polygon teaches nothing.
labels: {path: fields.gpkg, column: crop}
model:
  kind: unet-dfh        # The paper's baseline is kind: unet, with this same recipe.
  recipe: paper         # Adam at 1e-4, 100 epochs, batches of 4 patches of 256 pixels.
  seed: 42
  dates: [2024-11-10]   # Maturity. The paper's tillering date is 5 March.
  fusion: mcanet        # As published. The default, stack, gives the network the radar itself.
  cloud_augmentation: false   # With true, MCANet has a reason to use the radar.
  # The ablations:
  # msef: false
  # gaussian: false     # One branch of MSEF
  # edges: false        # The other
  # adfm: false
output: out/chongzuo-2024
