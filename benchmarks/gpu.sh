#!/usr/bin/env bash
# Every check and figure that needs a GPU. Run it again after an interruption: finished runs are kept.
# Usage: TLLIB_CHECKOUT=DIR benchmarks/gpu.sh OFFICE31 OUT [flags for the training runs, such as --steps 1000]
set -euo pipefail
office31=$(realpath "$1") out=$(realpath -m "$2")
shift 2
cd "$(dirname "$0")/.."
python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "There is no CUDA device.")'
mkdir -p "$out"
compare=(python -m tcpl_plugin compare --dataset office31 --data-root "$office31" --backbone resnet50.a1_in1k "$@")

python -m pytest -q -m cuda
python benchmarks/speed.py --source "$office31/amazon" --target "$office31/webcam" --profile | tee "$out/speed.md"
python benchmarks/head_cost.py | tee "$out/head-cost.md"
"${compare[@]}" --out "$out/fine-tuned" --tasks A:W W:A
"${compare[@]}" --out "$out/fast-path" --tasks A:W --seeds 0 1 2 --methods tcpl+compile=on tcpl+compile=off+precision=fp32
"${compare[@]}" --out "$out/fine-tuned"
