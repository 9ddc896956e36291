"""The window, stride, start token and chat template of a language model, where the user did not choose them."""

from contextlib import suppress
from pathlib import Path

from calibrant._base.errors import CalibrantError, check_integer, first_line, quote
from calibrant._base.options import ModelOptions, PathLike, Unset
from calibrant._text.backend import Backend, EncoderDecoder

_LONGEST_DEFAULT_WINDOW = 2048
_LONGEST_PROMPT_WINDOW = 1 << 24  # for a network whose context has no limit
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


def resolve_prompt_window(backend: Backend, options: ModelOptions) -> tuple[int, int]:
    """Return the window and the stride for rows with a prompt, which by default get the model's whole context."""
    window = options.window or int(min(backend.context, _LONGEST_PROMPT_WINDOW))
    return window, options.stride or max(window // 2, 1)


def resolve_start_token(backend: Backend, token: str | int | Unset | None, protocol: str) -> int | None:
    """Return the id of the token that is put before each text, or None if there is to be none."""
    if token is None or protocol == "joined" or isinstance(backend, EncoderDecoder):
        return None
    vocabulary = backend.vocabulary()
    if token == "auto" or isinstance(token, Unset):
        if protocol == "llama.cpp" and vocabulary.prepended is None:
            return None
        token = "auto"
        start = _default_start_token(backend)
    else:
        start = backend.token_id(token) if isinstance(token, str) else token
    if start is None or not 0 <= start < vocabulary.size:
        raise missing_start_token_error(backend, token if start is None else start)
    return int(start)


def missing_start_token_error(backend: Backend, token: object) -> CalibrantError:
    return CalibrantError(
        f"{backend.name} has no start token {quote(token)} among those that its network takes; name one with "
        "--start-token, or pass --start-token none"
    )


def _default_start_token(backend: Backend) -> int | None:
    """Return the token that the tokenizer puts before a text, or else the one that parted documents in training.

    That is the BOS token, or else the EOS token, unless the chat template uses it to open or to close each turn.
    """
    vocabulary = backend.vocabulary()
    if vocabulary.prepended is not None:
        return vocabulary.prepended
    chat = ""
    if backend.chat_template():
        turns = [{"role": role, "content": "a"} for role in ("user", "assistant", "user", "assistant")]
        with suppress(Exception):  # A template is a program, and may raise anything.
            chat = backend.render(None, {"messages": turns, "add_generation_prompt": False})

    def marks_turns(token: int) -> bool:
        (spelling,) = backend.decode([[token]]) or [""]
        return spelling == "<|im_start|>" or (bool(spelling) and chat.count(spelling) > 1)

    ordered = (vocabulary.beginning, vocabulary.end, vocabulary.separator, backend.token_id("<|endoftext|>"))
    candidates = [token for token in ordered if token is not None]
    fallback = vocabulary.beginning if vocabulary.end is None else vocabulary.end
    return next((token for token in candidates if not marks_turns(token)), fallback)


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
