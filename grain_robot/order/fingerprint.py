"""An order's part of a saved state. Old states must keep matching, so nothing here may change its result."""

from typing import Any, NamedTuple

from grain_robot.core.stage import ENDLESS
from grain_robot.order.base import Order, unwrapped
from grain_robot.order.combined import Combination, Concatenated, Mixed
from grain_robot.order.counts import shares_before
from grain_robot.order.excluding import Excluding
from grain_robot.order.growing import Growing
from grain_robot.order.lanes import InLanes
from grain_robot.order.pooling import KeyedByIndex
from grain_robot.order.shares import USUAL_BLOCK
from grain_robot.order.sliced import Sliced


class Fingerprint(NamedTuple):
    """What a saved state must agree on, up to its position.

    Attributes:
        whole: Of the whole run.
        datasets: Of each dataset. An order that a preset can give has only `shuffle`, and any other lists its `stages`.
        shares: The datasets' shares from the start, and from each change so far.
        reached: The position before which edits have taken effect. If a later stage reorders the stream, any may have.
    """

    whole: dict[str, Any]
    datasets: list[dict[str, Any]]
    shares: list[tuple[int, list[float]]]
    reached: int


def fingerprint_of(order: Order, position: int, seed: int) -> Fingerprint:
    reached = ENDLESS if _moves_edits(order) else position
    moves = _moves(order, reached, run_so_far=(position, seed))
    whole: dict[str, Any] = {"order": "concat" if isinstance(order.root, Concatenated) else "epochs"}
    if not order.root.members:
        own = _of_dataset(order, moves, reached)
        if (lanes := order.find(InLanes)) is not None:
            whole = {"order": "contiguous", "batch_size": lanes.batch_size}
            own["shuffle"] = lanes.shuffles
        return Fingerprint(whole, [own], [(0, [1.0])], reached)
    if moves:
        whole["stages"] = moves
    # If a mixture is reordered, any of its changes may already have been reached.
    is_reordered = bool(moves) or _reorders_an_inner_combination(order)
    changed_before = ENDLESS if is_reordered else position
    changes = _changes(order, changed_before)
    # The shares do not say which mixture changed, and a change starts that one's pattern anew.
    if any(change["member"] for change in changes):
        whole["changes"] = changes
    if blocks := _blocks(order, changed_before):
        whole["blocks"] = blocks
    return Fingerprint(whole, _of_members(order.root, reached), shares_before(order, changed_before), reached)


def _changes(order: Order, position: int, path: tuple[int, ...] = ()) -> list[dict[str, Any]]:
    """The changes of weights before a position. Each has the places of the members that lead to its mixture."""
    root = order.root
    if not isinstance(root, Combination):
        return []
    found: list[dict[str, Any]] = []
    for start, _ in root.weights_from()[1:]:
        if start < position:
            found.append({"from": start, "member": list(path)})
    for place, member in enumerate(root.members):
        found += _changes(member, position, (*path, place))
    return found


def _blocks(order: Order, position: int, path: tuple[int, ...] = ()) -> list[dict[str, Any]]:
    """The blocks that are not of the usual size, of the mixtures that have drawn from several members so far."""
    root = order.root
    if not isinstance(root, Combination):
        return []
    so_far = [weights for start, weights in root.weights_from() if start < max(position, 1)]
    found: list[dict[str, Any]] = []
    if isinstance(root, Mixed) and root.block != USUAL_BLOCK and any(sum(map(bool, some)) > 1 for some in so_far):
        found.append({"block": root.block, "member": list(path)})
    for place, member in enumerate(root.members):
        if any(weights[place] for weights in so_far):
            found += _blocks(member, position, (*path, place))
    return found


def _of_dataset(order: Order, moves: list[dict[str, Any]], reached: int) -> dict[str, Any]:
    growing = order.find(Growing)
    size = (order if growing is None else growing.era_in_a_state(reached)).root.length
    if moves in ([], [{"shuffle": size}]):
        return {"shuffle": bool(moves)}
    return {"shuffle": None, "stages": moves}


def _of_members(combination: Order, reached: int) -> list[dict[str, Any]]:
    found = []
    for member in combination.members:
        moves = _moves(member, reached)
        if member.root.members:
            found += _of_inner_combination(member.root, moves, reached)
        elif isinstance(combination, Concatenated):
            found.append({"shuffle": combination.shuffles} | ({"stages": moves} if moves else {}))
        else:
            found.append(_of_dataset(member, moves, reached))
    return found


def _of_inner_combination(combination: Order, later_moves: list[dict[str, Any]], reached: int) -> list[dict[str, Any]]:
    """Each dataset says at which place of the inner combination it stands, so that another grouping differs."""
    kind = "concat" if isinstance(combination, Concatenated) else "mix"
    found = []
    for place, own in enumerate(_of_members(combination, reached)):
        stages = [*own.get("stages", []), {kind: place, "shuffle": own["shuffle"]}, *later_moves]
        found.append({"shuffle": None, "stages": stages})
    return found


def _reorders_an_inner_combination(order: Order) -> bool:
    for member in order.root.members:
        if member.root.members and _moves(member, ENDLESS) and not isinstance(member.root, Concatenated):
            return True
        if _reorders_an_inner_combination(member):
            return True
    return False


def _moves(last: Order, reached: int, run_so_far: tuple[int, int] | None = None) -> list[dict[str, Any]]:
    """The moves of the orders up to `last`. Only the outermost order has `run_so_far`: its position and seed."""
    found: list[dict[str, Any]] = []
    for order in last.lineage():
        if isinstance(order, Growing):
            return _moves(order.era_in_a_state(reached), reached) + found
        if run_so_far is not None and not found and _only_shortens(order, *run_so_far):
            continue
        if move := order.move():
            found.insert(0, move)
    return found


def _only_shortens(order: Order, position: int, seed: int) -> bool:
    """Cutting a run short moves nothing, so a state can go on into the longer run."""
    return isinstance(order, Sliced) and order.keeps_the_start and position <= order.length and order.seed == seed


def _moves_edits(order: Order) -> bool:
    """Whether any order around a dataset's edits moves samples, so that the edits' positions are not the run's."""
    if not any(isinstance(inner, Growing) or _excludes(inner) for inner in order.every_order()):
        return False
    wrappers, _ = unwrapped(order, lambda inner: isinstance(inner, Excluding | Growing | KeyedByIndex))
    for wrapper in wrappers:
        if wrapper.move() and not (isinstance(wrapper, Sliced) and wrapper.keeps_edits_in_place):
            return True
    return any(map(_moves_edits, order.root.members))


def _excludes(order: Order) -> bool:
    return isinstance(order, Excluding) and order.redraws.has_exclusions
