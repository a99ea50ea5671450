"""Settings, each declared once with its default, bounds and help text.

Command-line flags (`cli.flags`) and experiment keys are derived from these declarations. This package imports no heavy
library, so `--help` starts quickly.
"""

from functools import cache
from typing import Annotated, Any, Self, get_args

import msgspec
from msgspec import Meta
from msgspec.structs import FieldInfo

from propme.errors import PropMeError

PositiveInt = Annotated[int, Meta(ge=1)]
NonNegativeInt = Annotated[int, Meta(ge=0)]
UnitFloat = Annotated[float, Meta(ge=0, le=1)]
NonEmptyStr = Annotated[str, Meta(min_length=1)]


def describe_setting(help_text: str, metavar: str | None = None, flag: str | None = None) -> Meta:
    """Return the annotation that holds a setting's help text. `flag` overrides the flag derived from its name."""
    return Meta(description=help_text, extra={"metavar": metavar, "flag": flag})


Seed = Annotated[int, describe_setting("The seed for all random sampling.", "N")]
DEFAULT_SEED = 42


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A group of settings, validated against its declarations on every construction."""

    def __post_init__(self) -> None:
        for field in get_setting_fields(type(self)):
            try:
                value = msgspec.convert(getattr(self, field.name), field.type)
            except msgspec.ValidationError as error:
                raise PropMeError(f"{field.name} cannot be {getattr(self, field.name)!r}: {error}") from None
            msgspec.structs.force_setattr(self, field.name, value)

    @classmethod
    def from_attributes(cls, source: object, **overrides: Any) -> Self:
        """Return the settings in `source`, then `overrides`. A missing or None attribute keeps its default."""
        values = {field.name: getattr(source, field.name, None) for field in get_setting_fields(cls)}
        return cls(**{name: value for name, value in values.items() if value is not None} | overrides)

    def to_dict(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self)


@cache
def get_setting_fields(settings_type: type[Settings]) -> tuple[FieldInfo, ...]:
    """Return the fields of `settings_type`."""
    return msgspec.structs.fields(settings_type)


def get_setting_meta(field: FieldInfo) -> Meta:
    """Return the `describe_setting` annotation of `field`."""
    meta: Meta = get_args(field.type)[-1]
    return meta


def get_flag_name(field: FieldInfo) -> str:
    """Return the flag of `field`, with underscores and without leading dashes."""
    return (get_setting_meta(field).extra or {})["flag"] or field.encode_name


def to_flag(name: str) -> str:
    """Return the command-line spelling of `name`, such as "--max-new-tokens" for "max_new_tokens"."""
    return "--" + name.replace("_", "-")
