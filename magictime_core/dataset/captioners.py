"""Who answers a prompt about some pictures: an OpenAI-compatible server, or a transformers model on this machine."""

import ipaddress
import logging
import os
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol
from urllib.parse import urlsplit

import numpy as np
from PIL import Image

from ..errors import MagicTimeError
from ..video.pictures import encode_picture

LOCAL_MODEL = "Qwen/Qwen3-VL-4B-Instruct"
MAX_TOKENS = 2048
CLIENT_RETRIES = 4
CUT_OFF = "the answer was cut off at the limit on tokens"
HARMLESS_HEADERS = ("accept", "content-type", "user-agent")

log = logging.getLogger(__name__)


class BadAnswer(MagicTimeError):
    """A refusal, or an answer that is malformed or cut off. It was paid for."""


class NoAnswer(MagicTimeError):
    """One request failed, where others may succeed. A later build asks again."""


class Captioner(Protocol):
    model: str
    concurrency: int

    def ask(self, prompt: str, images: Sequence[np.ndarray]) -> str:
        """The answer's text. Any error but BadAnswer and NoAnswer would befall every clip alike."""


class ServerCaptioner:
    """With `send_key` off, nothing from the environment goes to the server."""

    def __init__(
        self,
        url: str,
        model: str,
        max_tokens: int = MAX_TOKENS,
        timeout: float = 300,
        concurrency: int = 8,
        send_key: bool = True,
    ) -> None:
        import openai

        on_this_machine = is_loopback(url)
        if not model:
            raise MagicTimeError(f"Name the model that {url} should use.")
        self.url, self.model, self.max_tokens, self.concurrency = url, model, max_tokens, concurrency
        self._key = os.environ.get("OPENAI_API_KEY", "").strip() if send_key else ""
        if not (self._key.isascii() and self._key.isprintable()):
            raise MagicTimeError("OPENAI_API_KEY holds characters that no key has. Set it again.")
        self._client = openai.OpenAI(
            base_url=url,
            api_key=self._key or "none",  # the client insists on one, though local servers do not
            timeout=timeout,
            max_retries=CLIENT_RETRIES,
            http_client=openai.DefaultHttpxClient(trust_env=not on_this_machine, follow_redirects=False),
        )
        ambient = (name for name in self._client.default_headers if name.lower() not in HARMLESS_HEADERS)
        self._headers: dict[str, Any] = {} if send_key else dict.fromkeys(ambient, openai.Omit())

    def ask(self, prompt: str, images: Sequence[np.ndarray]) -> str:
        urls = (f"data:image/jpeg;base64,{encode_picture(image, 'JPEG', quality=90)}" for image in images)
        content = [
            *({"type": "image_url", "image_url": {"url": url}} for url in urls),
            {"type": "text", "text": prompt},
        ]
        try:
            choice = self._complete(content).choices[0]
            text, ending, refusal = choice.message.content, choice.finish_reason, choice.message.refusal
        except (AttributeError, LookupError, TypeError, ValueError) as error:  # the client does not validate replies
            raise NoAnswer(f"{self.url} sent something other than a chat completion") from error
        if refusal or ending == "content_filter":
            raise BadAnswer("the model refused")
        if ending == "length":
            raise BadAnswer(CUT_OFF)
        return text if isinstance(text, str) else ""

    def _complete(self, content: Any) -> Any:
        import openai

        try:
            return self._client.chat.completions.create(
                model=self.model,
                messages=[{"role": "user", "content": content}],
                max_completion_tokens=self.max_tokens,
                extra_headers=self._headers,
            )
        except openai.APITimeoutError as error:
            raise NoAnswer(f"{self.url} did not answer in time") from error
        except openai.APIConnectionError as error:
            raise MagicTimeError(f"Cannot reach {self.url}. Check the address, and that the server runs.") from error
        except openai.APIStatusError as error:
            detail = str(error.body.get("message", error.body) if isinstance(error.body, dict) else error.body)
            detail = detail.replace(self._key, "[key]") if self._key else detail  # some servers quote the key back
            status = error.status_code
            message = f"{self.url} answered {status}: {' '.join(detail.split())[:300]}"
            if status in (401, 403):
                raise MagicTimeError(f"{self.url} answered {status}. Check the key in OPENAI_API_KEY.") from None
            if status < 400 or status in (402, 404, 405) or error.code == "insufficient_quota":
                raise MagicTimeError(f"{message} Check the address, the model's name and your account.") from None
            raise NoAnswer(message) from None


class LocalCaptioner:
    """Any image-text-to-text model, by its name on the hub or its folder. It is loaded when first asked."""

    concurrency = 2  # one clip's keyframes are read while the model works on another's

    def __init__(self, model: str = LOCAL_MODEL, max_tokens: int = MAX_TOKENS, device: str | None = None) -> None:
        self.model, self.max_tokens, self.device = model, max_tokens, device
        self._loaded: tuple[Any, Any] | None = None
        self._failure: MagicTimeError | None = None  # so that threads in waiting do not each try to load it
        self._lock = threading.Lock()

    def ask(self, prompt: str, images: Sequence[np.ndarray]) -> str:
        from ..devices import if_memory_runs_out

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

        from ..devices import choose_device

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


def workflow_captioner(url: str, model: str, max_tokens: int) -> ServerCaptioner:
    """Anyone may have written a workflow, so only the user's own OPENAI_BASE_URL gets the key or frames from afar."""
    approved = url.rstrip("/") == os.environ.get("OPENAI_BASE_URL", "").strip().rstrip("/")
    if not (is_loopback(url) or approved):
        raise MagicTimeError(
            f"This workflow would send your video to {url}. If you trust that server, set the environment variable "
            "OPENAI_BASE_URL to its address, and OPENAI_API_KEY to its key, and start ComfyUI again."
        )
    return ServerCaptioner(url, model, max_tokens, send_key=approved)
