# `--prompts plain`: one picture and one question at a time, for a model too small to keep to a format.
# A file that has `verdict` is read in this way. `keyframes` is asked of each picture alone, the answer to `fusion` is
# the caption, and the answer to `verdict` must begin with yes or no. $title, $hashtags and $frames are filled in.
version: 1

keyframes: Describe the main subject of this picture and its present state, in one short sentence.

fusion: |
  These sentences describe one video, from its start to its end.
  $frames

  In one sentence, what is the subject of the video, and how does it change?

verdict: |
  These sentences describe one video, from its start to its end.
  $frames

  Does the video show a slow change, such as growing, blooming, melting or baking? Answer yes or no.
