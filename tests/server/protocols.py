"""One way to ask, and one form of the reply, for each protocol through its official client."""

import json
from dataclasses import dataclass, field

import anthropic
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.server.support import SCHEMA, user

TOOL = {"name": "weather", "description": "Now."}
ERRORS = (openai.APIError, anthropic.APIError)


@dataclass
class Reply:
    text: str
    ending: str  # "end", "length" or "calls"
    cache: dict
    num_tokens: int
    calls: list = field(default_factory=list)  # each one's name and arguments
    thinking: str = ""
    said: list = field(default_factory=list)  # the reply, as the client would hand it back
    call_ids: list = field(default_factory=list)


class Api:
    """``ask`` takes the options under chat's names. Those that it does not know go in the body.
    ``schema`` is that of the reply, and ``force`` names the tool that must be called."""

    def __init__(self, server, stream):
        self.server, self.stream = server, stream

    def ask(self, messages="Weather?", *, thinks=False, tools=(), model="any-name", **options):
        messages = [user(messages)] if isinstance(messages, str) else messages
        tools = [TOOL | {"parameters": SCHEMA}] if tools is True else tools
        options.setdefault("chat_template_kwargs", {"enable_thinking": thinks})
        return self._ask(model, messages, tools, options)


class Chat(Api):
    def result(self, call_id, text):
        return {"role": "tool", "tool_call_id": call_id, "content": text}

    def _ask(self, model, messages, tools, options):
        request = {"model": model, "messages": messages, "extra_body": options}
        if tools:
            request["tools"] = [{"type": "function", "function": tool} for tool in tools]
        if schema := options.pop("schema", None):
            described = {"name": "reply", "schema": schema}
            options["response_format"] = {"type": "json_schema", "json_schema": described}
        if name := options.pop("force", None):
            options["tool_choice"] = {"type": "function", "function": {"name": name}}
        if self.stream:
            state = ChatCompletionStreamState()
            for chunk in self.server.openai.chat.completions.create(
                **request, stream=True, stream_options={"include_usage": True}
            ):
                state.handle_chunk(chunk)
            done, cache = state.current_completion_snapshot, chunk.cache
        else:
            done = self.server.openai.chat.completions.create(**request)
            cache = done.cache
        (choice,) = done.choices
        message, calls = choice.message, choice.message.tool_calls or []
        return Reply(
            message.content or "",
            {"stop": "end", "length": "length", "tool_calls": "calls"}[choice.finish_reason],
            cache,
            done.usage.completion_tokens,
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            getattr(message, "reasoning", ""),
            [message.to_dict()],
            [call.id for call in calls],
        )


class Messages(Api):
    def result(self, call_id, text):
        return user([{"type": "tool_result", "tool_use_id": call_id, "content": text}])

    def _ask(self, model, messages, tools, options):
        request = {"model": model, "messages": messages, "extra_body": options, "timeout": 300}
        request["max_tokens"] = options.pop("max_tokens", None) or 32768
        if tools:
            renamed = {"parameters": "input_schema"}
            request["tools"] = [{renamed.get(k, k): v for k, v in tool.items()} for tool in tools]
        if "stop" in options:
            options["stop_sequences"] = options.pop("stop")
        if choice := options.get("tool_choice"):
            options["tool_choice"] = {"type": "any" if choice == "required" else choice}
        if schema := options.pop("schema", None):
            options["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        if name := options.pop("force", None):
            options["tool_choice"] = {"type": "tool", "name": name}
        if self.stream:
            with self.server.anthropic.messages.stream(**request) as events:
                cache = next(e.cache for e in events if e.type == "message_delta")
                done = events.get_final_message()
        else:
            done = self.server.anthropic.messages.create(**request)
            cache = done.cache
        calls = [block for block in done.content if block.type == "tool_use"]
        endings = {"end_turn": "end", "stop_sequence": "end", "tool_use": "calls"}
        return Reply(
            "".join(block.text for block in done.content if block.type == "text"),
            endings.get(done.stop_reason, "length"),
            cache,
            done.usage.output_tokens,
            [(call.name, call.input) for call in calls],
            "".join(block.thinking for block in done.content if block.type == "thinking"),
            [{"role": "assistant", "content": done.content}],
            [call.id for call in calls],
        )


class Responses(Api):
    def result(self, call_id, text):
        return {"type": "function_call_output", "call_id": call_id, "output": text}

    def _ask(self, model, messages, tools, options):
        request = {"model": model, "input": messages, "extra_body": options}
        if tools:
            request["tools"] = [{"type": "function", "strict": False, **tool} for tool in tools]
        if "max_tokens" in options:
            options["max_output_tokens"] = options.pop("max_tokens")
        if schema := options.pop("schema", None):
            options["text"] = {"format": {"type": "json_schema", "name": "reply", "schema": schema}}
        if name := options.pop("force", None):
            options["tool_choice"] = {"type": "function", "name": name}
        done = self.server.openai.responses.create(**request, stream=self.stream)
        if self.stream:
            events, sent = list(done), done.response.request
            done = events[-1].response
            if done.error:
                raise openai.APIError(done.error.message, sent, body=done.error.to_dict())
            deltas = [e.delta for e in events if e.type == "response.output_text.delta"]
            assert "".join(deltas) == done.output_text
        calls = [item for item in done.output if item.type == "function_call"]
        return Reply(
            done.output_text,
            "length" if done.status == "incomplete" else "calls" if calls else "end",
            done.cache,
            done.usage.output_tokens,
            [(call.name, json.loads(call.arguments)) for call in calls],
            "".join(item.content[0].text for item in done.output if item.type == "reasoning"),
            [item.to_dict() for item in done.output],
            [call.call_id for call in calls],
        )


APIS = {"chat": Chat, "messages": Messages, "responses": Responses}
