"""Kinds of TensorFlow ops, as far as they decide how and where a map can run."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They take a batch of images and a size, and treat each image alone.
RESIZES = _names("ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ScaleAndTranslate")

# They move values about and compute none.
MOVES = _names("""
    ConcatV2 DynamicPartition DynamicStitch GatherNd GatherV2 MirrorPad Pack Pad PadV2 ReverseV2
    Roll Select Slice Split SplitV StridedSlice Tile Transpose Unpack
""")
