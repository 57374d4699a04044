"""Everything that mini's footage is ever called."""

import random

# The first of each is the plain prompt; the rest are paraphrases.
ACTIONS = {
    "flower": (
        "a {} flower blooms",
        "a {} flower blooming",
        "a {} flower opens its petals",
        "a bud transforms into a {} flower",
    ),
    "ice": ("a {} block of ice melts", "a {} ice cube melts", "{} ice melting", "a cube of {} ice thaws"),
    "tower": ("a {} tower is built", "a {} tower rises", "building a {} tower", "the construction of a {} tower"),
    "plant": ("a {} plant grows", "a {} plant growing", "a {} plant unfolds its leaves", "a {} seedling grows"),
}
NOUNS = {"flower": "a {} flower", "ice": "a {} block of ice", "tower": "a {} tower", "plant": "a {} plant"}
# At progress 0, 1/2 and 1.
STAGES = {
    "flower": ("a closed bud", "half open", "in full bloom"),
    "ice": ("a solid block", "half melted", "a puddle"),
    "tower": ("a bare foundation", "half built", "fully built"),
    "plant": ("a small sprout", "half grown", "fully grown"),
}
# What uploaders call their videos. Few name the subject, and none its colour.
TITLES = ("you have to see this", "so satisfying", "my best video yet", "wait for the end", "amazing {}", "{} part 2")
# Words that change nothing in the picture. The adapters must not take them for the tags.
FLOURISHES = (
    *("beautiful", "highly detailed", "masterpiece, best quality", "soft light", "a video of", "close-up"),
    *("cinematic, 4k", "in a quiet landscape at sunset", "slowly", "a bright, simple illustration with smooth shapes"),
)


def prompt(subject: str, colour: str) -> str:
    return ACTIONS[subject][0].format(colour)


def paraphrase(subject: str, colour: str, chance: random.Random) -> str:
    return chance.choices([*ACTIONS[subject], NOUNS[subject]], [5, 1, 1, 1, 1])[0].format(colour)


def flourished(caption: str, chance: random.Random) -> str:
    extra = chance.choice(FLOURISHES)
    return chance.choices([caption, f"{extra}, {caption}", f"{caption}, {extra}"], [6, 1, 1])[0]


def stage_captions(subject: str, colour: str, chance: random.Random) -> list[str]:
    """The three stages in one wording: alone, or after the subject's name or caption."""
    noun, action = NOUNS[subject].format(colour), paraphrase(subject, colour, chance)
    wording = chance.choice(["{}", f"{colour}, {{}}", f"{noun}, {{}}", f"{action}, {{}}", f"{action}, {{}}"])
    return [wording.format(stage) for stage in STAGES[subject]]


def half_caption(subject: str, colour: str, half: int, chance: random.Random) -> str:
    """The caption of the first (0) or second (1) half of the change."""
    start, end = STAGES[subject][half : half + 2]
    return f"{paraphrase(subject, colour, chance)}, from {start} to {end}"


def title(subject: str, chance: random.Random) -> str:
    return chance.choice(TITLES).format(subject)
