"""What is known about a video besides its pictures, and the paper's filters on that (section 3.2)."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import MagicTimeError
from ..util.files import read_json
from ..util.tables import Row
from ..video.photos import CARD_FOLDER
from .manifest import CLIP_COLUMNS, Kind, kind_by_flag, kind_by_folder, read_keep, read_kind
from .sidecars import DOWNLOAD_ID, beside, caption_in, first_file, one_line, own_caption

HASHTAG = re.compile(r"(?<![\w/&])#(?!\d+\b)([^\s#.,;:!?()]+)")  # not "part #2", nor the end of a link
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# What cameras, phones and messengers put beside a number or a date.
CAMERA_WORDS = re.compile(
    r"[a-z]|img|vid|video|pxl|dsc[fn]?|mvi|mov|movie|clip|gopr|gopro|g[hpx]|dji|mp|ts|tl|tlc|whatsapp|wa|at|am|pm|copy"
    r"|trim|time|lapse|timelapse|hyperlapse|vts"
)
HASHTAG_COLUMNS = ("hashtags", "tags")
VIEW_COLUMNS = ("views", "view_count")
METADATA_COLUMNS = (*CLIP_COLUMNS, *HASHTAG_COLUMNS, *VIEW_COLUMNS)
MAX_TITLE = 500


@dataclass(frozen=True)
class Metadata:
    """None means unknown, and is never held against a video."""

    title: str = ""
    hashtags: tuple[str, ...] | None = None
    views: int | None = None
    caption: str = ""
    kind: Kind | None = None
    category: str = ""
    published: bool = False  # it comes from a video site, and is not the user's own footage
    unwanted: bool = False  # the user's table has `no` under `keep`
    weight: str = ""  # as the user's table has it; the trainer reads it


@dataclass(frozen=True)
class Filters:
    min_title: int = 10  # characters, since not every language puts spaces between words
    min_views: int = 100
    min_hashtags: int = 1
    irrelevant: tuple[str, ...] = ("youtube", "video", "shorts")

    def objection(self, video: Metadata) -> str:
        """Why a published video is left out, or nothing."""
        if not video.published:
            return ""
        if video.title and len(without_hashtags(video.title)) < self.min_title:
            return f"short title: fewer than {self.min_title} characters"
        if video.views is not None and video.views < self.min_views:
            return f"few views: {video.views}, under {self.min_views}"
        if video.hashtags is not None and len(video.hashtags) < self.min_hashtags:
            return f"few hashtags: {len(video.hashtags)}" if video.hashtags else "no hashtags"
        if irrelevant := sorted(set(video.hashtags or ()).intersection(self.irrelevant)):
            return f"irrelevant hashtags: {', '.join(irrelevant)}"
        return ""


def describe(path: Path, name: str, listed: Metadata | None) -> Metadata:
    """What the user's table says comes before yt-dlp's file."""
    info = first_file([beside(path, ".info.json")])
    video = _from_info(info) if info else Metadata()
    published = video.published or bool(listed and listed.published)
    if listed:
        video = replace(video, **{key: value for key, value in vars(listed).items() if value not in ("", None)})
    video = replace(video, published=published)
    return replace(video, caption=video.caption or own_caption(path), kind=video.kind or kind_by_folder(name))


def title_of(path: Path, video: Metadata) -> str:
    """The published title without its hashtags, or else the file's name as words, unless a camera made that up."""
    stem = path.name if path.is_dir() else path.stem
    words = without_hashtags(DOWNLOAD_ID.sub("", stem).replace("_", " "))
    return without_hashtags(video.title) or ("" if _is_camera_name(stem) else words or stem)


def without_hashtags(title: str) -> str:
    return " ".join(HASHTAG.sub("", title).split())


def split_hashtags(text: str) -> tuple[str, ...]:
    """From `#a #b`, `a b`, `a, two words` or `['a', 'b']`."""
    tags = re.split(r"[#,;|]", text) if re.search(r"[#,;|]", text) else text.split()
    return _distinct([tag.strip(" []'\"") for tag in tags])


def _is_camera_name(stem: str) -> bool:
    words = re.findall(r"[^\W\d_]+", UUID.sub("", stem.lower()))
    numbered = any(map(str.isdecimal, stem)) and all(map(CAMERA_WORDS.fullmatch, words))
    return numbered or stem == "DCIM" or bool(CARD_FOLDER.fullmatch(stem))


def metadata_in(row: Row, labelled: bool) -> Metadata:
    """People tag their own footage too, so only views and hashtags mark a video as published."""
    title = row["title"][:MAX_TITLE]
    tags = _distinct([*split_hashtags(row.first(*HASHTAG_COLUMNS)), *HASHTAG.findall(title)])
    listed = any(column in row for column in HASHTAG_COLUMNS)
    views = row.integer(*VIEW_COLUMNS)
    return Metadata(
        title,
        tags if tags or listed else None,
        views,
        caption_in(row),
        read_kind(row) or (kind_by_flag(row) if labelled else None),
        row.first("category", "main_category"),
        published=views is not None or bool(row["hashtags"] or HASHTAG.search(title)),
        unwanted=read_keep(row) == "no",
        weight=row["weight"],
    )


def _from_info(path: Path) -> Metadata:
    info = read_json(path)
    if not isinstance(info, dict):
        raise MagicTimeError(f"{path} is not one of yt-dlp's .info.json files.")
    title, views, listed = _text(info.get("title"))[:MAX_TITLE], info.get("view_count"), info.get("tags")
    tags = [*map(_text, listed)] if isinstance(listed, list) else [*split_hashtags(_text(listed))]
    hashtags = _distinct([*tags, *HASHTAG.findall(f"{title} {_text(info.get('description'))}")])
    known = hashtags or listed is not None or "description" in info
    count = Row([("view_count", "" if views is None else _text(str(views)))], str(path)).integer("view_count")
    return Metadata(title, hashtags if known else None, count, published=count is not None or bool(hashtags))


def _text(value: object) -> str:
    """One line that can be saved: JSON can hold NUL, and half of a surrogate pair."""
    return one_line(value.encode(errors="replace").decode()) if isinstance(value, str) else ""


def _distinct(tags: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, (tag.strip("# ").casefold() for tag in tags))))
