"""The paper's figures 21 and 22: durations, resolutions, caption lengths, categories and words."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

Bars = list[tuple[str, int]]

DURATIONS = (0, 2, 5, 10, 20, 40, 80)
CAPTION_LENGTHS = (0, 10, 20, 30, 45, 60, 80)
MAX_BARS = 7
CLOUD_WORDS = 70
COMMON_WORDS = frozenset(
    re.findall(
        r"\w+",
        """about across after against all along also and are around been before behind being between both but each for
        from has have her his into its more near off onto other out over same some than that the their them then there
        these they this through under until very was where which while with within without""",
    )
)
# The paper's categories, for clips that no captioner has sorted.
CATEGORY_WORDS = {
    "plants": r"plant|houseplant|flower|bloom|blossom|bud\b|buds|seed|sprout|germinat|lea[fv]|petal|lettuce|mushroom",
    "buildings": r"build|construct|house\b|tower|bridge|minecraft|architect",
    "ice": r"ice\b|icicle|glacier|snow|frost|freez|melt",
    "food": r"bak(e|ing)|\w*dough|bread|cake|cookie|oven|pastry|pizza|cook|food",
}


def histogram(values: Iterable[float], edges: Sequence[int]) -> Bars:
    """Each bar runs from its first number up to, but not including, its second."""
    counts = Counter(bisect_right(edges, value) - 1 for value in values)
    labels = [*(f"{low}–{high}" for low, high in pairwise(edges)), f"{edges[-1]}+"]
    return [(label, counts[number]) for number, label in enumerate(labels)]


def commonest(values: Iterable[str]) -> Bars:
    """The rarest share one bar."""
    counts = Counter(values).most_common()
    if len(counts) <= MAX_BARS:
        return counts
    return [*counts[: MAX_BARS - 1], ("the rest", sum(count for _, count in counts[MAX_BARS - 1 :]))]


def guess_category(caption: str) -> str:
    hits = {name: len(re.findall(rf"\b(?:{words})", caption.lower())) for name, words in CATEGORY_WORDS.items()}
    return max(hits, key=hits.__getitem__) if any(hits.values()) else "other"


def word_cloud(captions: Iterable[str]) -> Bars:
    """The commonest words with their counts, ordered so that the largest stand in the middle."""
    words = Counter(word for caption in captions for word in re.findall(r"[^\W\d_]{3,24}", caption.lower()))
    ranked = [(word, count) for word, count in words.most_common() if word not in COMMON_WORDS][:CLOUD_WORDS]
    return ranked[1::2][::-1] + ranked[::2]
