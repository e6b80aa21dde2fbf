"""The job file of the simulated county."""

NOTE = "Simulated data: the imagery, fields and surveys were generated, and describe no real place."

_JOB = """\
# {note}
# Written by `cubemap demo`. Edit it and run it again with `cubemap run`.
region: {inputs}/region.gpkg
period: {{start: {year}-01-01, end: {year}-12-31, step_days: 12}}
sources:
  s1:
    catalog: {inputs}/catalog/catalog.json
    collection: sentinel-1-rtc
    bands: [vv, vh]
{optical}\
labels: {{path: {inputs}/labels.gpkg, column: crop}}
model: {{kind: forest, trees: 500}}
parcels: {{method: multiresolution}}  # Or the known fields: {{path: {inputs}/fields.gpkg}}
reference: {{path: {inputs}/reference.gpkg, column: crop, design: random}}
zones: {{path: {inputs}/zones.gpkg, column: name}}
products:
  title: Simulated county, {year}
  note: "{note}"
output: .
"""
_OPTICAL = """\
  s2:
    catalog: {inputs}/catalog/catalog.json
    collection: sentinel-2-l2a
    bands: [B11, NDVI]
"""


def job_text(inputs: str, year: int, optical: bool) -> str:
    source = _OPTICAL.format(inputs=inputs) if optical else ""
    return _JOB.format(note=NOTE, inputs=inputs, year=year, optical=source)
