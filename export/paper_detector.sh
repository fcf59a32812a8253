#!/bin/sh
# Train a detector with the CAM paper's sizes: InternImage-XL's last map, the linear CAM (205 channels),
# a 256-wide FPN with three zero-filled levels, and 7x7 RoIs. It requires a GPU.
#
#   export/paper_detector.sh DIOR/ImageSets/Main/train.txt --task obb --backbone-weights MTP.pth
#
# Any option of `edgejscc train` may follow, and overrides the value here.
exec edgejscc train --model cam --task hbb --backbone internimage_xl \
    --epochs 36 --batch 8 --lr 1e-4 \
    --set feature_stride=32 --set 'compressor="linear"' --set 'cbr_range=["1/30","1/30"]' \
    --set 'levels=[4,8,16,32,64]' --set width=256 --set context=0 --set 'anchor_sizes=[8]' \
    --set roi_size=7 --set hidden=1024 --set pixels_per_proposal=640 \
    --set crop=800 --set views=1 "$@"
