"""The window, stride, start token and chat template of a language model, where the user did not choose them."""

from pathlib import Path

from calibrant._base.errors import CalibrantError, check_whole, first_line, quote
from calibrant._base.options import ModelOptions, PathLike, Unset
from calibrant._text.backend import Backend, EncoderDecoder

_LONGEST_DEFAULT_WINDOW = 2048
_LLAMA_CPP_WINDOW = 512


def check_protocol(running: ModelOptions) -> None:
    """Refuse options that the protocol rules out, before a model is loaded."""
    if running.window is not None:
        check_whole("--window", running.window, {"joined": 2, "llama.cpp": 3}.get(running.protocol or "", 1))
    if running.protocol == "llama.cpp" and running.stride not in (None, running.window or _LLAMA_CPP_WINDOW):
        raise CalibrantError("the windows of the llama.cpp protocol do not overlap; leave out the stride")
    if running.protocol == "joined" and running.start_token not in (Unset.NOT_GIVEN, "auto", None):
        raise CalibrantError("the joined protocol has no start token; leave it out")


def _usual_start(backend: Backend) -> int | None:
    """The beginning token, or else what parted the documents in training, which is not one that closes a turn."""
    vocabulary, template = backend.vocabulary(), backend.chat_template() or ""
    if vocabulary.beginning is not None or vocabulary.end is None:
        return vocabulary.beginning
    if not any(name in template for name in ("eos_token", *(backend.decode([[vocabulary.end]]) or ()))):
        return vocabulary.end
    others = (vocabulary.separator, backend.token_id("<|endoftext|>"))
    return next((token for token in others if token is not None), vocabulary.end)


def start_id(backend: Backend, token: str | int | Unset | None, protocol: str) -> int | None:
    if token is None or protocol == "joined" or isinstance(backend, EncoderDecoder):
        return None
    vocabulary = backend.vocabulary()
    if token == "auto" or isinstance(token, Unset):
        if protocol == "llama.cpp" and not vocabulary.adds_beginning:
            return None
        token, found = "auto", _usual_start(backend)
    else:
        found = backend.token_id(token) if isinstance(token, str) else token
    if found is None or not 0 <= found < vocabulary.size:
        raise CalibrantError(f"{backend.name} has no start token {quote(token)}; name one of its tokens, or none")
    return int(found)


def template_in(path: PathLike) -> str:
    try:
        template = Path(path).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise CalibrantError(
            f"cannot read the chat template {quote(str(path), 200)} ({first_line(error)}); give a Jinja file in UTF-8"
        ) from error
    if "messages" not in template or template.lstrip().startswith(('{"', "{\n")):
        raise CalibrantError(f"{quote(str(path), 200)} is not a chat template; give a file such as chat_template.jinja")
    return template


def window_and_stride(backend: Backend, running: ModelOptions) -> tuple[int, int]:
    whole = running.protocol == "llama.cpp"
    window = running.window or int(min(backend.context, _LLAMA_CPP_WINDOW if whole else _LONGEST_DEFAULT_WINDOW))
    stride = window if whole else running.stride or max(window // 2, 1)
    if not stride <= window <= backend.context:
        raise CalibrantError(
            f"stride is {stride} and window is {window}; "
            f"keep stride <= window <= {backend.context}, the model's context"
        )
    return window, stride
