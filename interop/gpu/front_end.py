"""Plans packed causal attention, forward and backward, with NVIDIA's cuDNN front end and no GPU.

It takes the arguments of `offline attention` (crates/cuda/examples/offline.rs), and the same mock driver.
"""

import sys
from typing import Any

import cudnn

BF16, F32, I32, I64 = cudnn.data_type.BFLOAT16, cudnn.data_type.FLOAT, cudnn.data_type.INT32, cudnn.data_type.INT64
BLACKWELL_BACKWARD_ENGINE = 5


def plan(backward: bool, words: list[str]) -> None:
    capability = int(words[0])
    properties = words[1]
    dropout = float(words[8])
    bottom_right = words[9] != "0"
    slots, length, heads, kv_heads, head_dim, window = map(int, words[2:8])
    graph = cudnn._pybind_module.backend_graph(
        io_data_type=BF16,
        intermediate_data_type=F32,
        compute_data_type=F32,
        device_property=cudnn.create_device_properties(properties),
        sm_version=capability,
    )

    def vector(size: int, dtype: Any) -> Any:
        return graph.tensor(dim=[size, 1, 1, 1], stride=[1] * 4, data_type=dtype)

    def packed(count: int, dim: int, dtype: Any = BF16) -> dict[str, Any]:
        stride = [length * count * dim, dim, count * dim, 1]
        return {"dim": [slots, count, length, dim], "stride": stride, "type": dtype, "at": vector(slots + 1, I64)}

    def laid_out(tensor: Any, layout: dict[str, Any]) -> Any:
        tensor.set_dim(layout["dim"]).set_stride(layout["stride"]).set_data_type(layout["type"])
        return tensor.set_ragged_offset(layout["at"]) if layout["at"] else tensor

    def given(layout: dict[str, Any]) -> Any:
        return laid_out(graph.tensor(dim=layout["dim"], stride=layout["stride"], data_type=layout["type"]), layout)

    q, out, k, v = (packed(count, head_dim) for count in (heads, heads, kv_heads, kv_heads))
    stats = packed(heads, 1, F32)
    if capability // 10 in (8, 12) or head_dim % 16:
        stats |= {"stride": [heads * length, length, 1, 1], "at": None}
    options = {"q": given(q), "k": given(k), "v": given(v), "attn_scale": 0.125, "diagonal_band_right_bound": 0}
    options |= {"use_padding_mask": True, "seq_len_q": vector(slots, I32), "seq_len_kv": vector(slots, I32)}
    if bottom_right:
        options["diagonal_alignment"] = cudnn.diagonal_alignment.BOTTOM_RIGHT
    if window:
        options["diagonal_band_left_bound"] = window
    if dropout:
        options["dropout"] = (dropout, vector(1, I64), vector(1, I64))
    if backward:
        options |= {"max_total_seq_len_q": 4096, "max_total_seq_len_kv": 4096}
        results = graph.sdpa_backward(o=given(out), dO=given(out), stats=given(stats), **options)
    else:
        # The other implementation is one operation, which only the newest cuDNN can train with.
        results = graph.sdpa(generate_stats=True, implementation=cudnn.attention_implementation.COMPOSITE, **options)
    for result, layout in zip(results, (q, k, v) if backward else (out, stats), strict=True):
        laid_out(result.set_output(True), layout)
    graph.validate()
    graph.build_operation_graph()
    if backward and capability == 100 and (window or bottom_right):
        # From cuDNN 9.21 the front end writes a mask as one operation. Our masks have its older form, for which the
        # heuristics choose tiles of 64 queries here, and not of 128. With the same tiles the code must be the same.
        knob = cudnn.knob_type
        tiles = {knob.TILE_M: 2, knob.TILE_N: 2, knob.KERNEL_CFG: 2, knob.STREAM_K: 0, knob.TILE_CGA_M: 0}
        graph.create_execution_plan(BLACKWELL_BACKWARD_ENGINE, tiles)
    else:
        graph.create_execution_plans([cudnn.heur_mode.A])
    graph.check_support()
    graph.build_plans()


if __name__ == "__main__":
    plan(False, sys.argv[1:])
    plan(True, sys.argv[1:])
