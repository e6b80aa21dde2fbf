# "Parcel-Based Sugarcane Mapping Using Smoothed Sentinel-1 Time Series Data": Suixi County, 2018.
# The paper's survey is not public. Put your own outline, labels and reference beside this file.
region: suixi.gpkg
period: {start: 2018-01-01, end: 2018-12-31, step_days: 12}
sources:
  s1:
    catalog: planetary-computer
    collection: sentinel-1-rtc
    bands: [vv, vh]
    # The paper compares this with composites: try {method: mean, by: month}.
    smooth: {method: loess, radius_days: 40, degree: 2}
labels: {path: survey.gpkg, column: crop}
model: {kind: forest, trees: 500}
parcels:
  method: multiresolution
  layers: dates       # Three important dates, as in the paper. The default is components.
  shape: 0.6
  compactness: 0.6
  rule: vote          # The default tries a forest on each parcel's mean series too.
  # The paper's scale of 50 holds only in its own units. Left out, it is chosen from the data.
reference: {path: check.gpkg, column: crop}   # Add design: for areas with intervals.
output: out/suixi-2018
