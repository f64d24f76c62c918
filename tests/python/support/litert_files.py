"""Writes LiteRT files with LiteRT's own packages, and reads them with its interpreter."""

import flatbuffers
import litert_lm_builder as lm
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_litert.tools import flatbuffer_utils

T = schema.TensorType
STORED_AS = {"float32": T.FLOAT32, "float16": T.FLOAT16, "int32": T.INT32, "int8": T.INT8}
LOOKUPS = 5


def pack(values):
    nibbles = np.append(values.ravel(), [0] * (values.size % 2)).astype(np.uint8) & 15
    return nibbles[0::2] | nibbles[1::2] << 4


def affine(scales, zero_points=(0,), dimension=0):
    return schema.QuantizationParametersT(
        scale=np.float32(scales), zeroPoint=np.int64(zero_points), quantizedDimension=dimension
    )


class Graph:
    """One subgraph, whose tensor 0 is its input of ids."""

    def __init__(self):
        self.graph = schema.SubGraphT(tensors=[], inputs=[0], outputs=[], operators=[])
        lookup = schema.BuiltinOperator.EMBEDDING_LOOKUP
        self.model = schema.ModelT(
            version=3,
            description="tables",
            operatorCodes=[schema.OperatorCodeT(deprecatedBuiltinCode=lookup, builtinCode=lookup)],
            subgraphs=[self.graph],
            buffers=[schema.BufferT()],
        )
        self.tensor("ids", T.INT32, [LOOKUPS])

    def tensor(self, name, type, shape, data=None, **fields):
        if data is not None:
            fields["buffer"] = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(data=np.frombuffer(data.tobytes(), np.uint8)))
        self.graph.tensors.append(schema.TensorT(name=name, type=type, shape=list(shape), **fields))
        return len(self.graph.tensors) - 1

    def constant(self, name, array):
        return self.tensor(name, STORED_AS[array.dtype.name], array.shape, array)

    def int4(self, name, values, quantization=None, type=T.INT4, **fields):
        return self.tensor(name, type, values.shape, pack(values), quantization=quantization, **fields)

    def blocks(self, scales, size, zero_points=None, shape=None):
        details = schema.BlockwiseQuantizationT(
            scales=self.constant("scales", scales),
            zeroPoints=-1 if zero_points is None else self.constant("zero_points", zero_points),
            blockSize=size,
            blockShape=shape,
        )
        kind = schema.QuantizationDetails.BlockwiseQuantization
        return schema.QuantizationParametersT(detailsType=kind, details=details)

    def look_up(self, table):
        output = self.tensor("rows", T.FLOAT32, [LOOKUPS, *self.graph.tensors[table].shape[1:]])
        self.graph.operators.append(schema.OperatorT(inputs=[0, table], outputs=[output]))
        self.graph.outputs.append(output)
        return self

    def save(self, path):
        flatbuffer_utils.write_model(self.model, str(path))
        return path


def quantize(path, values, granularity, bits=4):
    """A lookup in float32 `values`, put through LiteRT's quantizer."""
    from ai_edge_quantizer import qtyping, quantizer

    graph = Graph()
    source = graph.look_up(graph.constant("table", values)).save(path.with_suffix(".float"))
    tool = quantizer.Quantizer(str(source))
    tool.add_dynamic_config(
        ".*", qtyping.TFLOperationName.EMBEDDING_LOOKUP, bits, qtyping.QuantGranularity(granularity)
    )
    path.write_bytes(tool.quantize(enable_progress_report=False).quantized_model)
    return path


def interpret(path, ids):
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(str(path), experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], np.int32(ids))
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).reshape(len(ids), -1)


def has_offset_buffers(path):
    model = schema.Model.GetRootAs(path.read_bytes())
    return any(model.Buffers(i).Offset() > 1 for i in range(model.BuffersLength()))


def bundle(path, metadata=(), **models):
    """`metadata` holds (key, value, type), and each keyword is a model's type."""
    builder = lm.LitertLmFileBuilder()
    for key, value, kind in metadata:
        builder.add_system_metadata(lm.Metadata(key, value, lm.DType[kind]))
    path.with_suffix(".bin").write_bytes(b"notes")
    builder.add_generic_binary_data(str(path.with_suffix(".bin")))
    for kind, model in models.items():
        builder.add_tflite_model(str(model), lm.TfLiteModelType[kind.upper()])
    with path.open("wb") as stream:
        builder.build(stream)
    return path


def shared_offsets(path, subgraphs, tensors, name="t", zero_points=1):
    """One tensor that is listed many times, in one subgraph that is too."""
    builder = flatbuffers.Builder()

    def repeat(offsets):
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    buffers = repeat([schema.BufferT(data=data).Pack(builder) for data in (None, [0x21])])
    scales = affine([1], [0] * zero_points)
    tensor = schema.TensorT(name=name, type=T.INT4, shape=[1, 2], buffer=1, quantization=scales)
    listed = repeat([tensor.Pack(builder)] * tensors)
    schema.SubGraphStart(builder)
    schema.SubGraphAddTensors(builder, listed)
    graphs = repeat([schema.SubGraphEnd(builder)] * subgraphs)
    schema.ModelStart(builder)
    schema.ModelAddVersion(builder, 3)
    schema.ModelAddSubgraphs(builder, graphs)
    schema.ModelAddBuffers(builder, buffers)
    builder.Finish(schema.ModelEnd(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


RANDOM = np.random.default_rng(1)
VALUES = RANDOM.integers(-8, 8, (6, 8))
ROW_SCALES = RANDOM.uniform(0.01, 2, 6).astype(np.float32)
BLOCK_SCALES = RANDOM.uniform(0.01, 2, (6, 2)).astype(np.float16)


def small_model(path):
    graph = Graph()
    graph.int4("by_block", VALUES, graph.blocks(BLOCK_SCALES, 4, np.zeros((6, 2), np.int8)))
    graph.int4("by_column", VALUES, affine(np.ones(8), [0] * 8, 1))
    return graph.look_up(graph.int4("table", VALUES, affine(ROW_SCALES))).save(path)
