"""The output item types of a response, and the stream events that open, extend and close each."""

import json
from abc import ABC, abstractmethod
from typing import ClassVar, Literal

from tailrace.apis.responses.tool_mapping import ClientTool, CustomInputDecoder
from tailrace.apis.writer_utils import JsonObject, encode_reasoning, generate_random_id, is_strict_json
from tailrace.parsing.events import Notice

FinalItemStatus = Literal["completed", "incomplete"]


class OutputItem(ABC):
    """An output item. Its done event and its final snapshot are both built from its deltas, so all three match."""

    id_prefix: ClassVar[str]
    event_prefix: ClassVar[str]
    text_field: ClassVar[str]

    def __init__(self, index: int) -> None:
        self.status: Literal["in_progress"] | FinalItemStatus = "in_progress"
        self._id = f"{self.id_prefix}_{generate_random_id(24)}"
        self._index = index
        self._location_fields: JsonObject = {"item_id": self._id, "output_index": index}
        self.deltas: list[str] = []

    def build_snapshot(self) -> JsonObject:
        return {"id": self._id, "status": self.status, **self._build_fields()}

    def open(self) -> list[JsonObject]:
        return [self._build_item_event("added")]

    def append_text(self, text: str) -> list[JsonObject]:
        self.deltas.append(text)
        return [self.build_delta_event(text)]

    def build_delta_event(self, text: str) -> JsonObject:
        return {"type": f"{self.event_prefix}.delta", **self._location_fields, "delta": text}

    def close(self, status: FinalItemStatus) -> list[JsonObject]:
        self.status = status
        return [
            {"type": f"{self.event_prefix}.done", **self._location_fields, self.text_field: self._text},
            self._build_item_event("done"),
        ]

    @property
    def _text(self) -> str:
        return "".join(self.deltas)

    def _build_item_event(self, stage: str) -> JsonObject:
        return {"type": f"response.output_item.{stage}", "output_index": self._index, "item": self.build_snapshot()}

    @abstractmethod
    def _build_fields(self) -> JsonObject: ...


class _TextItem(OutputItem):
    """An item with a single text content part."""

    text_field = "text"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._location_fields["content_index"] = 0

    def open(self) -> list[JsonObject]:
        return [*super().open(), self._build_part_event("added")]

    def close(self, status: FinalItemStatus) -> list[JsonObject]:
        text_done, item_done = super().close(status)
        return [text_done, self._build_part_event("done"), item_done]

    def _build_content(self) -> list[JsonObject]:
        return [self._build_part()] if self.deltas else []

    def _build_part_event(self, stage: str) -> JsonObject:
        return {"type": f"response.content_part.{stage}", **self._location_fields, "part": self._build_part()}

    @abstractmethod
    def _build_part(self) -> JsonObject: ...


class ReasoningItem(_TextItem):
    id_prefix = "rs"
    event_prefix = "response.reasoning_text"
    signed_fields = ""

    def _build_fields(self) -> JsonObject:
        fields: JsonObject = {"type": "reasoning", "summary": [], "content": self._build_content()}
        if self.status != "in_progress":  # even if not requested: Vercel's SDK requests it only for known models
            fields["encrypted_content"] = encode_reasoning(self._text) + self.signed_fields
        return fields

    def _build_part(self) -> JsonObject:
        return {"type": "reasoning_text", "text": self._text}


class SignedFieldsItem(OutputItem):
    """A reasoning item with no text. It carries signed fields that arrived after the previous item was closed."""

    id_prefix = "rs"

    def __init__(self, index: int, signed_fields: str) -> None:
        super().__init__(index)
        self._signed_fields = signed_fields

    def close(self, status: FinalItemStatus) -> list[JsonObject]:
        self.status = status
        return [self._build_item_event("done")]

    def _build_fields(self) -> JsonObject:
        return {"type": "reasoning", "summary": [], "content": [], "encrypted_content": self._signed_fields}


class CompleteItem(OutputItem):
    """An item that has no deltas, such as a compaction item."""

    id_prefix = ""

    def __init__(self, index: int, fields: JsonObject) -> None:
        super().__init__(index)
        self._fields = fields

    def build_snapshot(self) -> JsonObject:
        return self._build_fields()

    def close(self, status: FinalItemStatus) -> list[JsonObject]:
        return [self._build_item_event("done")]

    def _build_fields(self) -> JsonObject:
        return self._fields


class MessageItem(_TextItem):
    id_prefix = "msg"
    event_prefix = "response.output_text"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.logprobs: list[JsonObject] = []

    def build_delta_event(self, text: str) -> JsonObject:
        return super().build_delta_event(text) | {"logprobs": []}

    def close(self, status: FinalItemStatus) -> list[JsonObject]:
        text_done, *rest = super().close(status)
        return [text_done | {"logprobs": self.logprobs}, *rest]

    def _build_fields(self) -> JsonObject:
        return {"type": "message", "role": "assistant", "content": self._build_content()}

    def _build_part(self) -> JsonObject:
        return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": list(self.logprobs)}


class _ToolCallItem(OutputItem):
    type: ClassVar[str]

    def __init__(self, index: int, tool: ClientTool, call_id: str) -> None:
        super().__init__(index)
        namespace = {"namespace": tool.namespace} if tool.namespace else {}
        self._call_fields = {"type": self.type, "call_id": call_id, "name": tool.name, **namespace}

    def _build_fields(self) -> JsonObject:
        return {**self._call_fields, self.text_field: self._text}


class FunctionCallItem(_ToolCallItem):
    type = "function_call"
    id_prefix = "fc"
    event_prefix = "response.function_call_arguments"
    text_field = "arguments"


class CustomCallItem(_ToolCallItem):
    type = "custom_tool_call"
    id_prefix = "ctc"
    event_prefix = "response.custom_tool_call_input"
    text_field = "input"

    def __init__(self, index: int, tool: ClientTool, call_id: str, notices: list[Notice]) -> None:
        super().__init__(index, tool, call_id)
        self._input_decoder = CustomInputDecoder()
        self._notices = notices

    def append_text(self, text: str) -> list[JsonObject]:
        return self._emit_text(self._input_decoder.feed(text))

    def close(self, status: FinalItemStatus) -> list[JsonObject]:
        """Close the item. An incomplete call gets no done event, since clients would execute its partial input."""
        remaining_text = self._input_decoder.finish(self._notices) if status == "completed" else None
        if remaining_text is None:
            self.status = "incomplete"
            return []
        return [*self._emit_text(remaining_text), *super().close(status)]

    def _emit_text(self, text: str) -> list[JsonObject]:
        return super().append_text(text) if text else []


class SearchCallItem(OutputItem):
    """A tool search call. Its arguments are an object, so it has no deltas. An incomplete one gets no done event."""

    id_prefix = "tsc"

    def __init__(self, index: int, call_id: str, notices: list[Notice]) -> None:
        super().__init__(index)
        self._call_id = call_id
        self._notices = notices

    def append_text(self, text: str) -> list[JsonObject]:
        self.deltas.append(text)
        return []

    def close(self, status: FinalItemStatus) -> list[JsonObject]:
        if status == "completed" and not is_strict_json(self._text):
            message = "The tool search call has a value that a JSON object cannot hold."
            self._notices.append(Notice("invalid_call", self._text, message))
            status = "incomplete"
        self.status = status
        return [self._build_item_event("done")] if status == "completed" else []

    def _build_fields(self) -> JsonObject:
        arguments = json.loads(self._text) if self.status == "completed" else {}
        return {"type": "tool_search_call", "call_id": self._call_id, "execution": "client", "arguments": arguments}
