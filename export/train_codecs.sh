#!/usr/bin/env bash
# Train the image codecs from scratch: first in floating point, then with INT8 simulated.
#
#   export/train_codecs.sh DATA OUTPUT_DIRECTORY [TRAIN_OPTION...]
#
# DATA is the output of export/prepare_data.py. Running the same command resumes each stage.
# TRAIN_OPTIONs override those of every stage: on a GPU, use
# --compile --crops 256,384 --batch-pixels 1000000. export/ship.py converts the final weights,
# OUTPUT_DIRECTORY/MODEL/weights.safetensors, to the shipped format.
set -euo pipefail
data=$1 output_directory=$2
shift 2

# train_codec MODEL FLOAT_OPTIONS QAT_OPTIONS [TRAIN_OPTION...]
train_codec() {
    local model=$1 float_options qat_options
    read -ra float_options <<<"$2"
    read -ra qat_options <<<"$3"
    shift 3
    local common=("$data/train" --validation "$data/held-out" --model "$model")
    edgejscc train "${common[@]}" --output "$output_directory/$model-float" --from-scratch \
        "${float_options[@]}" "$@"
    edgejscc train "${common[@]}" --output "$output_directory/$model" --qat --seed 1 \
        --checkpoint "$output_directory/$model-float/weights.safetensors" \
        "${qat_options[@]}" "$@"
}

adaptive="--crops 192 --batch-pixels 294912 --weight-decay 0.02"
small_batch="--crops 128,160 --batch-pixels 51200"
large_batch="--crops 160,256 --batch-pixels 196608 --lr 1e-3"
train_codec starjscc-adaptive "$adaptive --steps 30000 --lr 9e-4" \
    "$adaptive --steps 6000 --lr 1.8e-4" "$@"
train_codec starjscc-edge "$small_batch --steps 2500 --lr 2e-3" "$large_batch --steps 30000" "$@"
train_codec starjscc "$small_batch --steps 3300 --lr 1e-3" "$large_batch --steps 6000" "$@"
