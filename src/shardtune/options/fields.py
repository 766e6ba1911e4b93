"""What options are made of: the base class, the declaration and the value types.

Flags and YAML both arrive as text, and only the declared type converts it.
"""

import json
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic.fields import FieldInfo

from shardtune.errors import UserError, suggestion

Language = Literal["en", "zh"]
# Each entry lists ways to say one thing. A flag for one way replaces the config file's other ways.
Alternatives = tuple[tuple[tuple[str, ...], ...], ...]


def option(default: Any, en: str, zh: str, **limits: Any) -> Any:
    """Declare an option: its default (`...` if required), its help in English and Chinese, and its limits."""
    return Field(default, description=en, json_schema_extra={"zh": zh}, **limits)


def help_of(field: FieldInfo, language: Language) -> str:
    assert isinstance(field.json_schema_extra, dict)
    return str(field.json_schema_extra["zh"] if language == "zh" else field.description)


class Options(BaseModel):
    """A set of options. A direct subclass is one section of `--help`, and a recipe inherits from several."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    title: ClassVar[dict[Language, str]]
    alternatives: ClassVar[Alternatives] = ()
    may_stand_alone: ClassVar[tuple[str, ...]] = ()  # flags that, like switches, need no value
    shares_config_with: ClassVar["tuple[type[Options], ...]"] = ()  # whose other options a config file may hold
    knows_llama_factory: ClassVar[bool] = False

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise UserError("\n".join(_explain(type(self), problem) for problem in error.errors())) from None

    @classmethod
    def sections(cls) -> list[type["Options"]]:
        return [base for base in cls.__mro__ if issubclass(base, Options) and "title" in vars(base)]

    @classmethod
    def hidden(cls) -> tuple[str, ...]:
        """Options of its sections that are not offered."""
        return ()

    @classmethod
    def offered(cls, section: type["Options"]) -> dict[str, FieldInfo]:
        return {name: field for name, field in section.model_fields.items() if name not in cls.hidden()}

    def given(self, name: str) -> bool:
        """Whether the user chose this option, rather than leaving it to its default."""
        return name in self.model_fields_set and getattr(self, name) is not None

    def changed(self, name: str) -> bool:
        """Whether the option differs from its default."""
        return bool(getattr(self, name) != type(self).model_fields[name].default)

    def replace(self, **values: Any) -> Self:
        """A copy with some values replaced, checked like the original."""
        return type(self)(**{**self.model_dump(exclude_unset=True), **values})

    def refuse_together(self, first: str, second: str) -> None:
        if self.changed(first) and self.changed(second):
            raise ValueError(f"{first} and {second} are two ways to set one thing. Give only one.")

    @classmethod
    def means_none(cls, name: str, value: Any) -> bool:
        """`none` unsets an optional option. In the system message, which is free text, it stays a word."""
        kinds = get_args(cls.model_fields[name].annotation) if name in cls.model_fields else ()
        return type(None) in kinds and name != "system" and str(value).lower() in ("none", "null")

    @model_validator(mode="before")
    @classmethod
    def _read_none(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {name: None if cls.means_none(name, value) else value for name, value in values.items()}


def _explain(kind: type[Options], problem: Mapping[str, Any]) -> str:
    reason = str(problem["msg"]).removeprefix("Value error, ")
    if not problem["loc"]:
        return reason
    name = str(problem["loc"][0])
    if problem["type"] == "missing":
        return f"--{name} is required. {kind.model_fields[name].description}"
    if problem["type"] == "extra_forbidden":
        return f"Unknown option {name}.{suggestion(name, kind.model_fields)}"
    reason = reason.replace("Input should be", "should be").removesuffix(".")
    return f"--{name} {problem['input']!r}: {reason}."


def is_pattern(text: str) -> bool:
    """Whether the text uses more of a regular expression's syntax than a module name does."""
    return re.search(r"[*+?|()\[\]{}^$\\]", text) is not None


def split_names(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return tuple(name.strip() for name in value.split(",") if name.strip())


def _split_paths(value: Any) -> Any:
    if isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.exists(value)):
        return (os.fspath(value),)
    return split_names(value)


def _split_pairs(value: Any) -> Any:
    """`a=1,b=2`, or a JSON object. A key may hold commas, as the pattern `x{1,2}` does."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("{"):
        return json.loads(value)
    pairs: dict[str, str] = {}
    rest = value.strip()
    while rest:
        found = re.match(r"(.+?)(?<![?])(?<!\?<)=([^,=]+)(?:,|$)", rest)
        if found is None:
            raise ValueError("should be name=value pairs, separated by commas")
        key = found[1].strip()
        if key in pairs:
            raise ValueError(f"{key} is given twice")
        pairs[key] = found[2].strip()
        rest = rest[found.end() :].strip()
    return pairs


def lower_case(value: Any) -> Any:
    return str(value).lower() if isinstance(value, str | bool) else value


def _whole_number(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _dtype_name(value: Any) -> Any:
    spellings = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
    return spellings.get(value.lower(), value.lower()) if isinstance(value, str) else value


Place = Annotated[str, AfterValidator(os.path.expanduser)]  # no shell expands `~` in YAML, in the form or after `=`
Pairs = BeforeValidator(_split_pairs)
Names = Annotated[tuple[str, ...], BeforeValidator(split_names)]
Paths = Annotated[tuple[str, ...], BeforeValidator(_split_paths)]
Bits = Annotated[Literal[4, 8], BeforeValidator(_whole_number)]
Dtype = Annotated[Literal["auto", "fp32", "bf16", "fp16"], BeforeValidator(_dtype_name)]
