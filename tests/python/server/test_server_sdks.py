"""Each popular client's quick-start, told only the server's address and key, against a scripted model."""

import asyncio
import json
import os
import socket

import pytest
from pydantic import BaseModel, TypeAdapter

from agent_model import ANSWER, ARGUMENTS, POISON, REASONING, SCHEMA, TOOL, typed_events
from serving import LOOPBACK, serving

pytestmark = pytest.mark.unsanitized
QUESTION = "What is the weather in Oslo?"
ASKED = [{"role": "user", "content": QUESTION}]
TOO_LONG = [{"role": "user", "content": "a" * 5000}]
FUNCTION = TOOL | {"parameters": SCHEMA}
GPT, CLAUDE = "gpt-5.5", "claude-sonnet-4-6"  # clients shape their requests by the name
OFFLINE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it reads .env files
    "NO_PROXY": "*",
    "no_proxy": "*",
}


class Place(BaseModel):
    """Where something is."""

    city: str


PLACE = Place(**ARGUMENTS)


@pytest.fixture(scope="module", autouse=True)
def server(agent):
    """Points every client at it. A look-up of any other host is stopped, and fails the tests."""
    strangers, look_up = [], socket.getaddrinfo

    def look_up_loopback(host, *rest, **options):
        if host not in (LOOPBACK, LOOPBACK.encode()):
            strangers.append(host)
            raise OSError(f"a client asked for {host}")
        return look_up(host, *rest, **options)

    with serving(agent, "-t", 1, "--api-key", "sesame") as running, pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("OPENAI_", "ANTHROPIC_", "LANGCHAIN_", "LANGSMITH_", "LITELLM_")):
                patch.delenv(name)
        addresses = {"OPENAI_BASE_URL": f"{running.url}/v1", "ANTHROPIC_BASE_URL": running.url}
        keys = {"OPENAI_API_KEY": "sesame", "ANTHROPIC_API_KEY": "sesame"}
        for name, value in (OFFLINE | addresses | keys).items():
            patch.setenv(name, value)
        patch.setattr(socket, "getaddrinfo", look_up_loopback)
        yield running
    assert not strangers


@pytest.fixture
def weather():
    """A tool, which must be called just once."""
    cities = []

    def get_weather(city: str) -> str:
        """Tell a city's weather."""
        cities.append(city)
        return "rain"

    yield get_weather
    assert cities == [PLACE.city]


def assert_fits(server, path, body, whole_type, event_type):
    """The clients themselves take almost anything, so this holds a reply to their types with no coercion."""
    key = {"x-api-key": "sesame"}
    TypeAdapter(whole_type).validate_json(server.send(path, body, key)[2], strict=True)
    events, adapter = (
        typed_events(server.send(path, body | {"stream": True}, key)[2]),
        TypeAdapter(event_type),
    )
    return {adapter.validate_json(json.dumps(event), strict=True).type for event in events}


# ---- openai ----


@pytest.fixture
def openai_client():
    from openai import OpenAI

    with OpenAI(max_retries=0, _strict_response_validation=True) as client:
        yield client


def test_openai_chat(openai_client, weather):
    from openai import pydantic_function_tool

    chat = openai_client.chat.completions
    assert chat.parse(model=GPT, messages=ASKED, response_format=Place).choices[0].message.parsed == PLACE
    with chat.stream(model=GPT, messages=ASKED, tools=[pydantic_function_tool(Place)]) as stream:
        choice = stream.get_final_completion().choices[0]
    assert choice.finish_reason == "tool_calls"
    assert choice.message.tool_calls[0].function.parsed_arguments == PLACE

    tools = [{"type": "function", "function": FUNCTION}]
    message = chat.create(model=GPT, messages=ASKED, tools=tools).choices[0].message
    (call,) = message.tool_calls
    result = {
        "role": "tool",
        "tool_call_id": call.id,
        "content": weather(**json.loads(call.function.arguments)),
    }
    reply = chat.create(model=GPT, messages=[*ASKED, message, result], tools=tools)
    assert reply.choices[0].message.content == ANSWER


def test_openai_responses(openai_client, weather):
    from openai import APIError, pydantic_function_tool

    responses = openai_client.responses
    response = responses.create(model=GPT, instructions="Be brief.", input=QUESTION)
    assert response.output_text == ANSWER
    counted = responses.input_tokens.count(model=GPT, instructions="Be brief.", input=QUESTION)
    assert counted.input_tokens == response.usage.input_tokens
    assert responses.parse(model=GPT, input=ASKED, text_format=Place).output_parsed == PLACE
    with responses.stream(model=GPT, input=ASKED, text_format=Place, reasoning={"effort": "low"}) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert (
            Place.model_validate_json("".join(deltas)) == stream.get_final_response().output_parsed == PLACE
        )
    with responses.stream(model=GPT, input=ASKED, tools=[pydantic_function_tool(Place)]) as stream:
        assert stream.get_final_response().output[0].parsed_arguments == PLACE

    tools = [FUNCTION | {"type": "function", "strict": True}]
    output = responses.create(model=GPT, input=ASKED, tools=tools).output
    (call,) = output
    result = {"type": "function_call_output", "call_id": call.call_id}
    result["output"] = weather(**json.loads(call.arguments))
    assert responses.create(model=GPT, input=[*ASKED, *output, result], tools=tools).output_text == ANSWER

    failing = [*ASKED, {"role": "assistant", "content": POISON, "status": "incomplete"}]
    stream = responses.create(model=GPT, input=failing, stream=True)
    with stream, pytest.raises(APIError, match="not finite"):
        list(stream)


def test_responses_have_openais_types(server):
    from openai.types.responses import Response, ResponseStreamEvent

    included = ["reasoning.encrypted_content", "message.output_text.logprobs"]
    bodies = [
        {"reasoning": {"effort": "low"}, "include": included, "top_logprobs": 1},
        {"reasoning": {"effort": "low", "summary": "auto"}, "max_output_tokens": 2},
        {"tools": [FUNCTION | {"type": "function"}]},
        {"tools": [{"type": "custom", "name": "say"}], "tool_choice": {"type": "custom", "name": "say"}},
    ]
    seen = set()
    for body in bodies:
        seen |= assert_fits(
            server, "/v1/responses", body | {"input": QUESTION}, Response, ResponseStreamEvent
        )
    failing = {"input": [*ASKED, {"role": "assistant", "content": POISON, "status": "incomplete"}]}
    seen |= assert_fits(server, "/v1/responses", failing, dict, ResponseStreamEvent)
    assert len(seen) == 22  # every kind that the server writes


# ---- anthropic ----


@pytest.fixture
def anthropic_client():
    from anthropic import Anthropic

    with Anthropic(max_retries=0, _strict_response_validation=True) as client:
        yield client


def test_anthropic_messages(anthropic_client):
    messages, settings = anthropic_client.messages, {"model": CLAUDE, "max_tokens": 1024, "messages": ASKED}
    message = messages.create(**settings, system="Be brief.")
    assert (message.content[0].text, message.stop_reason) == (ANSWER, "end_turn")
    counted = messages.count_tokens(model=CLAUDE, system="Be brief.", messages=ASKED)
    assert counted.input_tokens == message.usage.input_tokens + message.usage.cache_read_input_tokens
    with messages.stream(**settings, thinking={"type": "adaptive"}) as stream:
        assert "".join(stream.text_stream) == ANSWER
        assert stream.get_final_message().content[0].thinking == REASONING
    with messages.stream(**settings, tools=[TOOL | {"input_schema": SCHEMA}]) as stream:
        assert stream.get_final_message().content[0].input == ARGUMENTS
    assert messages.parse(**settings, output_format=Place).parsed_output == PLACE
    (model,) = anthropic_client.models.list()
    assert anthropic_client.models.retrieve(model.id).max_input_tokens == 4096


def test_anthropic_tool_runner(anthropic_client, weather):
    from anthropic import beta_tool

    runner = anthropic_client.beta.messages.tool_runner(
        model=CLAUDE, max_tokens=1024, tools=[beta_tool(weather)], messages=ASKED
    )
    assert runner.until_done().content[0].text == ANSWER


def test_anthropic_errors(anthropic_client):
    import anthropic

    settings = {"model": CLAUDE, "max_tokens": 9}
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        anthropic_client.messages.create(**settings, messages=TOO_LONG)
    with pytest.raises(anthropic.AuthenticationError):
        anthropic_client.with_options(api_key="wrong").messages.create(**settings, messages=ASKED)
    failing = [*ASKED, {"role": "assistant", "content": POISON}]
    stream = anthropic_client.messages.create(**settings, messages=failing, stream=True)
    with stream, pytest.raises(anthropic.APIStatusError, match="not finite"):
        list(stream)


def test_messages_have_anthropics_types(server):
    from anthropic.types import Message, RawMessageStreamEvent

    tools = {"tools": [TOOL | {"input_schema": SCHEMA}], "tool_choice": {"type": "any"}}
    for body in ({"stop_sequences": ["good"]}, tools | {"thinking": {"type": "adaptive"}}):
        asked = body | {"messages": ASKED, "max_tokens": 500}
        assert len(assert_fits(server, "/v1/messages", asked, Message, RawMessageStreamEvent)) == 6


# ---- Frameworks ----


@pytest.mark.parametrize(
    ("name", "settings"),
    [(f"openai:{GPT}", {}), (f"openai:{GPT}", {"use_responses_api": True}), (f"anthropic:{CLAUDE}", {})],
)
def test_langchain(name, settings, weather):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model
    from langchain_core.exceptions import ContextOverflowError

    model = init_chat_model(name, **settings)
    assert model.invoke(QUESTION).text == "".join(chunk.text for chunk in model.stream(QUESTION)) == ANSWER
    for method in ({}, {"method": "function_calling"}, {"method": "json_schema"}):
        assert model.with_structured_output(Place, **method).invoke(QUESTION) == PLACE
    first, *rest = model.bind_tools([weather]).stream(QUESTION)
    for message in (model.bind_tools([weather]).invoke(QUESTION), sum(rest, first)):
        assert [(call["name"], call["args"]) for call in message.tool_calls] == [(TOOL["name"], ARGUMENTS)]
    agent = create_agent(model, tools=[weather], system_prompt="Be brief.")
    assert agent.invoke({"messages": ASKED})["messages"][-1].text == ANSWER
    with pytest.raises(ContextOverflowError):
        model.invoke(TOO_LONG)


@pytest.mark.parametrize(
    "name", [f"openai:{GPT}", "openai:local", "openai-chat:local", f"anthropic:{CLAUDE}"]
)
def test_pydantic_ai(name, weather):
    from pydantic_ai import Agent, NativeOutput

    assert Agent(name, instructions="Be brief.").run_sync(QUESTION).output == ANSWER
    assert Agent(name, output_type=Place).run_sync(QUESTION).output == PLACE
    assert Agent(name, output_type=NativeOutput(Place)).run_sync(QUESTION).output == PLACE
    first = Agent(name, tools=[weather]).run_sync(QUESTION)
    assert first.output == ANSWER
    assert (
        Agent(name).run_stream_sync("And now?", message_history=first.all_messages()).get_output() == ANSWER
    )


def test_openai_agents(weather):
    from agents import Agent, Runner, function_tool

    async def run():
        plain = Agent(name="Assistant", instructions="Be brief.")
        assert (await Runner.run(plain, QUESTION)).final_output == ANSWER
        assert (await Runner.run(plain.clone(output_type=Place), QUESTION)).final_output == PLACE
        streamed = Runner.run_streamed(plain.clone(tools=[function_tool(weather)]), QUESTION)
        steps = [event.name async for event in streamed.stream_events() if hasattr(event, "name")]
        assert steps == ["tool_called", "tool_output", "message_output_created"]
        assert streamed.final_output == ANSWER

    asyncio.run(run())


@pytest.mark.parametrize("name", ["openai/local", "openai/responses/local", f"anthropic/{CLAUDE}"])
def test_litellm(name, weather):
    import litellm

    def ask(messages=ASKED, **settings):
        return litellm.completion(model=name, messages=messages, **settings)

    assert ask().choices[0].message.content == ANSWER
    assert "".join(chunk.choices[0].delta.content or "" for chunk in ask(stream=True)) == ANSWER
    assert Place.model_validate_json(ask(response_format=Place).choices[0].message.content) == PLACE
    tools = [{"type": "function", "function": FUNCTION}]
    message = ask(tools=tools).choices[0].message
    (call,) = message.tool_calls
    result = {
        "role": "tool",
        "tool_call_id": call.id,
        "content": weather(**json.loads(call.function.arguments)),
    }
    assert ask([*ASKED, message, result], tools=tools).choices[0].message.content == ANSWER
    with pytest.raises(litellm.ContextWindowExceededError):
        ask(TOO_LONG)
