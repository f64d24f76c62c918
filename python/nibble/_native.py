"""The structs and calls of include/nibble/*.h, and ownership of what they return."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import POINTER, c_bool, c_char_p, c_double, c_float, c_int, c_int32, c_size_t, c_void_p
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from functools import cache
from importlib import resources
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

if TYPE_CHECKING:
    from .replies import Reply

_built = resources.files("nibble")  # after `pip install -e`, not the folder of this file
COMMAND = str(_built / "nibble")
HUB_LIBRARY = str(_built / "libnibble-hub.so.1")
library = ctypes.CDLL(str(_built / "libnibble.so.1"))


class Error(Exception):
    """Any failure of Nibble. The message is one line that names the cause."""

    __module__ = "nibble"
    _status = 0  # the library's, if it came from there
    reply: Reply | None = None  # what there is of an answer that was cut short


class ContextError(Error):
    """A prompt or its answer does not fit the context."""

    __module__ = "nibble"


class CancelledError(Error):
    """`Model.cancel` ended the call."""

    __module__ = "nibble"


ERROR_MEMORY, ERROR_FORMAT, ERROR_CANCELLED, ERROR_CONTEXT = 2, 4, 8, 9  # of nb_status
USE_TABLE = 1  # an nb_use
NO_GPU_LAYERS = -1


def whole(value: Any, name: str, kind: Any = u64) -> int:
    """`value` as a C integer. ctypes alone would wrap one that does not fit."""
    if not hasattr(value, "__index__") or kind(value).value != value:
        raise Error(f"{name} must be a whole number from 0 to {kind(-1).value}, not {value!r}")
    return int(value)


def real(value: Any, name: str) -> float:
    """`value` as a C float. ctypes alone would name the argument by its number."""
    try:
        return c_float(value).value
    except TypeError as error:
        raise Error(f"{name}: {error}") from None


def struct(name: str, /, **fields: Any) -> Any:
    def fill(self: ctypes.Structure, **values: Any) -> None:
        if "size" in fields:
            values["size"] = ctypes.sizeof(self)
        for key, value in values.items():
            try:
                setattr(self, key, whole(value, key, fields[key]) if fields[key] in (u32, u64) else value)
            except TypeError as error:
                raise Error(f"{key}: {error}") from None

    return type(
        name, (ctypes.Structure,), {"_fields_": list(fields.items()), "__init__": fill, "update": fill}
    )


# fmt: off
Memory = struct("nb_memory", data=c_void_p, bytes=u64, on_device=c_bool)
Weights = struct("nb_weights", size=c_size_t, type=c_int, rows=u64, columns=u64, data=Memory, row_stride=u64,
                 transposed=c_bool, experts=u64, scales=Memory)
Product = struct("nb_product", size=c_size_t, count=u64, input=Memory, input_type=c_int, eight_bit=c_bool,
                 output_type=c_int, output=Memory)
Expansion = struct("nb_expansion", size=c_size_t, expert=u64, ocp_scales=c_bool, output_type=c_int,
                   output=Memory)
Routing = struct("nb_routing", size=c_size_t, slots=u64, input_per_slot=c_bool, experts=Memory,
                 weights=Memory)
Int4Table = struct("nb_int4_table", size=c_size_t, rows=u64, width=u64, data=Memory, offset_binary=c_bool,
                   scales=Memory, scale_type=c_int, scale_block=u64)
Gather = struct("nb_gather", size=c_size_t, ids=Memory, index_offset=u64, count=u64, first_column=u64,
                columns=u64, output_type=c_int, output=Memory)
Selection = struct("nb_selection", size=c_size_t, hidden=Memory, hidden_offset=u64, hidden_count=u64,
                   ids=Memory, id_count=u64, softcap=c_float, output=Memory)

Ids = POINTER(c_int32)
Progress = struct("nb_progress", report=c_void_p, user=c_void_p)
Text = struct("nb_text", data=POINTER(ctypes.c_char), length=c_size_t)
TokenSpan = struct("nb_token_span", token=c_int32, start=c_size_t, end=c_size_t)
Tool = struct("nb_tool", name=Text, description=Text, parameters=Text, strict=c_bool)
ToolCall = struct("nb_tool_call", id=Text, name=Text, arguments=Text)
Message = struct("nb_message", role=c_char_p, content=Text, reasoning=Text, tool_calls=POINTER(ToolCall),
                 tool_call_count=c_size_t, tool_call_id=Text)
SessionOptions = struct("nb_session_options", size=c_size_t, context=u32, sequences=u32, cache_tokens=u64,
                        batch=u32, progress=Progress, snapshot_bytes=u64, cache_type=c_char_p)
ModelOptions = struct("nb_model_options", size=c_size_t, device=c_char_p, threads=u32, type=c_char_p,
                      progress=Progress, pooling=c_char_p, lora=c_char_p, session=POINTER(SessionOptions),
                      use=c_int, longest_context=c_bool, gpu_bytes=u64, host_bytes=u64, gpu_layers=c_int32,
                      cpu_moe_layers=u32)
PlanPart = struct("nb_plan_part", device=ctypes.c_char * 320, free_bytes=u64, weight_bytes=u64,
                  cache_bytes=u64, state_bytes=u64, work_bytes=u64, decode_bytes=u64)
Plan = struct("nb_plan", size=c_size_t, gpu=PlanPart, host=PlanPart, layers=u32, host_embedding=c_bool,
              host_layers=u32, host_feed_forwards=u32, stream_tokens=u32, session=SessionOptions,
              decode_rate=c_double, summary=ctypes.c_char * 1024)
ModelInfo = struct("nb_model_info", architecture=c_char_p, vocabulary=u32, width=u32, layers=u32,
                   trained_context=u32, parameters=u64, weight_bytes=u64, decode_bytes=u64,
                   kv_bytes_per_token=u64, type=c_char_p, default_context=u32, state_bytes=u64,
                   default_sequences=u32, table_sequences=u32)
Input = struct("nb_input", sequence=u32, tokens=Ids, count=c_size_t, outputs=c_size_t)
Batch = struct("nb_batch", size=c_size_t, inputs=POINTER(Input), input_count=c_size_t, select=Ids,
               select_count=c_size_t, logits=c_void_p, logits_capacity=c_size_t, top=u32, top_ids=Ids,
               logprobs=c_bool)
Prompt = struct("nb_prompt", size=c_size_t, messages=POINTER(Message), message_count=c_size_t, thinking=c_int,
                text=Text, ids=Ids, id_count=c_size_t, tools=POINTER(Tool), tool_count=c_size_t,
                reasoning_effort=c_char_p, template_arguments=Text, continue_last=c_bool)
LogitBias = struct("nb_logit_bias", token=c_int32, bias=c_float)
GenerateOptions = struct("nb_generate_options", size=c_size_t, max_tokens=u32, temperature=c_float, top_k=u32,
                         top_p=c_float, min_p=c_float, repeat_penalty=c_float, ignore_eos=c_bool, seed=u64,
                         stop=POINTER(c_char_p), stop_count=c_size_t, presence_penalty=c_float,
                         frequency_penalty=c_float, logit_biases=POINTER(LogitBias),
                         logit_bias_count=c_size_t, reasoning_budget=u32, json_schema=Text, regex=Text,
                         tool_choice=c_int, tool_name=c_char_p, single_call=c_bool)
CallPiece = struct("nb_call_piece", index=c_size_t, call=ToolCall)
Piece = struct("nb_piece", text=Text, token=c_int32, finish=c_int, prompt_tokens=c_size_t,
               generated_tokens=c_size_t, reasoning=Text, still_reasoning=c_bool, in_answer=c_bool,
               calls=POINTER(CallPiece), call_count=c_size_t, offset=c_size_t, stop=Text)
Logprob = struct("nb_logprob", token=c_int32, logprob=c_float)
Event = struct("nb_event", status=c_int, piece=POINTER(Piece), token=Logprob, top=POINTER(Logprob),
               top_count=c_size_t, cached_tokens=c_size_t)
OnEvent = ctypes.CFUNCTYPE(None, c_void_p, POINTER(Event))
Request = struct("nb_request", size=c_size_t, logprobs=c_bool, prompt_logprobs=c_bool, top_logprobs=u32,
                 on_event=OnEvent, is_wanted=c_void_p, user=c_void_p, cache_scope=Text, group=c_void_p)
Choices = struct("nb_choices", size=c_size_t, exact=c_bool, texts=POINTER(Text), count=c_size_t)
Score = struct("nb_score", probability=c_double, logprob=c_double, tokens=Ids, token_count=c_size_t,
               mass=c_double)
Table = struct("nb_table", size=c_size_t, truncate=c_bool, cells=c_void_p, rows=c_size_t, columns=c_size_t,
               has_ids=c_bool)
RowResult = struct("nb_row_result", status=c_int, error=c_char_p, values=c_void_p, mass=c_double,
                   tokens=c_size_t, cut_bytes=c_size_t)
Placeholders = struct("nb_placeholders", count=c_size_t, names=POINTER(Text), parts=POINTER(Text))
Task = struct("nb_task", size=c_size_t, parts=POINTER(Text), raw=c_bool, system=Text, min_mass=c_double)
QuantizeOptions = struct("nb_quantize_options", size=c_size_t, type=c_char_p, threads=u32, progress=Progress,
                         force=c_bool, lora=c_char_p)
QuantizeResult = struct("nb_quantize_result", file_bytes=u64, weight_bytes=u64, parameters=u64,
                        relative_error=c_double, caveat=c_char_p, type=c_char_p)
DownloadOptions = struct("nb_download_options", size=c_size_t, purpose=c_int, force=c_bool, progress=Progress,
                         on_note=c_void_p, on_preview=c_void_p)
CachedModel = struct("nb_cached_model", name=c_char_p, kind=c_char_p, path=c_char_p, bytes=u64,
                     source_gone=c_bool)
# fmt: on


def last_error(status: int) -> Error:
    """That of this thread."""
    kind = {ERROR_CONTEXT: ContextError, ERROR_CANCELLED: CancelledError}.get(status, Error)
    error = kind(library.nb_error_message().decode(errors="replace"))
    error._status = status
    return error


def _raise_on_failure(status: int, *_: Any) -> None:
    if status != 0:
        raise last_error(status)


def _declare(name: str, *arguments: Any, returns: Any = c_int, of: ctypes.CDLL = library) -> None:
    function = getattr(of, name)
    function.argtypes = arguments
    function.restype = returns
    if returns is c_int:
        function.errcheck = _raise_on_failure


_handle, _made, _count = c_void_p, POINTER(c_void_p), POINTER(c_size_t)
_rows = POINTER(POINTER(RowResult))
_declare("nb_error_message", returns=c_char_p)
_declare("nb_version", returns=c_char_p)
_declare("nb_free", c_void_p, returns=None)
_declare("nb_device_open", c_char_p, u32, _made)
_declare("nb_device_close", _handle, returns=None)
_declare("nb_device_description", _handle, returns=c_char_p)
_declare("nb_device_passed_over", _handle, returns=c_char_p)
_declare("nb_device_allocate", _handle, u64, POINTER(Memory))
_declare("nb_device_deallocate", _handle, Memory, returns=None)
_declare("nb_device_copy", _handle, Memory, Memory)
_declare("nb_device_wait", _handle)
_declare("nb_matrix_create", _handle, POINTER(Weights), _made)
_declare("nb_matrix_free", _handle, returns=None)
_declare("nb_matmul", _handle, c_float, POINTER(Product))
_declare("nb_q4k_matmul", _handle, POINTER(Weights), c_float, POINTER(Product))
_declare("nb_mxfp4_expert", _handle, POINTER(Weights), POINTER(Expansion))
_declare("nb_routed_matmul", _handle, POINTER(Routing), POINTER(Product))
_declare("nb_int4_gather", _handle, POINTER(Int4Table), POINTER(Gather))
_declare("nb_selected_logits", _handle, POINTER(Weights), POINTER(Selection))
_declare("nb_matrix_selected_logits", _handle, POINTER(Selection))
_declare("nb_litert_open", c_char_p, _made)
_declare("nb_litert_close", _handle, returns=None)
_declare("nb_litert_table_name", _handle, c_size_t, returns=c_char_p)
_declare("nb_litert_get_table", _handle, c_char_p, POINTER(POINTER(Int4Table)))
_declare("nb_inspect", c_char_p, POINTER(c_char_p))
_declare("nb_quantize", c_char_p, c_char_p, POINTER(QuantizeOptions), POINTER(POINTER(QuantizeResult)))
_declare("nb_tokenize", _handle, Text, u32, POINTER(Ids), _count)
_declare("nb_tokenize_prompt", _handle, POINTER(Prompt), POINTER(Ids), _count)
_declare("nb_detokenize", _handle, Ids, c_size_t, POINTER(POINTER(ctypes.c_char)), _count)
_declare("nb_detokenize_special", _handle, Ids, c_size_t, POINTER(POINTER(ctypes.c_char)), _count)
_declare("nb_tokenize_spans", _handle, Text, u32, POINTER(POINTER(TokenSpan)), _count)
_declare("nb_model_open", c_char_p, POINTER(ModelOptions), _made)
_declare("nb_model_close", _handle, returns=None)
_declare("nb_model_get_info", _handle, returns=POINTER(ModelInfo))
_declare("nb_plan_model", c_char_p, POINTER(ModelOptions), POINTER(Plan))
_declare("nb_model_get_plan", _handle, returns=POINTER(Plan))
_declare("nb_model_get_device", _handle, returns=c_void_p)
_declare("nb_model_get_tokenizer", _handle, _made)
_declare("nb_given_top_p", c_float, returns=c_float)
_declare("nb_model_get_sampling", _handle, POINTER(GenerateOptions))
_declare("nb_session_create", _handle, POINTER(SessionOptions), _made)
_declare("nb_session_free", _handle, returns=None)
_declare("nb_session_run", _handle, POINTER(Batch))
_declare("nb_session_truncate", _handle, u32, c_size_t)
_declare("nb_generation_create", _handle, POINTER(Prompt), POINTER(GenerateOptions), _made)
_declare("nb_generation_next", _handle, POINTER(POINTER(Piece)))
_declare("nb_generation_free", _handle, returns=None)
_declare("nb_batcher_create", _handle, POINTER(SessionOptions), _made)
_declare("nb_batcher_free", _handle, returns=None)
_declare("nb_batcher_add", _handle, POINTER(Prompt), POINTER(GenerateOptions), POINTER(Request))
_declare("nb_batcher_step", _handle, returns=c_size_t)
_declare("nb_choose", _handle, POINTER(Prompt), POINTER(Choices), POINTER(POINTER(Score)))
_declare("nb_split_placeholders", Text, POINTER(POINTER(Placeholders)))
_declare("nb_classify", _handle, POINTER(Task), POINTER(Choices), POINTER(Table), _rows)
_declare("nb_rerank", _handle, Text, Text, POINTER(Table), _rows)
_declare("nb_embed", _handle, POINTER(Table), _rows)


@cache
def hub_library() -> ctypes.CDLL:
    """Loaded when first needed, so that only a program that downloads gets libcurl and its TLS library."""
    try:
        hub = ctypes.CDLL(HUB_LIBRARY)
    except OSError as error:
        raise Error(f"cannot load the library for hub names: {error}") from None
    _declare("nb_download", c_char_p, POINTER(DownloadOptions), POINTER(c_char_p), of=hub)
    _declare("nb_list", POINTER(POINTER(CachedModel)), _count, of=hub)
    _declare("nb_remove", c_char_p, POINTER(u64), of=hub)
    return hub


def c_path(path: str | os.PathLike[str]) -> bytes:
    try:
        encoded = os.fsencode(path)
    except (TypeError, UnicodeError) as error:
        raise Error(f"not a path or a hub name: {error}") from None
    if b"\0" in encoded:
        raise Error("the path holds a NUL character")
    return encoded


def c_string(text: str, name: str) -> bytes:
    encoded = utf8(text, name)
    if b"\0" in encoded:
        raise Error(f"{name} holds a NUL character")
    return encoded


def utf8(text: str, name: str) -> bytes:
    if not isinstance(text, str):
        raise Error(f"{name} must be a string, not {type(text).__name__}")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise Error(f"{name}: {error}") from None


def c_array(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)


def c_text(text: Any, name: str) -> Any:
    encoded = utf8(text, name)
    return Text(data=ctypes.create_string_buffer(encoded), length=len(encoded))


def from_c_text(text: Any) -> str:
    return ctypes.string_at(text.data, text.length).decode() if text.length else ""


@contextmanager
def result(pointer_type: Any) -> Iterator[Any]:
    """A pointer for a call to fill in, which is freed afterwards."""
    pointer = pointer_type()
    try:
        yield pointer
    finally:
        library.nb_free(pointer)


def _release(free: Callable[[Any], None], value: Any, parent: Handle | None, owner: int) -> None:
    if owner == os.getpid():  # in a forked child, a thread that is gone may hold the device's lock
        free(value)


class Handle:
    """Owns a C object. It is freed when nothing refers to it, so never during a call that was given it,
    and always before its parent."""

    def __init__(self, value: Any, free: Callable[[Any], None], parent: Handle | None = None) -> None:
        self._as_parameter_ = value
        self.free = weakref.finalize(self, _release, free, value, parent, os.getpid())
        self.free.atexit = False  # another thread may still be using it

    @classmethod
    def create(cls, make: Any, free: Any, *arguments: Any) -> Handle:
        """A first argument that is a handle becomes the parent."""
        pointer = c_void_p()
        make(*arguments, pointer)
        return cls(pointer, free, arguments[0] if isinstance(arguments[0], Handle) else None)


Self = TypeVar("Self", bound="Resource")


class Resource:
    """Something that can be closed, by `close` or by `with`."""

    _handle: Handle | None = None

    def _open_handle(self) -> Handle:
        handle = self._handle
        if handle is None:
            raise Error(f"the {type(self).__name__} is closed")
        return handle

    def close(self) -> None:
        """Frees the memory, as soon as calls under way and objects made from this one are done with it."""
        self._handle = None

    def __reduce__(self) -> NoReturn:
        raise Error(f"a {type(self).__name__} cannot be pickled or copied; make one in each process")

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
