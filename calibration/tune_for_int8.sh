#!/usr/bin/env bash
# Fine-tune a codec on your own images with INT8 simulated, then calibrate and export it.
#
#   calibration/tune_for_int8.sh MODEL IMAGES OUTPUT_DIRECTORY [TRAIN_OPTION...]
#
# OUTPUT_DIRECTORY receives the run and the bundle. The options default to "--minutes 30".
# The images that the gate scores are excluded from training.
set -euo pipefail
model=$1 images=$2 output_directory=$3
shift 3
[ $# -gt 0 ] || set -- --minutes 30

python "$(dirname "$0")/link_training_images.py" "$images" "$output_directory/training-images"
edgejscc train "$output_directory/training-images" --model "$model" --qat \
    --output "$output_directory/run" "$@"
edgejscc export --model "$model" --checkpoint "$output_directory/run/weights.safetensors" \
    --precision int8 --calib "$images" --output "$output_directory/bundle"
edgejscc inspect "$output_directory/bundle" --sensitivity
