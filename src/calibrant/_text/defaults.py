"""The window, stride, start token and chat template of a language model, where the user did not choose them."""

from pathlib import Path

from calibrant._base.errors import CalibrantError, check_integer, first_line, quote
from calibrant._base.options import ModelOptions, PathLike, Unset
from calibrant._text.backend import Backend, EncoderDecoder

_LONGEST_DEFAULT_WINDOW = 2048
_LLAMA_CPP_WINDOW = 512


def check_protocol(options: ModelOptions) -> None:
    """Refuse options that the protocol rules out, before a model is loaded."""
    if options.window is not None:
        shortest_with_a_target = {"joined": 2, "llama.cpp": 3}.get(options.protocol or "", 1)
        check_integer("--window", options.window, shortest_with_a_target)
    if options.protocol == "llama.cpp" and options.stride not in (None, options.window or _LLAMA_CPP_WINDOW):
        raise CalibrantError("the windows of the llama.cpp protocol do not overlap; leave out the stride")
    if options.protocol == "joined" and options.start_token not in (Unset.NOT_GIVEN, "auto", None):
        raise CalibrantError("the joined protocol has no start token; leave it out")


def resolve_window_and_stride(backend: Backend, options: ModelOptions) -> tuple[int, int]:
    """Return the window and the stride in tokens. By default windows overlap by half, except under llama.cpp."""
    if options.protocol == "llama.cpp":
        window = stride = options.window or int(min(backend.context, _LLAMA_CPP_WINDOW))
    else:
        window = options.window or int(min(backend.context, _LONGEST_DEFAULT_WINDOW))
        stride = options.stride or max(window // 2, 1)
    if not stride <= window <= backend.context:
        raise CalibrantError(
            f"stride is {stride} and window is {window}; "
            f"keep stride <= window <= {backend.context}, the model's context"
        )
    return window, stride


def resolve_start_token(backend: Backend, token: str | int | Unset | None, protocol: str) -> int | None:
    """Return the id of the token that is put before each text, or None if there is to be none."""
    if token is None or protocol == "joined" or isinstance(backend, EncoderDecoder):
        return None
    vocabulary = backend.vocabulary()
    if token == "auto" or isinstance(token, Unset):
        if protocol == "llama.cpp" and not vocabulary.adds_beginning:
            return None
        token = "auto"
        start = _default_start_token(backend)
    else:
        start = backend.token_id(token) if isinstance(token, str) else token
    if start is None or not 0 <= start < vocabulary.size:
        raise CalibrantError(f"{backend.name} has no start token {quote(token)}; name one of its tokens, or none")
    return int(start)


def _default_start_token(backend: Backend) -> int | None:
    """Return the BOS token, or else the one that separated documents in training.

    That is the EOS token, unless the chat template uses it to close a turn and the vocabulary has a better one.
    """
    vocabulary = backend.vocabulary()
    if vocabulary.beginning is not None or vocabulary.end is None:
        return vocabulary.beginning
    template = backend.chat_template() or ""
    end_names = ("eos_token", *(backend.decode([[vocabulary.end]]) or ()))
    if not any(name in template for name in end_names):
        return vocabulary.end
    separators = (vocabulary.separator, backend.token_id("<|endoftext|>"))
    return next((token for token in separators if token is not None), vocabulary.end)


def read_chat_template(path: PathLike) -> str:
    """Return the Jinja template in a file. Refuse a file that is plainly something else, such as JSON."""
    try:
        template = Path(path).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise CalibrantError(
            f"cannot read the chat template {quote(str(path), 200)} ({first_line(error)}); give a Jinja file in UTF-8"
        ) from error
    if "messages" not in template or template.lstrip().startswith(('{"', "{\n")):
        raise CalibrantError(f"{quote(str(path), 200)} is not a chat template; give a file such as chat_template.jinja")
    return template
