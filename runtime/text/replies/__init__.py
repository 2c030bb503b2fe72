"""A chat model's reasoning and tool calls: how they are asked for, written and read."""
