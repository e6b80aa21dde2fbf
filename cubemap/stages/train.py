"""The train stage: all that is learnt is learnt here, and saved with the model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubemap import __version__
from cubemap.cube.layers import Versions
from cubemap.cube.stack import Stack
from cubemap.cube.stored import Stored
from cubemap.job.models import ForestSettings
from cubemap.job.networks import NetworkSettings
from cubemap.models import cards
from cubemap.models.bundle import CARD, Card, Model, SourceCard, load_model
from cubemap.models.classifiers import FOREST_FILE
from cubemap.models.contract import Trained
from cubemap.prepare.stage import preparation
from cubemap.runtime.fingerprints import fingerprint
from cubemap.runtime.progress import say
from cubemap.runtime.runner import Runner
from cubemap.samples.collect import collect_samples
from cubemap.samples.gaps import missing_limits
from cubemap.samples.labels import Labels
from cubemap.samples.pixels import Samples
from cubemap.stages.cubes import stack_of
from cubemap.stages.preflight import Inputs


def train(runner: Runner, inputs: Inputs, prepared: dict[str, Stored]) -> Model:
    """The job's saved model, or the one that its labels give. It is kept aside until published."""
    if inputs.saved:
        say(f"train: using the saved {inputs.saved.card.kind}")
        return inputs.saved
    job, labels = inputs.job, inputs.labels
    assert labels is not None
    stack, versions = stack_of(prepared)
    folder = runner.work / "model"
    parcels = job.parcels and job.parcels.model_dump(exclude={"geopackage", "path"})
    supplied = inputs.parcels and inputs.parcels.version
    settings = (job.model, getattr(job.model, "weights_version", None), inputs.period)
    key = fingerprint(settings, labels.version, stack.features, versions.of())

    def fit_and_save() -> None:
        _fit(runner, inputs, labels, stack, versions, key).save(folder)

    if folder.version(CARD) is None:
        runner.ledger("train").clear()
    runner.once("train", fingerprint(key, parcels, supplied, labels.warnings), fit_and_save)
    model = load_model(folder)
    runner.warn(*model.card.warnings)
    return model


def _fit(
    runner: Runner, inputs: Inputs, labels: Labels, stack: Stack, versions: Versions, key: str
) -> Model:
    from cubemap.models.parcel_rule import learn_parcel_rule
    from cubemap.samples.splits import spatial_folds

    job, settings = inputs.job, inputs.job.model
    assert isinstance(settings, ForestSettings | NetworkSettings)
    samples, warnings = collect_samples(runner, stack, versions, labels, settings.seed)
    folds = spatial_folds(samples, settings.seed)
    if isinstance(settings, ForestSettings):
        trained, held_out = _fit_forest(settings, stack, samples, folds, labels.classes)
    else:
        from cubemap.models.networks.training import train_network

        trained = train_network(runner, settings, job.resources, stack, versions, labels, key)
        held_out = None
    columns = [stack.features.index(feature) for feature in trained.features]
    stack = replace(stack, features=trained.features)
    samples = replace(samples, values=samples.values[:, columns])
    described = {"profiles": cards.class_profiles(stack, samples, labels.classes)}
    card = Card(
        cubemap_version=__version__,
        kind=settings.kind,
        classes=list(labels.classes),
        resolution_m=stack.grid.resolution_m,
        period=inputs.period.model_dump(mode="json") if inputs.period else None,
        sources=_source_cards(inputs, stack, samples),
        features=list(trained.features),
        settings=settings.model_dump(mode="json"),
        training=cards.label_counts(samples, labels.classes) | described | trained.training,
        validation=trained.validation,
        warnings=[*warnings, *trained.warnings],
    )
    if job.parcels is None:
        return Model(card, trained.files)
    rule, files = learn_parcel_rule(
        runner, job.parcels, inputs.parcels, stack, versions, samples, folds, held_out, card
    )
    return Model(card.model_copy(update={"parcels": rule}), trained.files | files)


def _fit_forest(
    settings: ForestSettings,
    stack: Stack,
    samples: Samples,
    folds: NDArray[np.int64],
    classes: tuple[str, ...],
) -> tuple[Trained, NDArray[np.float32]]:
    """Validate on held-out blocks, then fit on all labels."""
    from cubemap.models.forest.importance import fit_with_importance
    from cubemap.models.validation import cross_validate, scores

    say(f"train: {settings.trees} trees, {len(samples):,} pixels, {len(stack.features)} features")
    growth: dict[str, Any] = settings.model_dump(include={"trees", "seed"})
    growth["n_classes"] = len(classes)
    held_out = cross_validate(samples.values, samples, folds, **growth)
    validation = scores(held_out, samples, classes)
    if validation:
        validation |= {"method": "spatial blocks", "folds": len(np.unique(folds))}
        say(f"train: {validation['overall']:.1%} right on held-out blocks")
    forest, decreases = fit_with_importance(
        samples.values, samples.classes, samples.weights, **growth
    )
    trained = Trained(
        files={FOREST_FILE: forest.to_bytes()},
        features=stack.features,
        training={"importance": cards.importance_rows(stack, decreases)},
        validation=validation,
        warnings=[] if validation else ["The labels are too few to hold any out for validation."],
    )
    return trained, held_out


def _source_cards(inputs: Inputs, stack: Stack, samples: Samples) -> dict[str, SourceCard]:
    described = {}
    for name, limit in missing_limits(samples.values.T, stack.features).items():
        series, plan = stack.series[name], inputs.plans[name]
        used = {feature.band for feature in stack.features if feature.source == name}
        passes = plan.series.times
        described[name] = SourceCard(
            sensor=series.sensor,
            bands=[band for band in series.bands if band.name in used],
            preparation=preparation(plan.source),
            timeline=cards.timeline(stack, name),
            seen=(min(passes).date(), max(passes).date()) if series.is_dated else None,
            missing_limit=limit,
            orbit_levels=series.notes.get("orbit_levels", {}),
        )
    return described
