"""Loads a seeded sample of the Berkeley Function Calling Leaderboard (BFCL), and classifies replies to it.

The questions and accepted answers are its authors' (Apache-2.0). They are read from the wheel that
`pip download --no-deps bfcl-eval` saves, and never enter the project. The matcher follows BFCL's published
rules for AST evaluation in outline only, so these figures compare servers and are not leaderboard scores.

Each reply gets one outcome:
    correct       the calls match an accepted answer
    wrong         every call is valid, but the calls do not match
    no_call       the reply is prose
    undeliverable a client cannot run it: an HTTP error, an empty reply, leaked markup, an unknown tool,
                  arguments that are not JSON, or arguments that violate the tool's schema
"""

import json
import random
import re
import zipfile
from typing import Any

import jsonschema

CATEGORIES = ("live_simple", "live_multiple", "parallel", "parallel_multiple")
JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}
MAX_TOOLS_LENGTH = 3500  # characters; keeps a CPU run short


def convert_schema(schema: dict[str, Any]) -> dict[str, Any]:
    converted = {key: value for key, value in schema.items() if key != "optional"}
    if schema.get("type") == "any":
        del converted["type"]
    elif "type" in schema:
        converted["type"] = JSON_TYPES.get(schema["type"], schema["type"])
    if "properties" in schema:
        converted["properties"] = {key: convert_schema(value) for key, value in schema["properties"].items()}
    if isinstance(schema.get("items"), dict):
        converted["items"] = convert_schema(schema["items"])
    if converted.get("type") == "array" and "enum" in converted:  # the data means the items
        converted["items"] = {**converted.get("items", {}), "enum": converted.pop("enum")}
    return converted


def load_cases(wheel_path: str, seed: int = 0) -> list[dict[str, Any]]:
    """Return all cases in a random order, so that any prefix is a random sample."""
    cases = []
    with zipfile.ZipFile(wheel_path) as wheel:
        for category in CATEGORIES:
            questions, answers = (
                [
                    json.loads(line)
                    for line in wheel.read(f"bfcl_eval/data/{prefix}BFCL_v4_{category}.json").splitlines()
                ]
                for prefix in ("", "possible_answer/")
            )
            for question, answer in zip(questions, answers, strict=True):
                functions = [
                    {
                        **function,
                        "name": function["name"].replace(".", "_"),
                        "parameters": convert_schema(function["parameters"]),
                    }
                    for function in question["function"]
                ]
                if len(json.dumps(functions)) <= MAX_TOOLS_LENGTH:
                    cases.append(
                        {
                            "id": question["id"],
                            "messages": question["question"][0],
                            "functions": functions,
                            "expected": answer["ground_truth"],
                        }
                    )
    return random.Random(seed).sample(cases, len(cases))


def normalize_value(value: Any) -> Any:
    if isinstance(value, str):
        return re.sub(r"[ ,./\-_*^]", "", value).lower().replace("'", '"')
    return [normalize_value(item) for item in value] if isinstance(value, list) else value


def matches_value(actual: Any, accepted: Any) -> bool:
    if isinstance(accepted, dict):
        return isinstance(actual, dict) and matches_arguments(actual, accepted)
    if isinstance(accepted, list):
        return isinstance(actual, list) and len(actual) == len(accepted) and all(map(matches_value, actual, accepted))
    return normalize_value(actual) == normalize_value(accepted)


def matches_arguments(actual: dict[str, Any], accepted: dict[str, Any]) -> bool:
    options = {key: values if isinstance(values, list) else [values] for key, values in accepted.items()}
    return actual.keys() <= options.keys() and all(
        any(matches_value(actual[key], value) for value in values) if key in actual else "" in values
        for key, values in options.items()
    )


def classify_reply(case: dict[str, Any], message: dict[str, Any]) -> tuple[str, str]:
    """Return the outcome and, for an undeliverable reply, its cause."""
    schemas = {function["name"]: function["parameters"] for function in case["functions"]}
    content, calls = message.get("content") or "", []
    if "<tool_call>" in content:
        return "undeliverable", "leaked markup"
    for call in message.get("tool_calls") or ():
        name = call["function"]["name"]
        if name not in schemas:
            return "undeliverable", "unknown tool"
        try:
            arguments = json.loads(call["function"]["arguments"])
            jsonschema.Draft202012Validator(schemas[name]).validate(arguments)
        except json.JSONDecodeError:
            return "undeliverable", "not JSON"
        except jsonschema.ValidationError as error:
            return "undeliverable", f"schema: {error.validator}"
        if arguments.keys() - schemas[name].get("properties", {}).keys():
            return "undeliverable", "undeclared parameter"
        calls.append((name, arguments))
    if not calls:
        return ("no_call", "") if content.strip() else ("undeliverable", "empty reply")
    unmatched = [(name.replace(".", "_"), accepted) for call in case["expected"] for name, accepted in call.items()]
    for name, arguments in calls:
        match = next((item for item in unmatched if item[0] == name and matches_arguments(arguments, item[1])), None)
        if match is None:
            return "wrong", ""
        unmatched.remove(match)
    return ("wrong" if unmatched else "correct"), ""
