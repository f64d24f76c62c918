"""Labels a Ray Dataset, on any number of machines. Needs the extra: pip install 'nibble[ray]'."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow
import ray

from ._native import Error, library
from ._tables import Note, split_prompt
from .model import Model

_log = logging.getLogger(__name__)


class Classifier:
    """For `Dataset.map_batches`, which makes one in each actor. It adds the columns `label`, `p_<label>` for
    each label, `error`, with `exact` `mass`, and with `truncate` `cut_bytes`; `prefix` goes before these.

    The arguments are those of `Model` and `Model.classify`. By default an actor with a GPU takes the best
    device that works, and the CPU uses as many threads as Ray gave the actor.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        labels: Sequence[str],
        prompt: str,
        *,
        system: str | None = None,
        raw: bool = False,
        exact: bool = False,
        truncate: bool = False,
        min_mass: float = 0.001,
        prefix: str = "",
        **model_options: Any,
    ) -> None:
        if isinstance(labels, str):
            raise Error("labels must be a list of strings, not one string")
        self._names = [label.strip() for label in labels]
        if len(set(self._names)) < len(self._names):
            raise Error("two labels are the same but for spaces, and would share a column")
        self._labels = labels if raw else self._names  # as in the command
        self._prefix, self._columns = prefix, set(split_prompt(prompt)[1])
        self._task: dict[str, Any] = {
            "prompt": prompt,
            "system": system,
            "raw": raw,
            "exact": exact,
            "truncate": truncate,
            "min_mass": min_mass,
        }
        given: dict[str, Any] = {}
        if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
            resources = ray.get_runtime_context().get_assigned_resources()
            given = {
                "device": "auto" if resources.get("GPU") else "cpu",
                "threads": max(int(resources.get("CPU", 1)), 1),
            }
        self._model = Model(model, **given | model_options)
        if reason := library.nb_device_passed_over(library.nb_model_get_device(self._model._open_handle())):
            _log.warning("running on %s: %s", self._model.device_description, reason.decode())
        self._model.classify(
            [], self._labels, **self._task
        )  # a bad prompt or label fails here, not in each batch

    def __call__(self, batch: Any) -> Any:
        """Takes and gives a pyarrow Table, which keeps every column's type, or a dict of numpy arrays."""
        is_dict = isinstance(batch, Mapping)
        if not is_dict and not isinstance(batch, pyarrow.Table):
            raise Error('batch_format must be "pyarrow" or "numpy"')
        names = list(batch) if is_dict else batch.column_names
        if absent := self._columns - set(names):
            raise Error(f"there is no column {min(absent)!r}, only {', '.join(map(repr, names))}")
        cells = [batch[name] if is_dict else batch[name].to_pylist() for name in self._columns]
        added = self._score([dict(zip(self._columns, row, strict=True)) for row in zip(*cells, strict=True)])
        if taken := added.keys() & set(names):
            raise Error(f"there is a column {min(taken)!r} already; give the new ones a prefix")
        if is_dict:
            return {
                **batch,
                **{name: column.to_numpy(zero_copy_only=False) for name, column in added.items()},
            }
        for name, column in added.items():
            batch = batch.append_column(name, column)
        return batch

    def _score(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        notes: list[Note] = []
        masses: list[float] = []
        on_mass = masses.append if self._task["exact"] else None
        scores = self._model.classify(rows, self._labels, **self._task, on_note=notes.append, on_mass=on_mass)
        errors: list[str | None] = [None] * len(rows)
        cut_bytes = np.zeros(len(rows), np.int64)
        for note in notes:
            errors[note.row], cut_bytes[note.row] = note.error, note.cut_bytes
        failed = np.isnan(scores[:, 0])
        names = self._names
        added = {"label": pyarrow.array(np.array(names)[scores.argmax(1)], pyarrow.string(), mask=failed)}
        added |= {f"p_{name}": pyarrow.array(scores[:, i], mask=failed) for i, name in enumerate(names)}
        if on_mass:
            added["mass"] = pyarrow.array(np.array(masses), mask=failed)
        added["error"] = pyarrow.array(errors, pyarrow.string())
        if self._task["truncate"]:
            added["cut_bytes"] = pyarrow.array(cut_bytes)
        return {self._prefix + name: column for name, column in added.items()}
