"""report.html: one page that shows a whole dataset, and needs nothing beside it."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import MagicTimeError
from ..ownership import LABEL, require_ours
from ..pages import write_page
from ..tables import Row, read_table
from ..video.clips import Clip
from .export import set_aside
from .ledger import REJECTED_TABLE
from .location import WORK_FOLDER, source_folder, without_paths
from .manifest import clip_in, list_clips
from .pool import WorkerPool
from .previews import Preview, preview
from .statistics import CAPTION_LENGTHS, DURATIONS, commonest, guess_category, histogram, word_cloud
from .store import Store

REPORT = "report.html"


@dataclass
class Card:
    id: str
    clip: Clip | None
    caption: str
    kind: str
    reason: str = ""
    cells: Row = field(default_factory=lambda: Row([], ""))

    @property
    def category(self) -> str:
        return self.cells.first("category", "main_category").lower() or guess_category(self.caption)


def write_report(dataset: Path, pool: WorkerPool) -> Path:
    """Report on any folder that the trainer can read, as its tables and captions stand now."""
    if not dataset.is_dir():
        raise MagicTimeError(f"{dataset} is not a folder. Name the one that holds the dataset.")
    claim_report(dataset)
    folders = dataset.resolve(), source_folder(dataset.resolve())
    store, cards = Store(dataset), _cards(dataset.resolve())
    if not cards:
        raise MagicTimeError(f"There are no clips in {dataset}.")

    def look(card: Card) -> Preview | None:
        try:
            return preview(card.clip, store) if card.clip else None
        except (MagicTimeError, OSError) as error:
            card.clip, card.reason = None, card.reason or f"unreadable: {error}"
            return None

    def measure(card: Card) -> tuple[float, str]:
        seen = look(card)  # its strip is let go, and fetched again as the page is written
        return (seen.seconds, f"{seen.width}×{seen.height}") if seen else (0, "")

    measures = [pair for pair, card in zip(pool.map("Reporting", measure, cards), cards) if not card.reason]
    kept = [card for card in cards if not card.reason]
    charts = {
        "Duration in seconds": histogram((seconds for seconds, _ in measures), DURATIONS),
        "Resolution": commonest(size for _, size in measures),
        "Words in the caption": histogram((len(card.caption.split()) for card in kept), CAPTION_LENGTHS),
        "Category": commonest(card.category for card in kept),
    }
    write_page(
        dataset / REPORT,
        "dataset.html",
        name=dataset.resolve().name,
        kept=kept,
        rejected=[card for card in cards if card.reason],
        reasons=Counter(card.reason.partition(":")[0] for card in cards if card.reason).most_common(),
        kinds=Counter(card.kind for card in kept).most_common(),
        minutes=sum(seconds for seconds, _ in measures) / 60,
        charts=charts,
        cloud=word_cloud(card.caption for card in kept),
        look=look,
        shareable=lambda text: without_paths(text, *folders),
    )
    return dataset / REPORT


def claim_report(dataset: Path) -> None:
    """Refuse to go on if report.html is the user's. Version 1 left no seal, so its page is kept, among the work."""
    path = dataset / REPORT
    if path.is_file():
        page = path.read_bytes()
        if b": a MagicTime dataset</title>" in page[:2000] and LABEL.encode() not in page:
            set_aside(path, dataset / WORK_FOLDER)
    require_ours(path)


def _cards(dataset: Path) -> list[Card]:
    manifest, sources = list_clips(dataset), source_folder(dataset)
    cards = [Card(each.id, each.clip, each.caption, each.kind or "unlabelled") for each in manifest.clips]
    cards += [Card(name, None, "", "", f"missing: {why}") for name, why in manifest.skipped.items()]
    for card in cards:
        card.cells = manifest.rows.get(card.id, card.cells)
    for row in read_table(dataset / REJECTED_TABLE, "videoid") if (dataset / REJECTED_TABLE).is_file() else []:
        clip = clip_in(row, sources) if row["start_frame"] else None  # a video that was never split stays unread
        cards.append(Card(row["videoid"], clip, row["name"], row["kind"], row["reason"] or "no reason given", row))
    return cards
