"""Uses a server with the models `egg` and `llama` through the official client, and then stops it in mid-stream.

Arguments: its address, its key and its process id.
"""

import os
import signal
import sys
from collections.abc import Callable
from typing import Literal

import openai
import pydantic

address, key, process = sys.argv[1:]
os.environ["NO_PROXY"] = "127.0.0.1"
client = openai.OpenAI(base_url=f"http://{address}/v1", api_key=key, max_retries=0)


def error_of(kind: type[openai.APIError], call: Callable[[], object]) -> openai.APIError:
    try:
        call()
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


assert [model.id for model in client.models.list()] == ["egg", "llama"]
assert client.models.retrieve("egg").object == "model"

asked = {"model": "egg", "prompt": "It was", "seed": 1, "n": 2, "max_tokens": 20, "logprobs": 2}
whole = client.completions.create(**asked)
openai.types.Completion.model_validate(whole.to_dict())
assert whole.usage.completion_tokens == 40 and whole.choices[0].text != whole.choices[1].text
chunks = [chunk.choices[0] for chunk in client.completions.create(**asked, stream=True)]
for choice in whole.choices:
    own = [chunk for chunk in chunks if chunk.index == choice.index]
    assert "".join(chunk.text for chunk in own) == choice.text
    assert [offset for chunk in own for offset in chunk.logprobs.text_offset] == choice.logprobs.text_offset

messages = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
said = {"model": "llama", "messages": messages, "seed": 1, "max_completion_tokens": 8, "logprobs": True}
reply = client.chat.completions.create(**said, top_logprobs=2)
openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
with client.chat.completions.stream(**said, top_logprobs=2, stream_options={"include_usage": True}) as stream:
    for event in stream:
        if event.type == "chunk":
            openai.types.chat.ChatCompletionChunk.model_validate(event.chunk.to_dict())
    streamed = stream.current_completion_snapshot
assert streamed.usage.total_tokens == reply.usage.total_tokens
assert streamed.usage.prompt_tokens_details.cached_tokens == reply.usage.prompt_tokens - 1
assert streamed.choices[0].logprobs.content == reply.choices[0].logprobs.content
assert (streamed.choices[0].message.role, streamed.choices[0].message.content) == (
    "assistant",
    reply.choices[0].message.content,
)
messages += [reply.choices[0].message.model_dump(), {"role": "user", "content": "More"}]
assert client.chat.completions.create(**said).usage.prompt_tokens > reply.usage.prompt_tokens


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=0, le=30)
    tame: bool | None


tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}, "strict": True}}]
parsed = client.chat.completions.parse(model="llama", messages=messages, response_format=Pet).choices[0].message
assert isinstance(parsed.parsed, Pet)
messages += [parsed, {"role": "user", "content": "More"}]
client.chat.completions.create(**said, tools=tools, tool_choice="none", frequency_penalty=1, logit_bias={"65": -100})
assert error_of(openai.BadRequestError, lambda: client.chat.completions.create(**said, tools=tools)).param == "tools"
assert error_of(openai.NotFoundError, lambda: client.completions.create(model="x", prompt="")).code == "model_not_found"
error_of(openai.AuthenticationError, client.with_options(api_key="wrong").models.list)

endless = client.completions.create(model="egg", prompt="a", max_tokens=10**9, stream=True)
os.kill(int(process), signal.SIGTERM)
assert "stopping" in error_of(openai.APIError, lambda: list(endless)).message
