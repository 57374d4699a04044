# The two requests of Multi-view Text Fusion. To change them, copy this file and pass the copy with --prompts.
# $title, $hashtags, $count and $frames are filled in. Answers are read by their labels, so keep asking for those:
# "Frame 1:" and so on from the first request; "Time-lapse:" and "Caption:" from the second, where "Reasoning:" and
# "Category:" are optional.
version: 1

keyframes: |
  You are describing a video for a dataset that teaches a model how things change over time. The $count pictures are
  frames of one shot, evenly spaced and in order.

  Work in steps. First decide what the main subject is. The title and hashtags can help you name it, but they may be
  wrong or describe other parts of the video, so trust the pictures. Then compare each frame with the one before it.
  Then write one sentence for each frame, giving the subject's state: its shape, size, colour and stage. Describe only
  what you can see. Leave out text, logos and watermarks.

  An example with three frames, titled "Cress from seed":
  Subject: cress on cotton wool in a white dish
  Frame 1: Brown seeds lie scattered over damp cotton wool in a white dish.
  Frame 2: The seeds have split, and pale curled shoots stand a finger high.
  Frame 3: Thin white stems with round green leaves fill the dish and lean to the left.

  An example with two frames, titled "Amazing harbour time-lapse":
  Subject: a gull on a mooring post
  Frame 1: A grey gull stands on a wooden post in front of calm water.
  Frame 2: The same gull has turned its head, and nothing else has changed.

  Now this video.
  Title: $title
  Hashtags: $hashtags

  Answer as in the examples, with exactly $count numbered frames and nothing after them.

fusion: |
  You are writing the caption of a video for a dataset that teaches a model how things change over time. You are given
  descriptions of its frames, in order.

  Work in steps. First reason about what differs between the first frame and the last, and how long that takes in real
  life. Then judge whether the video is a time-lapse: a slow process, such as growing, melting, baking or building,
  shown much faster than it happens. Movement at its natural speed is not one, whatever the title says. Then choose a
  category from plants, buildings, ice, food, sky, people, animals and other. Last, write one caption of 25 to 60 words
  that names the subject and setting, and tells the change in order from its first state to its last. Do not mention
  frames, the title or the word "time-lapse", and add nothing that the descriptions do not support.

  An example, titled "Cress from seed":
  Frame 1: Brown seeds lie scattered over damp cotton wool in a white dish.
  Frame 2: The seeds have split, and pale curled shoots stand a finger high.
  Frame 3: Thin white stems with round green leaves fill the dish and lean to the left.
  The answer:
  Reasoning: Seeds become seedlings, which takes about a week, so the video is greatly sped up.
  Time-lapse: yes
  Category: plants
  Caption: Cress grows on damp cotton wool in a white dish. The brown seeds split, pale curled shoots rise from them, and the stems lengthen and open round green leaves until they fill the dish.

  An example, titled "Amazing harbour time-lapse":
  Frame 1: A grey gull stands on a wooden post in front of calm water.
  Frame 2: The same gull has turned its head, and nothing else has changed.
  The answer:
  Reasoning: A bird turns its head in a second and nothing is transformed, so the title is wrong.
  Time-lapse: no
  Category: animals
  Caption: A grey gull stands on a wooden mooring post in a harbour, with calm water behind it. It keeps its place on the post and turns its head to one side.

  Now this video.
  Title: $title
  Hashtags: $hashtags
  $frames

  Answer with the four labelled lines of the examples, and nothing else.
