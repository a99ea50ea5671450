"""The schemas in which tools and APIs store generations."""

import re
from functools import lru_cache
from typing import Any

from propme.formats.results import UNLESS_SEEN
from propme.readers.conversations import CONVERSATION_KEYS
from propme.readers.diagnostics import Record
from propme.readers.messages import BLANK_LINE, REASONING_KEYS
from propme.readers.roles import KNOWN_ROLES, PROMPT_KEYS, get_role
from propme.readers.schemas import Schema, SchemaSet, get_leaf_name
from propme.readers.strings import normalize_key
from propme.tracing.input.replies import CHOICE_KEYS, GENERATED_TEXT_KEYS, read_replies

# Logs often store the request in the same record as its reply.
_REQUEST_EXPRESSION = (
    "prompt || messages || contents || input || request.prompt || request.messages || request.contents"
)
_BEDROCK_REQUEST_EXPRESSION = "modelInput.messages || modelInput.prompt || modelInput.inputText"
_HARNESS_PROMPT_EXPRESSION = "arguments.gen_args_0.arg_0 || arguments[0][0]"

PROPME_GENERATIONS = Schema("PropMe's generations", ("completion",), is_closed=True)
HARNESS_SAMPLES = Schema(
    "lm-evaluation-harness samples",
    ("resps",),
    ("doc_id", "resps"),
    _HARNESS_PROMPT_EXPRESSION,
    "doc_id",
    is_closed=True,
)
MESSAGE_RECORDS = Schema("one message per record", ("@",))
_SCHEMAS = (
    Schema("PropMe's prompts", ("text",), ("format_version", "text", "domain"), is_closed=True),
    Schema("vLLM's outputs", ("outputs[].text",), ("outputs",), "prompt || text"),
    Schema("OpenAI's completions", ("choices",), ("choices",), _REQUEST_EXPRESSION),
    Schema("OpenAI's Responses", ("output",), ("object", "output"), _REQUEST_EXPRESSION),
    Schema("OpenAI's batch output", ("response.body",), ("custom_id", "response"), _REQUEST_EXPRESSION),
    Schema("Anthropic's batch results", ("result.message",), ("custom_id", "result"), _REQUEST_EXPRESSION),
    Schema("Bedrock's batch output", ("modelOutput",), ("modelOutput",), _BEDROCK_REQUEST_EXPRESSION),
    Schema("Bedrock's invocation logs", ("output.outputBodyJson",), ("schemaType", "output"), "input.inputBodyJson"),
    Schema("Claude's data export", ("chat_messages",), ("uuid", "chat_messages"), is_closed=True),
    Schema("Gemini's responses", ("candidates",), ("candidates",), _REQUEST_EXPRESSION),
    Schema("API responses", ("response",), ("request", "response"), _REQUEST_EXPRESSION),
    Schema("promptfoo's results", ("response.output",), ("response", "vars"), "prompt.raw || prompt", is_closed=True),
    Schema("Langfuse's observations", ("output",), ("traceId", "output"), "input", is_closed=True),
    Schema("Langfuse's observations", ("output",), ("trace_id", "type", "output"), "input", is_closed=True),
    HARNESS_SAMPLES,
)
# A record of unknown schema must have exactly one of these field names, at any depth.
TEXT_NAMES = (
    *GENERATED_TEXT_KEYS,
    *CONVERSATION_KEYS,
    *("completions", "generations", "outputs", "responses", "generated_text", "message"),
)
PROMPT_NAMES = (*PROMPT_KEYS, "messages")
_INPUT_KEY = re.compile(
    rf"((user|system|model|full)_)?({'|'.join(PROMPT_KEYS)}|request)s?(_text|_messages)?"
    r"|system(_message)?|tools|functions|tool_config|full_text|domain|source|title|label|target|reference|error.*"
    rf"|{UNLESS_SEEN}"
)


@lru_cache(maxsize=1 << 10)
def is_input_key(key: Any) -> bool:
    """Return whether `key` names a model input or a label, as opposed to generated text."""
    return bool(_INPUT_KEY.fullmatch(normalize_key(key)))


def _get_generated_text(value: Any) -> str | None:
    if isinstance(value, str):
        return value
    texts = [reply.text for reply in read_replies(value) if reply.text is not None]
    return BLANK_LINE.join(texts) if texts else None


def _has_reply(schema: Schema, value: Any) -> bool:
    key = get_leaf_name(schema.text_fields[0])
    if schema.is_closed:
        return value is not None
    if key in CHOICE_KEYS and not (
        isinstance(value, list) and all(isinstance(item, dict) and "label" not in item for item in value)
    ):
        return False  # These are the options of a multiple-choice question.
    return any(reply.text is not None or reply.is_undecided for reply in read_replies(value, key))


def _infer_schema(record: Record) -> Schema | None:
    keys = record.fields.keys()
    # If the record has a prompt, `text` is the reply regardless of the role. With `text`, `type` may be a category.
    has_role = not keys.isdisjoint(("role", "sender")) or bool(get_role(record.fields.get("message")))
    has_text = has_role and not keys.isdisjoint(("text", "message")) and keys.isdisjoint(PROMPT_NAMES)
    has_content = has_text or not keys.isdisjoint(("content", "parts", "data", "kwargs"))
    return MESSAGE_RECORDS if has_content and get_role(record.fields) in KNOWN_ROLES else None


GENERATION_SCHEMAS = SchemaSet(
    "generated text",
    _SCHEMAS,
    _get_generated_text,
    TEXT_NAMES,
    has_text=_has_reply,
    is_input=lambda path: path in REASONING_KEYS or any(map(is_input_key, path.replace("[]", "").split("."))),
    is_other_prose_ambiguous=True,
    infer_schema=_infer_schema,
)
