"""Hydra overrides in, checked settings out."""

import difflib
import operator
import re
from collections.abc import Mapping, Sequence
from functools import reduce
from importlib.resources import files
from itertools import islice
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError

from m3p.config.settings import Settings, flatten
from m3p.utils.errors import UserError, first_line
from m3p.utils.records import describe

_is_path = re.compile(r"run_dir|model\.init|\+*(data|data\.sources\.\w+|validation\.recall\.sets\.\w+)\.root").fullmatch

OmegaConf.register_new_resolver("differs", operator.ne)


def _for_hydra(override: str, verb: str) -> str:
    key, _, value = override.partition("=")
    key = {"experiment": f"experiment/{verb}", "init": "model.init"}.get(key, key)
    # Hydra's grammar would reject, or take for a number, many names that folders have.
    if _is_path(key) and value not in ("", "null") and value[0] not in "'\"":
        value = "'{}'".format(value.replace("'", r"\'"))
    return f"{key}={value}"


def sweep_values(override: str, most: int) -> tuple[str, list[str]]:
    """An override's key, and the first so many of the values that it lists, as in `seed=0,1` or `seed=range(3)`."""
    key, _, value = _check_form(override).partition("=")
    if key == "run_dir" or not value:
        return key, [value]
    if value.endswith(","):
        raise UserError(f"{override} ends in a comma. List the values without spaces, as in seed=0,1,2.")
    if (key == "init" or _is_path(key)) and value[0] not in "'\"":
        return key, re.split(r",(?![^{]*})", value)  # not at a comma within an interpolation
    try:
        parsed = OverridesParser.create().parse_override(override)
        if not parsed.is_sweep_override():
            return key, [value]
        if not parsed.is_discrete_sweep() or value.startswith(("glob(", "shuffle(")):
            raise UserError(f"{override} does not list its values in a fixed order. Write them out, or use range().")
        return key, list(islice(parsed.sweep_string_iterator(), most))
    except HydraException as error:
        raise UserError(_explain(error)) from None


def _check_form(override: str) -> str:
    if "=" not in override:
        raise UserError(f"{override} is not a setting. Write KEY=VALUE.")
    return override


def default_settings() -> dict[str, Any]:
    """Every key of common.yaml, dotted, with its default as it is written there."""
    defaults: Any = OmegaConf.to_container(OmegaConf.create((files("m3p_configs") / "common.yaml").read_text()))
    return flatten(defaults)


def _explain(error: Exception) -> str:
    if isinstance(error, MissingMandatoryValue):
        if error.full_key == "model.init":
            return "Set init=MODEL: a model or run of m3p's, or a checkpoint of transformers."
        return f"Set {error.full_key}=PATH."
    if isinstance(error, MissingConfigException) and error.options:
        return f"There is no config {error.missing_cfg_file}. The choices are {', '.join(error.options)}."
    if isinstance(error, OverrideParseException):
        return f"Cannot read {error.override}: {first_line(error)}."
    if listed := re.match(r"Ambiguous value for argument '(.*)'|.*sweep.*?'(.*)'", str(error), re.I):
        return (
            f"{listed[1] or listed[2]} lists several values. Add --multirun for a run of each, or write a list in []."
        )
    if unknown := re.match(r"Could not override '([^']+)'", str(error)):
        close = difflib.get_close_matches(unknown[1], [*default_settings(), "experiment", "init"], n=1)
        return f"There is no setting {unknown[1]}." + (f" Did you mean {close[0]}?" if close else "")
    return f"Cannot read the settings: {first_line(error)}"


def load_settings(verb: str, overrides: Sequence[str]) -> Settings:
    """`verb` is pretrain or finetune."""
    try:
        with initialize_config_module("m3p_configs", version_base="1.3"):
            config = compose(verb, [_for_hydra(_check_form(override), verb) for override in overrides])
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error)) from None
    return _checked(values)


def with_changes(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """A copy with other values for some dotted keys."""
    values = settings.to_dict()
    for key, value in changes.items():
        *sections, last = key.split(".")
        reduce(operator.getitem, sections, values)[last] = value
    return _checked(values)


def _checked(values: dict[str, Any]) -> Settings:
    try:
        return TypeAdapter(Settings).validate_python(values)
    except ValidationError as error:
        raise UserError(f"{describe(error)}.") from None
