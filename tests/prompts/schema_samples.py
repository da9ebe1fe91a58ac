"""Schemas as Pydantic, Zod and MCP servers emit them. Every name, enum value and description starts with `kept`."""

from enum import Enum, IntEnum
from typing import Annotated, Literal

from pydantic import BaseModel, Field


class Deck(str, Enum):  # noqa: UP042
    """kept_deck_doc"""

    SALOON = "kept_saloon"
    OPEN = "kept_open"


class Berth(IntEnum):
    LOW = 7001
    HIGH = 7002


class Leg(BaseModel):
    """kept_leg_doc"""

    kept_harbour: str = Field(description="kept_harbour_doc")
    kept_deck: Deck | None = None
    kept_berth: Berth = Berth.LOW


class Folder(BaseModel):
    kept_label: str = Field(description="kept_label_doc")
    kept_children: list["Folder"] = []


class Cat(BaseModel):
    """kept_cat_doc"""

    kept_kind: Literal["kept_cat"]
    kept_lives: int = Field(description="kept_lives_doc")


class Dog(BaseModel):
    kept_kind: Literal["kept_dog"]
    kept_bark: Literal["kept_loud", "kept_soft"] | None = Field(None, description="kept_bark_doc")


def build_field_schema(annotation):
    model = type("Arguments", (BaseModel,), {"__annotations__": {"kept_field": annotation}})
    return model.model_json_schema()


def make_object_schema(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)[:1]}


def make_string_schema(description):
    return {"type": "string", "description": description}


KEYWORDS = ("description", "type", "properties", "required", "nullable", "items", "enum", "default", "name")
SCHEMAS = {
    "reference": build_field_schema(Annotated[Leg, Field(description="kept_field_doc")]),
    "optional reference": build_field_schema(Leg | None),
    "array of objects": build_field_schema(list[Leg]),
    "array of arrays of choices": build_field_schema(list[list[Deck]]),
    "recursive": build_field_schema(Folder),
    "recursive root": Folder.model_json_schema(),
    "tagged union": build_field_schema(Annotated[Cat | Dog, Field(discriminator="kept_kind")]),
    "mixed union": build_field_schema(Cat | list[Dog] | Deck | int | None),
    "mapping": build_field_schema(dict[Deck, Dog]),
    "tuple": build_field_schema(tuple[Cat, Berth]),
    "root with a description": Leg.model_json_schema(),
    "root union": {
        "oneOf": [
            {
                **make_object_schema(
                    kept_harbour=make_string_schema("kept_one"), kept_both=make_string_schema("kept_two")
                ),
                "description": "kept_three",
            },
            make_object_schema(
                kept_ticket={"const": "kept_four"}, kept_both={"enum": [7003], "description": "kept_five"}
            ),
        ]
    },
    "allOf": {
        "allOf": [
            make_object_schema(kept_first={"allOf": [{"$ref": "#/definitions/A"}], "description": "kept_one"}),
            make_object_schema(kept_second=make_string_schema("kept_two")),
        ],
        "definitions": {"A": make_object_schema(kept_inner=make_string_schema("kept_three"))},
    },
    "nested objects": make_object_schema(
        kept_outer=make_object_schema(kept_middle=make_object_schema(kept_inner=make_string_schema("kept_one")))
    ),
    "one name twice": make_object_schema(
        kept_id=make_string_schema("kept_one"),
        kept_rows={"type": "array", "items": make_object_schema(kept_id=make_string_schema("kept_two"))},
    ),
    "type lists": make_object_schema(
        kept_choice={"type": ["string", "null"], "enum": ["kept_one", None], "default": None},
        kept_object={**make_object_schema(kept_inner=make_string_schema("kept_two")), "type": ["object", "null"]},
        kept_array={"type": ["array", "null"], "items": {"enum": ["kept_three"]}},
    ),
    "constants": make_object_schema(
        kept_fixed={"type": "string", "const": "kept_one"},
        kept_mode={"oneOf": [{"const": "kept_two", "description": "kept_three"}, {"const": "kept_four"}]},
    ),
    "pointer to a sibling": make_object_schema(
        kept_from=make_object_schema(kept_inner=make_string_schema("kept_one")),
        kept_to={"$ref": "#/properties/kept_from"},
    ),
    "conditions": {
        **make_object_schema(kept_mode={"enum": ["kept_one"]}),
        "if": {"properties": {"kept_mode": {"const": "kept_one"}}},
        "then": make_object_schema(kept_extra=make_string_schema("kept_two")),
        "patternProperties": {"^x-": make_string_schema("kept_three")},
    },
    "names that are keywords": make_object_schema(**{name: make_string_schema(f"kept_{name}") for name in KEYWORDS}),
    "nested names that are keywords": make_object_schema(
        kept_outer=make_object_schema(**{name: make_string_schema(f"kept_{name}") for name in KEYWORDS})
    ),
}
