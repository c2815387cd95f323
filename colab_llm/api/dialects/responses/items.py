"""The items of a response's input, each as a piece of a conversation."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from colab_llm.api.dialects.responses.store import Store
from colab_llm.api.dialects.responses.tools import SEARCH, OfferedTool, offers, qualified
from colab_llm.api.fields.content import Content, content_of, result_as_content
from colab_llm.api.fields.schemas import FINITE, as_json
from colab_llm.api.fields.tools import SOME_TOOLS
from colab_llm.api.http.bodies import Body, should_be, unsupported
from colab_llm.errors import RequestError
from colab_llm.generation import Message, ToolCall

FORGOTTEN = (
    "This key has no such response. It was not stored, or it has been deleted or has made room "
    "for newer ones."
)


def item_id(kind: str, response_id: str, index: int) -> str:
    """It says where the item is, for clients that later send a reference in its place."""
    return f"{kind}_{response_id.removeprefix('resp_')}_{index}"


class Item(Body):
    type: str | None = None
    """`message`, `reasoning`, `item_reference`, `additional_tools`, a call or its output."""
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = ""
    summary: Content = ""
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: Annotated[str | dict[str, Any], FINITE, should_be("a string or an object")] = ""
    input: str = ""
    output: Annotated[Content, BeforeValidator(result_as_content)] = ""
    tools: Annotated[list[OfferedTool], SOME_TOOLS] = Field([])

    def piece(self, store: Store, param: str) -> Message:
        match self.type or ("item_reference" if self.id and not self.role else "message"):
            case "message":
                if self.role is None:
                    raise RequestError(f"{param}.role: Field required.", f"{param}.role")
                role = "system" if self.role == "developer" else self.role
                return Message(role, content_of(self.content, f"{param}.content"))
            case "reasoning":
                thinking = content_of(self.content or self.summary, f"{param}.content")
                return Message("assistant", "", reasoning=Message("assistant", thinking).text)
            case "function_call":
                return self._call(self.name, self.arguments)
            case "custom_tool_call":
                return self._call(self.name, {"input": self.input})
            case "tool_search_call":
                return self._call(SEARCH, self.arguments)
            case "tool_search_output":
                names = ", ".join(offer.tool.name for offer in offers(self.tools))
                text = f"These tools can now be called: {names}." if names else "No tool was found."
                return Message("tool", text, answers=self.call_id)
            case "function_call_output" | "custom_tool_call_output":
                output = content_of(self.output, f"{param}.output")
                return Message("tool", output, answers=self.call_id)
            case "item_reference":
                return self._referred(store, param)
        raise unsupported(param, "items of this type")

    def _call(self, name: str, arguments: str | dict[str, Any]) -> Message:
        text = arguments if isinstance(arguments, str) else as_json(arguments)
        call = ToolCall(self.call_id, qualified(self.namespace, name), text or "{}")
        return Message("assistant", "", (call,))

    def _referred(self, store: Store, param: str) -> Message:
        if place := re.fullmatch(r"[a-z]+_([0-9a-f]+)_([0-9]{1,9})", self.id):
            stored, index = store.get(f"resp_{place[1]}"), int(place[2])
            if stored and index < len(stored.output):
                return stored.output[index]
        raise RequestError(f"{param}: {FORGOTTEN} Send the item itself.", param)
