"""A call past each kernel limit of docs/limits.md is refused within a second of processor time and 2 GB."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pytest

from bare_files import write_model
from nibble import Device, Error, Model
from nibble import _native as native
from nibble._arrays import TYPES
from nibble._native import Handle, library
from nibble.device import host_memory

pytestmark = pytest.mark.unsanitized

CAP, SECONDS, PAST = 2 * 10**9, 1, 2**30 + 1
# Arrays of such lengths would not fit under the cap, so the calls are C's, and every buffer is this one.
ZEROS = np.zeros(1024, np.float32)
MEMORY = host_memory(ZEROS)


@pytest.fixture(scope="module")
def refuses():
    """Runs a function that returns a call, and then the call, in another process."""
    with (
        pytest.MonkeyPatch.context() as patch,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        patch.setenv("OPENBLAS_NUM_THREADS", "1")  # numpy reserves address space for each
        process.submit(resource.setrlimit, resource.RLIMIT_AS, (CAP, CAP)).result()

        def run(message, prepare, **changes):
            error, seconds = process.submit(attempt, prepare, changes).result(60)
            assert message in error
            assert seconds < SECONDS

        yield run


def attempt(prepare, changes):
    call, start = prepare(**changes), time.process_time()
    with pytest.raises(Error) as refusal:
        call()
    return str(refusal.value), time.process_time() - start


def cpu():
    return Device("cpu", 1)._open_handle()


def weights(kind="q4_k", **changes):
    return native.Weights(**{"type": TYPES[kind].number, "rows": 1, "columns": 256, "data": MEMORY} | changes)


def product(count=1):
    return native.Product(count=count, input=MEMORY, output=MEMORY)


def selection(**changes):
    fields = {"hidden": MEMORY, "hidden_count": 1, "ids": MEMORY, "id_count": 1, "output": MEMORY}
    return native.Selection(**fields | changes)


def matrix(**changes):
    return Handle.create(library.nb_matrix_create, library.nb_matrix_free, cpu(), weights(**changes))


def create(**changes):
    return partial(matrix, **changes)


def q4k_matmul(count=1, **changes):
    return partial(library.nb_q4k_matmul, cpu(), weights(**changes), 1, product(count))


def expand(**changes):
    expansion = native.Expansion(output=MEMORY)
    return partial(library.nb_mxfp4_expert, cpu(), weights("mxfp4", **changes), expansion)


def select(hidden_count=1, id_count=1, **changes):
    chosen = selection(hidden_count=hidden_count, id_count=id_count)
    return partial(library.nb_selected_logits, cpu(), weights(**changes), chosen)


def matmul(count):
    return partial(library.nb_matmul, matrix(), 1, product(count))


def route(count=1, slots=1):
    routing = native.Routing(slots=slots, experts=MEMORY)
    return partial(library.nb_routed_matmul, matrix(), routing, product(count))


def select_from_matrix(**changes):
    return partial(library.nb_matrix_selected_logits, matrix(), selection(**changes))


def gather(rows=1, width=1, count=1):
    table = native.Int4Table(rows=rows, width=width, data=MEMORY)
    wanted = native.Gather(ids=MEMORY, count=count, columns=1, output=MEMORY)
    return partial(library.nb_int4_gather, cpu(), table, wanted)


def past_the_limit(name, least):
    return f"{name} is {PAST}; it must be from {least} to {2**30}"


@pytest.mark.parametrize("prepare", [create, q4k_matmul, expand, select])
def test_weights(refuses, prepare):
    refuses(past_the_limit("weights.rows", 1), prepare, rows=PAST)
    refuses(past_the_limit("weights.columns", 1), prepare, columns=PAST)
    refuses(past_the_limit("experts times rows", 1), prepare, experts=5, rows=PAST // 5)
    refuses("experts times rows", prepare, experts=2**63 + 1, rows=2)  # which would wrap to 2


@pytest.mark.parametrize("prepare", [matmul, q4k_matmul, route])
def test_input_rows(refuses, prepare):
    refuses(past_the_limit("product.count", 0), prepare, count=PAST)


def q4k_matmul_of_weights_that_fit_only_once(count):
    blocks = np.zeros((CAP * 3 // 5 // 144, 144), np.uint8)
    return lambda: q4k_matmul(count, rows=len(blocks), data=host_memory(blocks))()


def test_a_product_is_checked_before_its_weights_are_packed(refuses):
    refuses(past_the_limit("product.count", 0), q4k_matmul_of_weights_that_fit_only_once, count=PAST)


def test_routed_slots(refuses):
    refuses("routing.slots is 65; it must be from 1 to 64", route, slots=65)


@pytest.mark.parametrize("prepare", [select, select_from_matrix])
def test_selections(refuses, prepare):
    refuses(past_the_limit("selection.id_count", 0), prepare, id_count=PAST)
    refuses(past_the_limit("selection.hidden_count", 0), prepare, hidden_count=PAST)


def test_gathers(refuses):
    refuses(past_the_limit("table.rows", 1), gather, rows=PAST)
    refuses(past_the_limit("table.width", 1), gather, width=PAST)
    refuses(past_the_limit("gather.count", 0), gather, count=PAST)


def run_session(path, top):
    with Model(path, "cpu", threads=1, type="keep") as model:
        session = Handle.create(
            library.nb_session_create, library.nb_session_free, model._open_handle(), native.SessionOptions()
        )
    ids = ZEROS.ctypes.data_as(native.Ids)
    inputs = (native.Input * 1)(native.Input(tokens=ids, count=1, outputs=1))
    batch = native.Batch(
        inputs=inputs, input_count=1, logits=MEMORY.data, logits_capacity=len(ZEROS), top=top, top_ids=ids
    )
    return partial(library.nb_session_run, session, batch)


def test_top_logits(refuses, tmp_path):
    path = write_model(tmp_path, "llama", vocab_size=200)
    refuses("top is 129; the limit is 128", run_session, path=path, top=129)
