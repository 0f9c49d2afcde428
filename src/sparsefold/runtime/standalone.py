"""Write a model as one plain ONNX file."""

import onnx
from onnx import compose, numpy_helper, parser

from sparsefold.files.atomic import PathLike, write_atomically
from sparsefold.files.model_file import ModelFile, require_same_kind

EXPORTED_OUTPUTS = ("x", "error", "image")  # the graph outputs that an exported file keeps
# The nodes of the "further" graph are inserted after GatherND in the loop body.
_LOOP_TEMPLATE = """
passes () => () {{
    pass_limit = Constant <value = int64 {{{passes}}}> ()
    first_pending = Not (first_converged)
    any_pending = ReduceMax <keepdims = 0> (first_pending)
    x, error, all_converged, all_carry = Loop (
        pass_limit, any_pending, first_x, first_error, first_converged, first_carry
    ) <
        body = one_pass (
            int64 i, bool condition,
            float[N, n] xs, float[N, 1] errors, bool[N, 1] converged, float[N, c] carries
        ) => (
            bool next_condition, float[N, n] new_xs, float[N, 1] new_errors,
            bool[N, 1] new_converged, float[N, c] new_carries
        ) {{
            one = Constant <value = int64[1] {{1}}> ()
            pending = Not (converged)
            flat_pending = Squeeze (pending, one)
            indices = NonZero (flat_pending)
            rows = Transpose (indices)
            further_carry = GatherND (carries, rows)
            new_xs = ScatterND (xs, rows, further_x)
            new_errors = ScatterND (errors, rows, further_error)
            new_converged = ScatterND (converged, rows, further_converged)
            new_carries = ScatterND (carries, rows, further_next_carry)
            next_pending = Not (new_converged)
            next_condition = ReduceMax <keepdims = 0> (next_pending)
        }}
    >
}}
"""


def write_onnx(file: ModelFile, path: PathLike, passes: int = 0) -> None:
    """Write the "forward" graph with its weights, then loop "further" over unconverged rows."""
    require_same_kind(path, "onnx")
    model = _load_graph_with_weights(file, "forward")
    model.doc_string = file.settings.get("description", "")  # it credits the training data
    graph = model.graph
    exported_outputs = [value for value in graph.output if value.name in EXPORTED_OUTPUTS]
    if "further" in file.graphs:
        iteration_graph = compose.add_prefix_graph(
            _load_graph_with_weights(file, "further").graph, "further_"
        )
        new_names = {value.name: f"first_{value.name}" for value in graph.output}
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [new_names.get(name, name) for name in names]
        loop = parser.parse_graph(_LOOP_TEMPLATE.format(passes=passes))
        body = loop.node[-1].attribute[0].g
        insertion_index = 1 + [node.op_type for node in body.node].index("GatherND")
        for node in reversed(iteration_graph.node):
            body.node.insert(insertion_index, node)
        body.initializer.extend(iteration_graph.initializer)
        graph.node.extend(loop.node)
    graph.ClearField("output")
    graph.output.extend(exported_outputs)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())


def _load_graph_with_weights(file: ModelFile, name: str) -> onnx.ModelProto:
    """Parse the graph `name`, and embed the weights that it refers to."""
    model = onnx.load_from_string(file.graphs[name])
    for tensor in model.graph.initializer:
        if tensor.name in file.settings["shared"][name]:
            tensor.CopyFrom(numpy_helper.from_array(file.weights[tensor.name], tensor.name))
    return model
