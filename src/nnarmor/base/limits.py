"""Sizes past which input is refused at once. `docs/inputs.md` states each."""

IMAGE_PIXELS = 2**27  # 134 megapixels
ARRAY_BYTES = 2**40  # what an array may declare; arrays are streamed
ROW_BYTES = 2**31  # one image of an array
TENSOR_BYTES = 2**36  # one tensor of a model
TEXT_BYTES = 2**30  # a CSV or a class list
BUNDLE_BYTES = 2**34  # a profile or a checkpoint, unpacked
ZONOTOPE_BYTES = 2**28  # the generators of one value
VNNLIB_BYTES = 2**28
VNNLIB_DEPTH = 64  # nested brackets
VNNLIB_CLAUSES = 100_000  # once every `or` is multiplied out
DARKNET_BYTES = 2**22  # a .cfg
DARKNET_LAYERS = 4096
HELD_BYTES = 2**30  # the images that a campaign or a search keeps in memory
TOML_BYTES = 2**22  # a project or a plan
