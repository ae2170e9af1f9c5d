"""Generating text."""

import json
import numbers
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, overload

from whaam import _native
from whaam._arrays import Array
from whaam._custom import CustomOp
from whaam._errors import OptionError, checking_options
from whaam._model import ModelLike, StrPath, load
from whaam._options import Options, Passes, to_json

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int] | Array
_TOKEN_LIMIT = 2**32


@dataclass(frozen=True, kw_only=True)
class Reply:
    """What a model has added to a prompt.

    ``text`` has no special tokens and no stop text, and is empty without a tokenizer. ``tokens``
    go up to and include the one that ended the reply. The rates are those of the whole call.
    """

    text: str
    tokens: list[int]
    prompt_tokens_per_second: float = field(compare=False)
    tokens_per_second: float = field(compare=False)


@dataclass(frozen=True)
class Messages:
    """A conversation on its way to the native module."""

    json: str


class Generator:
    """A language model compiled to generate text. Threads that use it take turns.

    ``model`` may be a folder. ``tokenizer`` defaults to the one that the model was trained with,
    or else the one beside it. ``adapter`` is a file that whaam saved, or a folder of PEFT's.
    ``seed`` starts the draws of the calls that bring no seed. The other options are ``Session``'s.
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        tokenizer: StrPath | None = None,
        adapter: StrPath | None = None,
        device: str = "cpu",
        threads: int | None = None,
        precision: str = "f32",
        passes: Passes = True,
        memory_limit: int | None = None,
        ops: Sequence[CustomOp] = (),
        seed: int = 0,
    ) -> None:
        plain_options = to_json(
            device=device,
            threads=threads,
            precision=precision,
            passes=passes,
            memory_limit=memory_limit,
            seed=seed,
        )
        with checking_options():
            options = Options(json=plain_options, ops=ops)
            self._native = _native.Generator(load(model)._native, tokenizer, adapter, options)
        _warn(self._native, stacklevel=3)

    @overload
    def generate(self, prompt: Prompt, **options: Any) -> Reply: ...

    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Any) -> list[Reply]: ...

    def generate(self, prompt: Prompt | Sequence[Prompt], **options: Any) -> Reply | list[Reply]:
        """Return the reply to a text, messages or token ids, or one for each in a list of those.

        A text goes through the chat template, if there is one, unless ``raw=True``. ``system`` is
        a system message. The reply ends with the model's end token, before any of the texts in
        ``stop``, or after ``max_tokens``, which is 256 by default.

        Decoding is greedy unless a ``temperature`` is given. Then ``top_k`` and ``top_p`` narrow
        the tokens that are drawn from, and ``seed`` makes the draws repeat.
        """
        return generate_with(self._native, prompt, options)

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Yield the text of one reply in pieces, as it comes. The options are ``generate``'s."""
        prompts = _plain(prompt)
        if _is_batch(prompts):
            raise OptionError("stream takes one prompt; generate takes several")
        with checking_options():
            stream = self._native.stream(_native_prompt(prompts), to_json(**options))
        _warn(self._native, stacklevel=3)
        return self._pieces(stream)

    def _pieces(self, stream: _native.Stream) -> Iterator[str]:
        yield from iter(stream.next_piece, None)
        _warn(self._native, stacklevel=3)


def generate_with(
    generator: _native.Generator, prompt: Prompt | Sequence[Prompt], options: dict[str, Any]
) -> Reply | list[Reply]:
    """What ``generate`` does, on a generator or a trainer."""
    given = _plain(prompt)
    is_batch = given == [] or _is_batch(given)
    with checking_options():
        prompts = [_native_prompt(_plain(one)) for one in (given if is_batch else [given])]
        replies = [Reply(**reply) for reply in generator.generate(prompts, to_json(**options))]
    _warn(generator, stacklevel=4)
    return replies if is_batch else replies[0]


def _plain(prompt: Any) -> str | Sequence[Any]:
    """A text or a list, in place of an array, a tensor or a column of a frame."""
    if hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
        raise OptionError(f"expected a text, messages or token ids, found {type(prompt).__name__}")
    return prompt


def _is_batch(prompt: str | Sequence[Any]) -> bool:
    if isinstance(prompt, str) or len(prompt) == 0:
        return False
    return not isinstance(prompt[0], Mapping | numbers.Number)


def _native_prompt(prompt: str | Sequence[Any]) -> str | list[int] | Messages:
    if isinstance(prompt, str):
        return prompt
    messages = [dict(item) for item in prompt if isinstance(item, Mapping)]
    if messages and len(messages) == len(prompt):
        return Messages(json.dumps(messages))
    for token in prompt:
        if not isinstance(token, numbers.Integral) or not 0 <= int(token) < _TOKEN_LIMIT:
            raise OptionError(f"expected messages or token ids, found {token!r} among them")
    return [int(token) for token in prompt]


def _warn(generator: _native.Generator, stacklevel: int) -> None:
    for warning in generator.take_warnings():
        warnings.warn(warning, stacklevel=stacklevel)
