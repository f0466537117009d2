"""A loader's state: a position, and a fingerprint of what decided the stream up to there."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from grain_robot.core.corrections import Correction
from grain_robot.core.stage import LAST_POSITION
from grain_robot.errors import MALFORMED, DatasetError, StateError, abridged, describe, may_pass
from grain_robot.loading.advice import advice_on_edits
from grain_robot.loading.corrections import advice_on_corrections, corrections_in, preset_corrections_in
from grain_robot.loading.fingerprint import fingerprint_of
from grain_robot.order import fingerprint as orders
from grain_robot.order.edits import Edits
from grain_robot.order.shares import USUAL_BLOCK
from grain_robot.pipeline.pipeline import Pipeline

_log = logging.getLogger("grain_robot")
_PLAIN_VERSION = 3
WITH_HISTORIES = 4  # Only a state that holds what its run has taken in has this version.
_NEWEST_VERSION = WITH_HISTORIES
_FIRST_CORRECTED_VERSION = 3  # An earlier state was saved under the defaults that each `Correction` has mended.


def state_at(pipeline: Pipeline, position: int) -> dict[str, Any]:
    state, unread = _described(pipeline, position)
    if unread:
        _log.warning("This state cannot check some fields when it is restored: %s", next(iter(unread.values())))
    return state


def _described(
    pipeline: Pipeline, position: int, saved: Sequence[Any] = ()
) -> tuple[dict[str, Any], dict[tuple[int, str], DatasetError]]:
    """The state at a position, and the error of each field that could not be read for it.

    `saved` holds the datasets of a state that is being restored. The episodes that it left unchecked are not read.
    Datasets that have had no weight yet are left out, so that they can be added to a run later.
    """
    order, own_orders, shares, reached = orders.fingerprint_of(pipeline.order, position, pipeline.seed)
    used = [any(each[dataset] for _, each in shares) for dataset in range(len(pipeline.datasets))]
    count = len(used) - used[::-1].index(True)
    datasets: list[dict[str, Any] | None] = [None] * count
    unread: dict[tuple[int, str], DatasetError] = {}
    for number in itertools.compress(range(count), used):
        dataset, was = pipeline.datasets[number], saved[number] if number < len(saved) else None
        fingerprint, failures = fingerprint_of(dataset.at(reached), (was or {}).get("unchecked", ()))
        if dataset.edits.listed:
            fingerprint["edits"] = dataset.edits.before(reached)
        if dataset.on_damage == "redraw":
            fingerprint["on_damage"] = "redraw"
        if dataset.preset_corrections:
            fingerprint["corrections"] = [correction.name for correction in dataset.preset_corrections]
        datasets[number] = own_orders[number] | fingerprint
        unread |= {(number, name): error for name, error in failures.items()}
    state = {
        "version": _PLAIN_VERSION,
        "position": position,
        "seed": pipeline.seed,
        **order,
        "weights": [{"from": start, "shares": each[:count]} for start, each in shares],
        "datasets": datasets,
    }
    return state, unread


def position_in(pipeline: Pipeline, state: Mapping[str, Any], accepted: Sequence[str]) -> int:
    """The position that a saved state continues from, if it is of this stream or differs by `accepted` corrections."""
    try:
        require_known_version(state)
        version, position = state["version"], state["position"]
        if (
            version not in range(1, _NEWEST_VERSION + 1)
            or isinstance(position, bool)
            or position != int(position)
            or not 0 <= position <= LAST_POSITION
        ):
            raise ValueError(f"its version is {version!r} and its position {position!r}")
        ours, unread = _described(pipeline, int(position), list(state["datasets"]))
        differences = list(_differences(state, ours, pipeline))
        advice = "".join(advice_on_edits(state, ours, pipeline)) if differences else ""
        corrections = _new_corrections(state, ours, pipeline, accepted)
    except MALFORMED as error:
        raise not_a_state(error) from error
    if corrections:
        # A correction is the likely cause of any difference, so it takes the place of advice on edits.
        advice = advice_on_corrections(corrections, accepted, is_only_obstacle=not differences)
    if differences:
        raise StateError(
            f"The state belongs to another stream: {abridged(differences, 8)}. Restore the settings of the run that "
            f"saved it, or use seek() to go to a batch of this stream unchecked.{advice}"
        )
    if corrections:
        raise StateError(f"The state's run would go on with other samples than it had.{advice}")
    for (number, name), fault in unread.items():
        if name in state["datasets"][number]["fields"]:
            if may_pass(fault):
                raise DatasetError(f"The state cannot be checked against the data now. {fault}") from fault
            _log.warning("The state was not checked against the field %r: %s", name, fault)
    return int(position)


def require_known_version(state: Mapping[str, Any]) -> None:
    version = state["version"]
    if type(version) is int and version > _NEWEST_VERSION:
        raise StateError(
            f"The state has version {version}, and this grain_robot reads up to {_NEWEST_VERSION}. Upgrade it."
        )


def not_a_state(error: Exception) -> StateError:
    return StateError(
        f"This is not a state from a loader's get_state(): {describe(error)}. The iterator of a chain has "
        "Grain's own state, which a loader cannot take. Upgrade grain_robot if a later release wrote it."
    )


def is_from_before_corrections(state: Mapping[str, Any]) -> bool:
    return state["version"] < _FIRST_CORRECTED_VERSION


def _new_corrections(
    saved: Mapping[str, Any], ours: Mapping[str, Any], pipeline: Pipeline, accepted: Sequence[str]
) -> list[Correction]:
    """The corrections that the state's run did not have, and that the user has not accepted."""
    pairs = enumerate(zip(saved["datasets"], ours["datasets"], strict=False))
    used = {number: (was, now) for number, (was, now) in pairs if was is not None and now is not None}
    if is_from_before_corrections(saved):
        found = corrections_in(pipeline, used)
    else:
        found = []
        for number, (was, _) in used.items():
            found += preset_corrections_in(pipeline.datasets[number], was.get("corrections", []))
    if all(was["anchors_digest"] == now["anchors_digest"] for was, now in used.values()):
        found = [each for each in found if not each.moves_anchors]
    return [each for each in dict.fromkeys(found) if each.name not in accepted]


def _differences(saved: Mapping[str, Any], ours: Mapping[str, Any], pipeline: Pipeline) -> Iterator[str]:
    for name in ("seed", "order", "batch_size", "stages", "changes"):
        was = saved[name] if name in ("seed", "order") else saved.get(name)
        if was != ours.get(name):
            yield f"{name} was {was} and is {ours.get(name)}"
    if saved.get("blocks") != ours.get("blocks"):
        was, now = (abridged(mix["block"] for mix in state.get("blocks", ())) for state in (saved, ours))
        yield f"the mixture's block was {was or USUAL_BLOCK} and is {now or USUAL_BLOCK}"
    if list(saved["weights"]) != ours["weights"] and ours["order"] != "concat":
        was, now = ("; ".join(f"{e['shares']} from {e['from']}" for e in each["weights"]) for each in (saved, ours))
        yield f"the weights were {was} and are {now} (to reweight a run, use mix's `changes` at its position)"
    if len(saved["datasets"]) != len(ours["datasets"]):
        yield f"there were {len(saved['datasets'])} datasets and are {len(ours['datasets'])}"
    for number, (was, now) in enumerate(zip(saved["datasets"], ours["datasets"], strict=False)):
        name = f"dataset {pipeline.label(number)}"
        if was is None or now is None:
            if was != now:
                yield f"{name} had or has no weight"
            continue
        if list(was.get("edits", [])) != now.get("edits", []):
            before, after = (Edits.from_state(each.get("edits", [])) for each in (was, now))
            where = f"new ones go at position {ours['position']} or later"
            yield f"the edits of {name} so far were {before} and are {after} ({where})"
        dataset = pipeline.datasets[number]
        if moved := [
            had
            for at, had in dataset.edits.growths[: dataset.edits.listed_growths]
            if at >= ours["position"] and dataset.growth_moves_episodes(had)
        ]:
            yield f"the split of {name} has moved some of its first {moved[0]} episodes, as it lacks stable=True"
        if undone := [each for each in was.get("corrections", []) if each not in now.get("corrections", [])]:
            yield f"{name} had the corrections {undone}, which its settings now undo"
        if was.get("sampler") != now.get("sampler"):
            yield f"{name} has another sampler, or other weights"
        if was.get("stages") != now.get("stages"):
            before, after = (each.get("stages", f"shuffle={each['shuffle']}") for each in (was, now))
            yield f"the order of {name} was {before} and is {after}"
        elif was["shuffle"] != now["shuffle"]:
            yield f"shuffle was {was['shuffle']} and is {now['shuffle']} for {name}"
        if (was["anchors"], was["anchors_digest"]) != (now["anchors"], now["anchors_digest"]):
            counts = f"{was['anchors']} then, {now['anchors']} now"
            yield f"{name} has other anchors ({counts}), so its filters, split or episodes differ"
        elif was["samples"] != now["samples"]:
            yield f"an epoch of {name} was {was['samples']} samples and is {now['samples']}"
        elif list(was.get("unchecked", [])) != now.get("unchecked", []):
            _log.warning(
                "The state was not checked against the values of %s, as some are in excluded or lost episodes.", name
            )
        else:
            # A converted copy may hold only some of the fields.
            shared = sorted(was["fields"].keys() & now["fields"].keys())
            changed = [field for field in shared if was["fields"][field] != now["fields"][field]]
            if is_from_before_corrections(saved):  # A corrected field is reported as that.
                changed = [field for field in changed if not dataset.stored._column_of(field).corrections()]
            if changed or (was["fields"] and now["fields"] and not shared):
                yield f"{name} holds other data in {abridged(changed) or 'every field'}"
