"""Kinds of TensorFlow ops, by what they do to the rows of a batch."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each result depends on the inputs at the same place, after broadcasting.
ELEMENTWISE = _names("""
    Abs Acos Acosh Add AddN AddV2 Angle Asin Asinh Atan Atan2 Atanh BiasAdd BitwiseAnd BitwiseOr
    BitwiseXor Bucketize Cast Ceil CheckNumerics ClipByValue Complex ComplexAbs Conj Cos Cosh Div
    DivNoNan Elu Equal Erf Erfc Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual Identity Imag
    Invert IsFinite IsInf IsNan LeakyRelu LeftShift Less LessEqual Log Log1p LogicalAnd LogicalNot
    LogicalOr Maximum Minimum Mod Mul MulNoNan Neg NotEqual OnesLike Pow Real RealDiv Reciprocal
    Relu Relu6 RightShift Rint Round Rsqrt SelectV2 Selu Sigmoid Sign Sin Sinh Snapshot Softplus
    Sqrt Square SquaredDifference StopGradient Sub Tan Tanh TruncateDiv Xdivy Xlogy ZerosLike
""")

# They take a batch of images and a size, and treat each image alone.
RESIZES = _names("ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ScaleAndTranslate")

# They work on the last axes of their first input: this many.
LAST_AXES = {
    **dict.fromkeys(_names("FFT IFFT RFFT IRFFT HSVToRGB RGBToHSV LogSoftmax Softmax"), 1),
    **dict.fromkeys(_names("AdjustHue AdjustSaturation Bitcast TopKV2"), 1),
    **dict.fromkeys(_names("FFT2D IFFT2D MatrixInverse"), 2),
    **dict.fromkeys(_names("AdjustContrastv2 AvgPool Conv2D DepthwiseConv2dNative MaxPool"), 3),
    **dict.fromkeys(_names("DepthToSpace ExtractImagePatches SpaceToDepth") | RESIZES, 3),
}

# Their second input names the axes that they work along.
ALONG_AXES = _names("""
    All Any ArgMax ArgMin Cumprod Cumsum EuclideanNorm Max Mean Min Prod ReverseV2 Sum
""")

# Their first input is the shape of their result.
FILLS = _names("""
    Fill RandomGamma RandomPoissonV2 RandomStandardNormal RandomUniform RandomUniformInt
    StatelessRandomNormalV2 StatelessRandomUniformIntV2 StatelessRandomUniformV2
    StatelessTruncatedNormalV2 TruncatedNormal
""")

# They pick or join the entries of a shape, and compute nothing.
SHAPE_MOVES = _names("""
    Cast ConcatV2 ExpandDims GatherV2 Identity Pack Reshape Slice Squeeze StridedSlice Unpack
""")

# They move values about and compute none.
MOVES = _names("""
    ConcatV2 DynamicPartition DynamicStitch GatherNd GatherV2 MirrorPad Pack Pad PadV2 ReverseV2
    Roll Select Slice Split SplitV StridedSlice Tile Transpose Unpack
""")

# They call the Python interpreter, though one of them claims a GPU kernel.
PYTHON = _names("EagerPyFunc PyFunc PyFuncStateless")

# They keep state but change nothing outside themselves.
READS = _names("""
    Assert LookupTableFindV2 LookupTableSizeV2 ReadVariableOp ResourceGather ResourceGatherNd
    VariableShape
""")
