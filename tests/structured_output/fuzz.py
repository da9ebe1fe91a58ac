"""Fuzzes the real grammar compilers with random schemas. Run it with `make fuzz-schemas`.

Each seed generates a schema, used as a response format or as a tool in some dialect. The schema must be rejected with
an error message, or its grammars must compile in llguidance, in the older one inside xllamacpp, and in llama.cpp's GBNF
parser. Then llguidance is sampled by a random walk, and a tiny random model generates on the other two. Completed
output must validate, unless a keyword was reported as unenforced. After a crash, the last printed seed reproduces it.
"""

import argparse
import asyncio
import faulthandler
import json
import random
import resource
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import tailrace
from tailrace.engines.protocol import Job, Sampling
from tailrace.errors import GrammarTooComplexError, UnsatisfiableSchemaError
from tailrace.models.config import InProcessRuntime, ModelSource
from tailrace.prompts.prompt import Prompt
from tailrace.structured_output.compiler import compile_grammar
from tailrace.structured_output.spec import OutputSpec
from tailrace.structured_output.string_formats import FORMAT_PATTERNS
from tailrace.structured_output.validation import SchemaValidator
from tests.structured_output.byte_vocabulary import WalkLimitError, get_vocabulary
from tests.structured_output.test_grammars import get_free_text_terminators
from tests.tiny_gguf import VOCABULARY, write_tiny_gguf

BODIES = ["hermes", "qwen3-coder", "deepseek-dsml", "gemma4", "pythonic", "minimax-m3"]
WORDS = ["a", "b", "port", "", "a b", "é潮", '"', "\\", "\n", "</s>", "<|im_end|>", "r1", "(a){1,5000}", "\x7f"]
ATOMS = ["a", "b", "-", '"', "é", ".", r"\d", r"\w", r"\s", r"\S", r"\n", r"\\", "[a-c]", "[^a]", r"\p{Lu}", "/", "<"]
UNSUPPORTED_ATOMS = ["^", "$", r"\b", "(?=a)", "(?!b)", r"\1", "(", "[", "(?i)", r"[^\s\S]", r"\ud800"]
QUANTIFIERS = ["", "", "", "?", "*", "+", "{2}", "{0,3}", "{1,80}", "+?"]
INVALID_VALUES = [None, True, False, -1, 0, 0.5, 1e308, 10**30, "", "x", "#", [], [[]], [1, "a"], {}, {"a": {}}]
KEYWORDS = [
    *("type", "enum", "const", "properties", "required", "additionalProperties", "items", "prefixItems", "anyOf"),
    *("allOf", "oneOf", "not", "$ref", "minItems", "maxItems", "minLength", "maxLength", "pattern", "format"),
    *("minimum", "exclusiveMaximum", "multipleOf", "minProperties", "maxProperties", "uniqueItems", "$schema"),
]


class SchemaGenerator:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.has_key_keywords = seed % 7 >= 4  # the other seeds, which include the regressions, do not generate them

    def generate_root(self):
        return {
            "type": "object",
            "properties": {"x": self.generate_schema(3)},
            "required": ["x"],
            "$defs": {"d": self.generate_schema(2)},
        }

    def generate_schema(self, depth):
        rng = self.rng
        leaves = [
            self.generate_string,
            self.generate_string,
            self.generate_number,
            self.generate_enum,
            self.generate_reference,
        ]
        schema = rng.choice(
            leaves + [self.generate_array, self.generate_object, self.generate_combinator] * 2 * (depth > 0)
        )(depth - 1)
        if rng.random() < 0.06:
            schema[rng.choice(KEYWORDS)] = rng.choice(INVALID_VALUES)
        return schema

    def generate_string(self, _):
        rng = self.rng
        pattern = rng.choice(["^", ""]) + self.generate_pattern(2) + rng.choice(["$", ""])
        constraints = self.sample_keywords(0.35, pattern=pattern, format=rng.choice(list(FORMAT_PATTERNS)))
        return {
            "type": "string",
            **constraints,
            **self.sample_keywords(0.3, minLength=self.generate_size(), maxLength=self.generate_size()),
        }

    def generate_pattern(self, depth):
        rng = self.rng

        def generate_atom():
            if depth and rng.random() < 0.3:
                return f"({'|'.join(self.generate_pattern(depth - 1) for _ in range(rng.randint(1, 2)))})"
            return rng.choice(UNSUPPORTED_ATOMS if rng.random() < 0.04 else ATOMS)

        return "".join(generate_atom() + rng.choice(QUANTIFIERS) for _ in range(rng.randint(1, 3)))

    def generate_number(self, _):
        keys = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
        numbers = {key: self.rng.choice([-7, 0, 0.01, 0.5, 1, 3, 100, 99991, 2**53, 1e-9]) for key in keys}
        return {"type": self.rng.choice(["integer", "number"]), **self.sample_keywords(0.25, **numbers)}

    def generate_enum(self, _):
        return {"enum": self.rng.sample(WORDS + INVALID_VALUES, self.rng.randrange(5))}

    def generate_reference(self, _):
        return {"$ref": self.rng.choice(["#", "#/$defs/d", "#/$defs/d", "#/properties/x", "#/missing"])}

    def generate_array(self, depth):
        item_schema = self.generate_schema(depth)
        prefix_items = [item_schema] * min(
            self.generate_size(3000), 300_000 // len(json.dumps(item_schema))
        )  # as a request's size is limited
        keywords = self.sample_keywords(
            0.25, minItems=self.generate_size(), maxItems=self.generate_size(), prefixItems=prefix_items
        )
        if self.has_key_keywords and self.rng.random() < 0.3:
            return {"type": "array", "items": self.generate_enum(depth), "uniqueItems": True, **keywords}
        return {"type": "array", "items": self.generate_schema(depth), **keywords}

    def generate_object(self, depth):
        rng = self.rng
        properties = {key: self.generate_schema(depth) for key in rng.sample("abcd", rng.randrange(4))}
        properties |= {
            f"k{number}": {"type": "null"} for number in range(self.generate_size(3000) * (rng.random() < 0.2))
        }
        extras = self.sample_keywords(
            0.2, additionalProperties=self.generate_schema(0), maxProperties=self.generate_size()
        )
        if self.has_key_keywords:
            extras |= self.generate_key_keywords()
        return {"type": "object", "properties": properties, "required": list(properties)[rng.randrange(3) :], **extras}

    def generate_key_keywords(self):
        rng = self.rng
        key_lists = [{"required": rng.sample("abcd", rng.randint(1, 2))} for _ in range(3)]
        patterns = [rng.choice(["^", ""]) + self.generate_pattern(1) for _ in range(rng.randint(1, 3))]
        return self.sample_keywords(
            0.2,
            additionalProperties=rng.choice([True, False, self.generate_schema(0)]),
            patternProperties={pattern: self.generate_schema(0) for pattern in patterns},
            propertyNames=rng.choice([self.generate_string(0), {"enum": rng.sample([*"abcdefghi"], rng.randrange(9))}]),
            minProperties=rng.randrange(4),
            oneOf=key_lists[: rng.randint(2, 3)],
            dependentRequired={rng.choice("abcd"): key_lists[0]["required"]},
            allOf=[{"properties": {"e": self.generate_schema(0)}, "additionalProperties": self.generate_schema(0)}],
            **{"not": key_lists[2]},
        )

    def generate_combinator(self, depth):
        return {self.rng.choice(["anyOf", "anyOf", "oneOf", "allOf"]): [self.generate_schema(depth) for _ in range(2)]}

    def generate_size(self, maximum=2**63):
        rng = self.rng
        return min(
            maximum, rng.choice([250, 499, 1500, 2000, 99_999, 2**63]) if rng.random() < 0.2 else rng.randrange(6)
        )

    def sample_keywords(self, probability, **keywords):
        return {key: value for key, value in keywords.items() if self.rng.random() < probability}


class FuzzCase:
    def __init__(self, seed):
        self.seed, self.schema = seed, SchemaGenerator(seed).generate_root()
        self.is_answer = seed % 4 == 0
        self.dialect = tailrace.get_dialect("hermes" if self.is_answer else random.Random(seed).choice(BODIES))
        self.spec = (
            OutputSpec({}, answer_schema=self.schema) if self.is_answer else OutputSpec({"f": self.schema}, True, True)
        )

    def run_random_walk(self):
        vocabulary = get_vocabulary(self.dialect, True)
        grammar = compile_grammar(self.dialect, self.spec, "lark", vocabulary.ids)
        try:
            text = vocabulary.sample_text(
                grammar.text, self.seed, markers=get_free_text_terminators(self.dialect), limit=400
            )
        except WalkLimitError:
            return "unfinished"
        return self._classify_output(text, grammar)

    async def run_model(self, model):
        grammar = compile_grammar(self.dialect, self.spec, model.capabilities.notation, {})
        closing_biases = {VOCABULARY.index(f"<0x{byte:02X}>"): 4 for byte in b"\"'}])<"}
        non_ascii_biases = {VOCABULARY.index(f"<0x{byte:02X}>"): -20 for byte in range(128, 256)}
        sampling = Sampling(temperature=1, top_k=0, seed=self.seed, logit_bias=closing_biases | non_ascii_biases)
        async with model.engine.generate(Job(Prompt("", [1, 9]), 120, sampling, grammar=grammar.text)) as stream:
            steps = [step async for step in stream]
        return (
            self._classify_output("".join(step.text for step in steps), grammar)
            if steps[-1].end == "stop"
            else "unfinished"
        )

    def _classify_output(self, text, grammar):
        reply = tailrace.parse(text, self.dialect, [] if self.is_answer else [{"name": "f", "parameters": self.schema}])
        if any("value that contains markup" in notice.message for notice in reply.notices):
            return "caught"  # a raw value opened another call, which only the grammar allows
        assert self.is_answer or [call.status for call in reply.calls] == ["complete"], f"no call in {text!r}"
        value = json.loads(reply.content if self.is_answer else reply.calls[0].arguments)
        violated_keyword = SchemaValidator(self.schema).find_violated_keyword(value, self.schema)
        assert violated_keyword is None or grammar.unenforced_keywords, f"{text!r} violates {violated_keyword}"
        return "valid" if violated_keyword is None else "caught"


def load_tiny_model(directory, *, adds_space):
    path = write_tiny_gguf(Path(directory) / f"{adds_space}.gguf", adds_space=adds_space)
    return ModelSource(
        str(path), InProcessRuntime(cache_bytes=0, device="cpu"), dialect="hermes", context_length=256
    ).load()


async def run_fuzzer(seed, seconds):
    outcomes, deadline = Counter(), time.monotonic() + seconds
    with TemporaryDirectory() as directory:
        models = {
            "xllamacpp": load_tiny_model(directory, adds_space=False),
            "GBNF": load_tiny_model(directory, adds_space=True),
        }
        while time.monotonic() < deadline:
            print(f"seed {seed}", end="\r", flush=True)
            case = FuzzCase(seed)
            for name in ("llguidance", *models):
                try:
                    outcome = await case.run_model(models[name]) if name in models else case.run_random_walk()
                except (UnsatisfiableSchemaError, GrammarTooComplexError):
                    outcome = "rejected"
                except Exception as error:
                    outcome = "FAILED"
                    print(f"seed {seed}, {name}, {case.dialect.name}: {error!r:.400}\n  {json.dumps(case.schema):.900}")
                outcomes[outcome] += 1
            seed += 1
        for model in models.values():
            await model.engine.aclose()
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_DATA, (2 * 2**30, 2 * 2**30))
    outcome_counts = asyncio.run(run_fuzzer(options.seed, options.seconds))
    print(f"\n{outcome_counts.total() // 3} schemas on three compilers: {dict(outcome_counts)}")
    sys.exit(outcome_counts["FAILED"] > 0)
