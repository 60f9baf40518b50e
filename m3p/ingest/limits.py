"""Input past these limits is refused before it is decoded."""

LONGEST_LINE = 1_000_000  # characters, also of one item in a JSON array
LONGEST_FEATURE_LINE = 32_000_000  # characters, in a feature TSV
LONGEST_NAME = 4096  # characters in an image's name
MOST_PIXELS = 80_000_000  # of one photo
LONGEST_SIDE = 4096  # pixels that a detector may be asked to scale a photo to
MOST_REGIONS = 1000  # of one image
MOST_VIEWS = 4  # crops and mirror images of one photo
