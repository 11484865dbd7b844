"""The faulty align and sort kernels."""

from moeverify_suites.specimens.specimen import Specimen

SPECIMENS = [
    Specimen(
        "faulty.torch_layouts:align_scans_512_experts",
        "align",
        "scans only the first 512 experts",
        "routing",
        "align:T=200,E=513,top_k=16,routing=balanced,block_size_m=16",
        threshold="E=513",
    ),
    Specimen(
        "faulty.torch_layouts:align_sends_dropped_routes_to_last_expert",
        "align",
        "takes an id of -1 for the last expert",
        "expert-parallel and invalid ids",
        "align:routing=dropped",
    ),
    Specimen(
        "faulty.torch_layouts:align_leaves_padding_unwritten",
        "align",
        "does not fill the padding with the sentinel",
        "sentinels and padding",
        "align:",
    ),
    Specimen(
        "faulty.torch_layouts:align_pads_full_blocks",
        "align",
        "gives one more block to an expert whose last is just full",
        "sentinels and padding",
        "align:T=16,routing=hot,block_size_m=16",
        threshold="T=16",
    ),
    Specimen(
        "faulty.torch_layouts:align_ignores_row_stride",
        "align",
        "reads topk_ids as if it were contiguous",
        "strides and views",
        "align:T=21,layout=padded",
    ),
    Specimen(
        "faulty.torch_layouts:align_repeats_a_route_between_chunks",
        "align",
        "gives two routes one rank after every 256 of an expert",
        "races and streams",
        "align:T=1100,E=9,top_k=3,routing=hot,block_size_m=128",
        threshold="T=257",
    ),
    Specimen(
        "faulty.torch_layouts:sort_gives_global_expert_ids",
        "sort",
        "numbers the experts as if none were masked",
        "expert-parallel and invalid ids",
        "sort:expert_mask=1",
    ),
    Specimen(
        "faulty.torch_layouts:sort_keeps_16_bits_of_a_token",
        "sort",
        "packs only the low 16 bits of a token",
        "index overflow and launch limits",
        "sort:T=65600,E=2,top_k=1,routing=ends,block_size_m=128,sequence=cold",
        threshold="T=65537",
    ),
    Specimen(
        "faulty.torch_layouts:sort_leaves_padding_weights_unwritten",
        "sort",
        "does not zero the weights of padding rows",
        "unwritten output",
        "sort:",
    ),
    Specimen(
        "faulty.torch_layouts:sort_rounds_gates_to_bf16",
        "sort",
        "passes the gates through bf16",
        "gating and epilogue",
        "sort:",
    ),
    Specimen(
        "faulty.torch_layouts:sort_places_routes_in_any_order",
        "sort",
        "leaves a busy expert's routes out of order, as atomics would",
        "routing",
        "sort:T=150,routing=hot,block_size_m=16",
        threshold="T=64",
    ),
]
