"""Turns and tools as chat templates read them."""

from typing import Any

from ..conversation import Tool, Turn

Message = dict[str, Any]


def as_function(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def as_message(turn: Turn) -> Message:
    """Templates ask whether a key is there, so empty ones are left out."""
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in turn.calls
    ]
    optional = {
        "name": turn.name,
        "tool_calls": calls,
        "tool_call_id": turn.call_id,
        **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning),
    }
    return {"role": turn.role, "content": turn.content} | {k: v for k, v in optional.items() if v}
