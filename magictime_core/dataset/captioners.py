"""Who answers a prompt about some pictures: an OpenAI-compatible server, or a transformers model on this machine."""

import ipaddress
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Any, Protocol, TypeVar
from urllib.parse import urlsplit

import numpy as np
from PIL import Image

from ..errors import MagicTimeError
from ..video.pictures import encode_picture

if TYPE_CHECKING:
    from requests import Response

LOCAL_MODEL = "Qwen/Qwen3-VL-4B-Instruct"
OPENAI_URL = "https://api.openai.com/v1"
MAX_TOKENS = 2048
ALL_IMAGES = 32
# Ollama and llama.cpp start with a context of 4,096 tokens, and Qwen-VL spends 1,024 or more on each picture.
SELF_HOSTED_IMAGES = 2
RETRIES, FIRST_PAUSE, LONGEST_PAUSE = 4, 0.5, 60
CUT_OFF = "the answer was cut off at the limit on tokens"

Result = TypeVar("Result")
CancelCheck = Callable[[], None]  # raises if the user has cancelled

log = logging.getLogger(__name__)


class BadAnswer(MagicTimeError):
    """A refusal, or an answer that is malformed or cut off. It was paid for."""


class NoAnswer(MagicTimeError):
    """One request failed, where others may succeed. A later build asks again."""


class Captioner(Protocol):
    model: str
    concurrency: int
    max_images: int  # in one request

    def ask(self, prompt: str, images: Sequence[np.ndarray]) -> str:
        """The answer's text. Any error but BadAnswer and NoAnswer would befall every clip alike."""


class ServerCaptioner:
    """An OpenAI-compatible server. One that speaks plain HTTP is self-hosted, and may have a small context."""

    def __init__(
        self,
        url: str,
        model: str,
        max_tokens: int = MAX_TOKENS,
        timeout: float = 300,
        concurrency: int = 8,
        check_cancelled: CancelCheck = lambda: None,
    ) -> None:
        self._on_this_machine = is_loopback(url)
        if not model:
            raise MagicTimeError(f"Set --model to the model that {url} should use.")
        self.url, self.model, self.max_tokens, self.timeout = url, model, max_tokens, timeout
        self.concurrency, self.check_cancelled = concurrency, check_cancelled
        self.max_images = ALL_IMAGES if urlsplit(url).scheme == "https" else SELF_HOSTED_IMAGES
        self._key, self._has_answered = key_for(url), False
        self._limit_field = "max_tokens"  # Ollama ignores the newer name, and OpenAI's newer models refuse this one

    def ask(self, prompt: str, images: Sequence[np.ndarray]) -> str:
        urls = (f"data:image/jpeg;base64,{encode_picture(image, 'JPEG', quality=90)}" for image in images)
        content = [
            *({"type": "image_url", "image_url": {"url": url}} for url in urls),
            {"type": "text", "text": prompt},
        ]
        response = self._send(content)
        if response.status_code == 400 and "max_completion_tokens" in response.text:
            self._limit_field = "max_completion_tokens"
            response = self._send(content)
        if response.status_code != 200:
            raise self._failure(response)
        try:
            choice = response.json()["choices"][0]
            message, ending = choice["message"], choice.get("finish_reason")
            text, refusal = message.get("content"), message.get("refusal")
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise NoAnswer("the server sent something other than a chat completion") from error
        if refusal or ending == "content_filter":
            raise BadAnswer("the model refused")
        if ending == "length":
            raise BadAnswer(CUT_OFF)
        return text if isinstance(text, str) else ""

    def _send(self, content: Any) -> "Response":
        """Try again, after longer and longer pauses, while the server is busy, failing or silent."""
        import requests

        messages = [{"role": "user", "content": content}]
        body = {"model": self.model, "messages": messages, self._limit_field: self.max_tokens}
        for retry in range(RETRIES):
            pause = FIRST_PAUSE * 2**retry
            try:
                response = self._post(body)
            except requests.ReadTimeout:
                log.warning(f"{self.url} has not answered in {self.timeout:g} s. Asking again.")
            except requests.RequestException:
                pass
            else:
                if response.status_code < 500 and response.status_code not in (408, 409, 429):
                    return response
                if (asked := response.headers.get("Retry-After", "")).isdecimal():
                    pause = min(int(asked), LONGEST_PAUSE)
            _cancellable(partial(time.sleep, pause), self.check_cancelled)
        try:
            return self._post(body)
        except (requests.ReadTimeout, requests.exceptions.ChunkedEncodingError) as error:
            fault = "did not answer in time" if isinstance(error, requests.ReadTimeout) else "broke off its answer"
            if self._has_answered:
                raise NoAnswer(f"the server {fault}") from error
            # Every other clip would wait as long, in vain.
            raise MagicTimeError(f"{self.url} {fault}, {RETRIES + 1} times. Restart the server.") from error
        except requests.RequestException as error:
            raise MagicTimeError(
                f"Cannot reach {self.url}, or read its answer. Check the address, and that the server runs."
            ) from error

    def _post(self, body: dict[str, Any]) -> "Response":
        import requests

        def authorise(request: Any) -> Any:
            """Given even without a key, or `requests` would send a password from ~/.netrc."""
            request.headers["Authorization"] = f"Bearer {self._key or 'none'}"
            return request

        def post() -> "Response":
            with requests.Session() as session:
                session.trust_env = not self._on_this_machine  # a proxy has no business with local frames
                url = f"{self.url.rstrip('/')}/chat/completions"
                return session.post(url, json=body, auth=authorise, timeout=self.timeout, allow_redirects=False)

        response = _cancellable(post, self.check_cancelled)
        self._has_answered = True
        return response

    def _failure(self, response: "Response") -> MagicTimeError:
        status, detail = response.status_code, response.text
        with suppress(LookupError, TypeError, ValueError):
            detail = str(response.json()["error"]["message"])
        detail = detail.replace(self._key, "[key]") if self._key else detail  # some servers quote the key back
        answered = f"answered {status}: {' '.join(detail.split())[:300]}"
        if status in (401, 403):
            withheld = "It got no key. To send it OPENAI_API_KEY, set OPENAI_BASE_URL to its address."
            advice = "Check the key in OPENAI_API_KEY." if self._key else withheld
            return MagicTimeError(f"{self.url} answered {status}. {advice}")
        if status < 400 or status in (402, 404, 405) or "insufficient_quota" in response.text:
            return MagicTimeError(f"{self.url} {answered} Check the address, the model's name and your account.")
        return NoAnswer(f"the server {answered}")


class LocalCaptioner:
    """Any image-text-to-text model, by its name on the hub or its folder. It is loaded when first asked."""

    concurrency = 2  # one clip's keyframes are read while the model works on another's
    max_images = ALL_IMAGES

    def __init__(
        self,
        model: str = LOCAL_MODEL,
        max_tokens: int = MAX_TOKENS,
        device: str | None = None,
        check_cancelled: CancelCheck = lambda: None,
    ) -> None:
        self.model, self.max_tokens, self.device, self.check_cancelled = model, max_tokens, device, check_cancelled
        self._loaded: tuple[Any, Any] | None = None
        self._failure: MagicTimeError | None = None  # so that threads in waiting do not each try to load it
        self._lock = threading.Lock()

    def ask(self, prompt: str, images: Sequence[np.ndarray]) -> str:
        from ..util.devices import if_memory_runs_out

        content = [{"type": "image", "image": Image.fromarray(image)} for image in images]
        chat = [{"role": "user", "content": [*content, {"type": "text", "text": prompt}]}]
        with self._lock:
            if self._failure:
                raise self._failure
            with if_memory_runs_out(f"{self.model} does not fit in memory. Use a smaller one, or a server."):
                processor, network = self._loaded = self._loaded or self._load()
                inputs = processor.apply_chat_template(
                    chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
                ).to(network.device, network.dtype)
                output = network.generate(**inputs, max_new_tokens=self.max_tokens, do_sample=False)
            tokens = output[0, inputs["input_ids"].shape[1] :]
            if len(tokens) >= self.max_tokens:
                raise BadAnswer(CUT_OFF)
            return processor.decode(tokens, skip_special_tokens=True)

    def _load(self) -> tuple[Any, Any]:
        import torch
        from transformers import AutoModelForImageTextToText, AutoProcessor

        from ..util.devices import choose_device

        log.info("Loading %s to write captions.", self.model)
        device = choose_device(self.device)
        if device.type == "cuda" and device.index is None:  # under `accelerate launch`, a card for each process
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        try:
            processor = AutoProcessor.from_pretrained(self.model, trust_remote_code=False)
            dtype = torch.float32 if device.type == "cpu" else "auto"
            network: Any = AutoModelForImageTextToText.from_pretrained(
                self.model, dtype=dtype, trust_remote_code=False, use_safetensors=True
            )
        except (OSError, ValueError, ImportError) as error:
            cause = " ".join(str(error).split())[:300]
            fix = "Name another model or a server; `dataset build --captions titles` needs neither."
            self._failure = MagicTimeError(f"Cannot load the caption model {self.model}. {fix} The cause: {cause}")
            raise self._failure from error
        if hasattr(processor.image_processor, "do_image_splitting"):
            processor.image_processor.do_image_splitting = False  # keyframes are small: tiles only multiply the work
        network.register_forward_pre_hook(lambda *_: self.check_cancelled())  # once for each token
        return processor, network.to(device)


def is_loopback(url: str) -> bool:
    """Whether a server is on this machine. Refuses an address that is malformed or holds a secret."""
    parts = None
    with suppress(ValueError):
        candidate = urlsplit(url)
        parts = candidate if candidate.port != 0 and not re.search(r"[\s\\@?#]", url) and url.isprintable() else None
    if not (parts and parts.hostname and parts.scheme in ("http", "https")):
        raise MagicTimeError("A server's address looks like http://localhost:11434/v1, with no password or key in it.")
    with suppress(ValueError):
        return ipaddress.ip_address(parts.hostname).is_loopback
    return parts.hostname == "localhost"


def key_for(url: str) -> str:
    """OPENAI_API_KEY belongs to one server: that of OPENAI_BASE_URL, or else OpenAI's. Any other gets no key."""
    key = os.environ.get("OPENAI_API_KEY", "").strip() if url.rstrip("/") == (_own_server() or OPENAI_URL) else ""
    if not (key.isascii() and key.isprintable()):
        raise MagicTimeError("OPENAI_API_KEY holds characters that no key has. Set it again.")
    return key


def check_workflow_server(url: str) -> None:
    """Anyone may have written a workflow, so frames leave this machine only for the user's own OPENAI_BASE_URL."""
    if not (is_loopback(url) or url.rstrip("/") == _own_server()):
        raise MagicTimeError(
            f"This workflow would send your video to {url}. If you trust that server, set the environment variable "
            "OPENAI_BASE_URL to its address, and OPENAI_API_KEY to its key, and start ComfyUI again."
        )


def model_name(model: str) -> str:
    """A model as shared files may name it: a folder by its last part alone."""
    path = PureWindowsPath(model)  # which takes either kind of slash
    return path.name if path.anchor or model.startswith((".", "~")) or os.path.isdir(model) else model  # noqa: PTH112


def _own_server() -> str:
    return os.environ.get("OPENAI_BASE_URL", "").strip().rstrip("/")


def _cancellable(work: Callable[[], Result], check_cancelled: CancelCheck) -> Result:
    """A blocked socket cannot be interrupted, so the work gets a thread that a cancelled caller leaves behind."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    check_cancelled()
    threading.Thread(target=run, daemon=True).start()
    while not wait([future], timeout=0.1).done:
        check_cancelled()
    return future.result()
