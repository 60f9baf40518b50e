"""Which settings a run may resume with."""

from collections.abc import Mapping
from typing import Any

from m3p.config.compose import default_settings, with_changes
from m3p.config.identity import is_free
from m3p.config.settings import Settings, flatten
from m3p.data.streams.registry import stream_defaults
from m3p.objectives.registry import objective_defaults

# A run from before a setting existed resumes with that setting's default. Where the default changes how m3p behaves,
# add the value that gives the old behaviour here.
BEFORE_THEY_EXISTED: dict[str, Any] = {
    "data.regional_variants": False,
    "data.split_long_lines": False,
    "validation.recall.match_weights": [0.5],
    "validation.recall.whole_captions": False,
}


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """A line for each key whose value differs."""
    changed = [key for key in {**before, **now} if before.get(key) != now.get(key)]
    return {key: f"{key}: was {before.get(key)}, is now {now.get(key)}" for key in changed}


def class_defaults(settings: Settings) -> dict[str, Any]:
    """The defaults that objectives' and streams' own classes declare, by dotted key. Only plain values can be set."""
    defaults = objective_defaults(settings) | stream_defaults(settings)
    return {key: value for key, value in defaults.items() if isinstance(value, bool | int | float | str | None)}


def with_defaults(settings: Settings, defaults: Mapping[str, Any]) -> Settings:
    """So that a run records them, and a default that is later edited is a change like any other."""
    given = flatten(settings.to_dict())
    return with_changes(settings, {key: value for key, value in defaults.items() if key not in given})


def reconcile(
    stored: Mapping[str, Any], settings: Settings, own_defaults: Mapping[str, Any]
) -> tuple[Settings, dict[str, str]]:
    """The settings with which to resume a run that was stored with `stored`, and how they differ from those."""
    defaults = {**own_defaults, **default_settings()}
    before = defaults | BEFORE_THEY_EXISTED | flatten(stored)
    # The command that started such a run could not name the setting, so today's default is not a change.
    now = flatten(settings.to_dict())
    inherited = {key: before[key] for key in BEFORE_THEY_EXISTED if now[key] == defaults[key] != before[key]}
    settings = with_changes(settings, inherited)
    changes = differences(before, flatten(settings.to_dict()))
    return settings, {key: change for key, change in changes.items() if not is_free(key)}


def stopping_rule(settings: Settings) -> dict[str, Any]:
    """A run that a callback has stopped stays finished until one of these is changed."""
    trainer = settings.to_dict()["trainer"]
    return {"max_steps": trainer["max_steps"], "callbacks": trainer["callbacks"]}
