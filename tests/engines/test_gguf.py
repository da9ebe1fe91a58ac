"""The GGUF engine on a tiny model."""

import asyncio
import json
import subprocess
import sys
from contextlib import AsyncExitStack, closing
from http.client import HTTPConnection

import jsonschema
import pytest

from tailrace.engines.gguf.server import LlamaServer
from tailrace.engines.protocol import Job, Sampling
from tailrace.errors import EngineError, RequestError, SetupError
from tailrace.models.config import InProcessRuntime, ModelSource
from tailrace.prompts.conversation import Conversation, Message
from tailrace.prompts.prompt import Prompt
from tailrace.structured_output.compiler import compile_grammar
from tailrace.structured_output.spec import OutputSpec
from tailrace.structured_output.string_formats import FORMAT_PATTERNS
from tests.tiny_gguf import VOCABULARY, write_tiny_gguf

pytestmark = pytest.mark.anyio

LETTERS = {VOCABULARY.index(letter): 100 for letter in "abc"}
CONTEXT = 2**17 - 100


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return write_tiny_gguf(tmp_path_factory.mktemp("gguf") / "tiny.gguf")


def load_model(path, context_length=None, **flags):
    runtime = InProcessRuntime(cache_bytes=0, **flags)
    return ModelSource(str(path), runtime, dialect="hermes", context_length=context_length).load()


@pytest.fixture
async def model(model_path):
    model = load_model(model_path, context_length=CONTEXT, parallel=2, device="cpu")
    yield model
    await model.engine.aclose()


@pytest.fixture
async def llguidance_model(tmp_path):
    """Load a model whose vocabulary supports llguidance."""
    model = load_model(write_tiny_gguf(tmp_path / "tiny.gguf", adds_space=False), context_length=256, device="cpu")
    yield model
    await model.engine.aclose()


def make_job(sampling, *, prompt_ids=(1, 9), max_tokens=3, **fields):
    return Job(Prompt("", list(prompt_ids)), max_tokens, sampling, **fields)


def force_token(token):
    return Sampling(logit_bias={VOCABULARY.index(token): 100})


async def run_job(model, *arguments, **fields):
    async with model.engine.generate(make_job(*arguments, **fields)) as stream:
        steps = [step async for step in stream]
    return "".join(step.text for step in steps), steps[-1].end, sum(step.tokens for step in steps)


async def test_file_provides_sampling_defaults_and_each_slot_has_full_context(model):
    assert (model.sampling.top_k, model.context_length) == (7, CONTEXT)


@pytest.mark.parametrize("requested_length", [None, 2**17 + 1000])
async def test_context_length_is_capped_at_model_limit(model_path, requested_length):
    model = load_model(model_path, context_length=requested_length, parallel=2)
    await model.engine.aclose()
    assert model.context_length == 2**17


async def test_control_token_is_emitted_as_text_unless_end_token(model):
    assert await run_job(model, force_token("[TOOL_CALLS]")) == ("[TOOL_CALLS]" * 3, "length", 3)
    assert await run_job(model, force_token("[TOOL_CALLS]"), end_tokens=("[TOOL_CALLS]",)) == ("", "stop", 1)
    assert await run_job(model, force_token("</s>"), max_tokens=1) == ("", "stop", 1)
    assert await run_job(model, force_token("<|im_end|>")) == ("", "stop", 1)  # llama.cpp's built-in end token


@pytest.mark.parametrize("text", ["a</s>b", "</s><s>", "a <tool_call> [TOOL_CALLS]\n", "é</tool_call>🌊"])
async def test_control_token_in_user_text_is_encoded_as_bytes_without_space(model, text):
    prompt = model.renderer.render(Conversation((Message("user", text),)))
    first, *pieces, last = (VOCABULARY[id] for id in prompt.token_ids)
    decoded_bytes = b"".join(
        bytes.fromhex(piece[3:5]) if piece.startswith("<0x") else piece.encode() for piece in pieces
    )
    assert (first, decoded_bytes.decode().replace("▁", " "), last) == ("<s>", f" {text}", "</s>")
    assert all(len(piece) == 1 or piece.startswith("<0x") for piece in pieces)


async def test_sampling_is_reproducible_only_with_seed(model):
    async def sample_with_seed(seed):
        return await run_job(model, Sampling(temperature=2, seed=seed, logit_bias=LETTERS), max_tokens=60)

    assert await sample_with_seed(-1) == await sample_with_seed(-1) != await sample_with_seed(2**40)
    assert await sample_with_seed(None) != await sample_with_seed(None)


async def test_jobs_run_concurrently_up_to_slot_count(model):
    async def read_first_token(steps):
        return await anext(step.text async for step in steps if step.text)

    endless = make_job(force_token("a"), max_tokens=CONTEXT - 2)
    async with asyncio.timeout(60), model.engine.generate(endless) as one, AsyncExitStack() as second_slot:
        other = await second_slot.enter_async_context(model.engine.generate(endless))
        assert [await read_first_token(one), await read_first_token(other)] == ["a", "a"]
        third = asyncio.create_task(run_job(model, force_token("b")))
        for _ in range(30):
            await anext(one)
        assert not third.done()
        await second_slot.aclose()
        assert await third == ("bbb", "length", 3)


async def test_rejects_cache_salt_and_out_of_range_logit_bias(model):
    with pytest.raises(RequestError, match="cache_salt"):
        await run_job(model, Sampling(), cache_salt="mine")
    with pytest.raises(RequestError, match="logit_bias names token 9999"):
        await run_job(model, Sampling(logit_bias={9999: 1}))


async def test_llama_cpp_error_fails_only_current_job(model):
    with pytest.raises(EngineError, match="invalid tokens"):
        await run_job(model, Sampling(), prompt_ids=[9999])
    assert await run_job(model, force_token("a")) == ("aaa", "length", 3)


def test_internal_port_binds_loopback_and_requires_key(model_path):
    with closing(LlamaServer(model_path, context_length=256, parallel=1, on_cpu=True, cache_bytes=0)) as server:
        assert server.address.startswith("127.0.0.1:")
        for method, route in [("POST", "/completion"), ("POST", "/tokenize"), ("GET", "/slots"), ("GET", "/props")]:
            with closing(HTTPConnection(server.address)) as connection:
                connection.request(method, route)
                assert connection.getresponse().status == 401


def test_truncated_weights_raise_setup_error(model_path, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(model_path.read_bytes()[:-4000])
    with pytest.raises(SetupError, match=r"llama\.cpp cannot load"):
        load_model(tmp_path / "cut.gguf")


def test_total_context_over_int32_raises_setup_error(model_path):
    with pytest.raises(SetupError, match="--context-length times --parallel"):
        load_model(model_path, context_length=2**30, parallel=2)


def test_loads_without_torch_or_transformers(model_path):
    code = f"""
import sys
sys.modules["torch"] = sys.modules["transformers"] = sys.modules["numpy"] = None
from tailrace.models.config import InProcessRuntime, ModelSource
print(ModelSource({str(model_path)!r}, InProcessRuntime(cache_bytes=0), context_length=300).load().context_length)"""
    assert subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True).stdout == "300\n"


@pytest.mark.parametrize("grammar", ["start: missing", 'start: %json {"type": "string", "format": "uri"}'])
async def test_invalid_grammar_raises_instead_of_decoding_unconstrained(llguidance_model, grammar):
    with pytest.raises(EngineError, match="the grammar failed"):
        await run_job(llguidance_model, Sampling(), grammar=grammar)
    assert await run_job(llguidance_model, Sampling(), grammar='start: "abc"', max_tokens=9) == ("abc", "stop", 4)


@pytest.mark.parametrize(
    "schema",
    [
        *(
            {"type": "string", "format": name}
            for name in FORMAT_PATTERNS
            if not name.startswith("uuid") or name == "uuid"
        ),
        {"type": "string", "pattern": "^a+b$", "minLength": 3, "maxLength": 5},
        {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5},
        {"type": "integer", "multipleOf": 5, "minimum": 1, "maximum": 20},
    ],
    ids=str,
)
async def test_bundled_llguidance_accepts_compiled_grammars(llguidance_model, schema):
    grammar = compile_grammar(llguidance_model.dialect, OutputSpec({}, answer_schema=schema), "lark", {}).text
    quote = Sampling(logit_bias={VOCABULARY.index(f"<0x{ord(char):02X}>"): 20 for char in '"}'})
    text, end, _ = await run_job(llguidance_model, quote, grammar=grammar, max_tokens=60)
    if end == "stop":
        jsonschema.validate(json.loads(text), schema)
    else:
        assert text.startswith('"')


async def test_vocabulary_with_leading_space_is_constrained_by_gbnf(model):
    output_spec = OutputSpec({}, answer_schema={"enum": ["a b", "cab"]})
    grammar = compile_grammar(model.dialect, output_spec, model.capabilities.notation, {}).text
    text, end, _ = await run_job(model, force_token("▁"), grammar=grammar, max_tokens=20)
    assert (json.loads(text) in ("a b", "cab"), end) == (True, "stop")
    with pytest.raises(EngineError, match="grammar"):
        await run_job(model, Sampling(), grammar="root ::= missing")
