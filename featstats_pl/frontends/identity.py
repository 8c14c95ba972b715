"""Whether two front ends give the same features, by what results and checkpoints record of them."""

import json
from typing import TYPE_CHECKING, Any

from featstats_pl.base.differences import Names, differences
from featstats_pl.base.errors import FeatstatsError
from featstats_pl.frontends.probe import Probe, same_values

if TYPE_CHECKING:  # comparing results needs no torch
    from featstats_pl.frontends.base import FrontEnd
    from featstats_pl.frontends.centroids import Centroids

Description = dict[str, Any] | None  # as `FrontEnd.describe` gives it. None for stored features
_ONLY_NAMES = {"frontend.preset", "frontend.model"}  # they do not matter where all the values are the same


def short_name(frontend: Description) -> Any:
    return frontend and next(filter(None, map(frontend.get, ("preset", "model", "class_path", "centroids"))), None)


def value_differences(
    frontends: tuple[Description, Description], probes: tuple[Probe | None, Probe | None], names: Names
) -> list[str]:
    first, second = frontends
    if (first is None) != (second is None):
        return list(differences(short_name(first), short_name(second), "frontend", names).values())
    found = differences(first, second, "frontend", names)
    if not found.keys() <= _ONLY_NAMES:
        return list(found.values())
    if probes[0] and probes[1] and not same_values(probes[0], probes[1]):
        return [f"the code of {short_name(first)} gives other values in {names[1]} than in {names[0]}"]
    return []


def frontend_record(frontend: "FrontEnd | None", centroids: "Centroids | None" = None) -> str:
    """For a checkpoint. It is text, so that any way of loading one takes it."""
    described = frontend.describe() if frontend else None
    if centroids:
        described = {**(described or {}), "centroids": centroids.digest}
    return json.dumps([described, frontend and frontend.probe()], default=str)


def refuse_other_frontend(saved: str | None, frontend: "FrontEnd | None", centroids: "Centroids | None" = None) -> None:
    """`saved` is a checkpoint's `frontend_record`, if it has one."""
    if saved is None:
        return
    frontends, probes = zip(json.loads(saved), json.loads(frontend_record(frontend, centroids)), strict=True)
    if changes := value_differences(frontends, probes, ("the checkpoint", "the config")):
        raise FeatstatsError(
            f"The checkpoint was trained on another front end: {'; '.join(changes[:4])}. Go on with its front end. "
            "To train its weights on other features, load them into the model yourself, without ckpt_path."
        )
