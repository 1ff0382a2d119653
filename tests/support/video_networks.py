"""The smallest `netG` sections of the published video networks. Each enlarges by 4, and has SPyNet's 1.4M weights."""

TINY_VIDEO = {
    # At least 2 frames, with sides that are multiples of 8, from 16.
    "vrt": {
        "net_type": "vrt",
        "upscale": 4,
        "img_size": [2, 16, 16],
        "window_size": [2, 2, 2],
        "depths": [3, 1, 1, 1, 1, 1, 1, 1],
        "indep_reconsts": [7],
        "embed_dims": [12] * 8,  # a LayerNorm sees a quarter of these, and passes next to no gradient below 3
        "num_heads": [1] * 8,
        "pa_frames": 2,
        "deformable_groups": 1,
    },
    # An even number of frames. The alignment trains from 4.
    "rvrt": {
        "net_type": "rvrt",
        "upscale": 4,
        "window_size": [2, 4, 4],
        "num_blocks": [1, 1, 1],
        "depths": [1, 2, 1],
        "embed_dims": [4, 4, 4],
        "num_heads": [1, 1, 1],
        "deformable_groups": 2,
        "attention_heads": 1,
    },
    "basicvsr": {"net_type": "basicvsr", "num_feat": 4, "num_block": 1},
}
