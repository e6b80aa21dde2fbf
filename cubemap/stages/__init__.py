"""What the pipeline does with a job around the work of the folders above."""

STAGES = ("cube", "prepare", "train", "classify", "parcels", "assess", "publish")
