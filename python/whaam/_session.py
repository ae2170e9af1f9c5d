"""Inference."""

from collections.abc import Sequence
from typing import Any

from whaam import _native
from whaam._arrays import Feed, pack, unpack
from whaam._custom import CustomOp
from whaam._errors import checking_options
from whaam._model import ModelLike, container_types, load
from whaam._options import Options, Passes, public_plan, to_json


class Session:
    """A model compiled for inference. Any number of threads may run it at once.

    ``outputs`` selects any tensors of the model. ``device`` is "cpu", "cuda" or "reference".
    ``threads`` defaults to the available cores, and does not change results. With
    ``precision="bf16"``, or on a GPU "tf32", large matmuls round their operands where the device
    has such instructions, and elsewhere there is a warning.
    ``passes`` switches optional compiler passes, by name or all at once.
    ``memory_limit`` is the most bytes that state and workspace may take together. ``ops`` are your
    own. ``seed`` starts the random ops.
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        outputs: Sequence[str] | None = None,
        device: str = "cpu",
        threads: int | None = None,
        precision: str = "f32",
        passes: Passes = True,
        memory_limit: int | None = None,
        ops: Sequence[CustomOp] = (),
        seed: int = 0,
    ) -> None:
        plain_options = to_json(
            outputs=outputs,
            device=device,
            threads=threads,
            precision=precision,
            passes=passes,
            memory_limit=memory_limit,
            seed=seed,
        )
        # The native module takes the model out of the list, and can then free its weights early.
        handed_over = [load(model)._native]
        self._containers = container_types(handed_over[0])
        with checking_options():
            self._native = _native.Session(handed_over, Options(json=plain_options, ops=ops))

    def run(self, feed: Feed) -> dict[str, Any]:
        """Compute the outputs. Symbolic dimensions may differ from call to call.

        Sequences are lists, maps are dicts, an empty optional is ``None``, and strings come in
        arrays of objects.
        """
        return unpack(self._native.run(pack(feed, self._containers)))

    def plan(self, feed: Feed) -> dict[str, Any]:
        """Describe a run: ``state_bytes``, ``workspace_bytes`` and ``kernels``.

        It computes nothing, unless data decides a shape, a branch or a loop.
        """
        return public_plan(self._native.plan(pack(feed, self._containers)))
