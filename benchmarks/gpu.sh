#!/usr/bin/env bash
# Every check and figure that needs a GPU, in stages, the most telling first. Each writes OUT/STAGE.md and OUT/STAGE.log.
# Usage: benchmarks/gpu.sh OFFICE31 OUT [STAGE ...] [flags for the training runs, such as --steps 1000]
#   TLLIB_CHECKOUT  tllib, for the stages of speed
#   WEIGHTS         a file of ResNet-50's weights, in place of a download
#   TRANSFORMER     the backbone of the stage `lora`
#   LIMIT           seconds for a stage, 470 by default and 0 for no limit. One that is stopped goes on when run again
#   REHEARSAL=1     toy sizes on a CPU, to check this script
set -uo pipefail
script=$(realpath "$0") office31=$(realpath "$1") out=$(realpath -m "$2")
shift 2
stages=()
while [[ $# -gt 0 && $1 != -* ]]; do stages+=("$1") && shift; done
flags=("$@")
cd "$(dirname "$script")/.." || exit

tasks=(amazon:webcam webcam:amazon amazon:dslr dslr:amazon dslr:webcam webcam:dslr)
all=(tests speed first-task photos head-cost speed-cdan-mdd speed-heads "${tasks[@]/:/-}" precision-{0,1,2} lora)
pair=(--source "$office31/amazon" --target "$office31/webcam")
resnet=(--backbone resnet50.a1_in1k ${WEIGHTS:+--weights "$WEIGHTS"})
transformer=(--backbone "${TRANSFORMER:-google/siglip-base-patch16-224}")
toy_speed=() toy_cost=() tests=(-m cuda)
if [[ ${REHEARSAL:-} ]]; then
  resnet=(--backbone test_resnet --pretrained off) transformer=(--backbone test_vit --pretrained off)
  flags+=(--device cpu --image-size 32 --steps 2 --batch-size 4 --compile off --committee.refreshes 1)
  toy_speed=(--backbone test_resnet --image-size 32 --batch-size 4 --warm-up 1 --steps 2 --workers 0)
  toy_cost=(--backbone test_resnet --image-size 64) tests+=(tests/test_augment.py)
fi

tcpl() { python -m tcpl_plugin "$@"; }
speed() { python benchmarks/speed.py "${pair[@]}" "${toy_speed[@]}" "$@"; }
compare() { tcpl compare --data-root "$office31" --out "$out/$1" "${@:2}" "${flags[@]}"; }

run_stage() {
  case $1 in
    tests) python -m pytest -q "${tests[@]}" ;;
    speed) speed --methods dann tcpl --profile ;;
    speed-cdan-mdd) speed --methods cdan mdd ;;
    speed-heads) speed --methods dann+prototype dann+memory ;;
    head-cost) python benchmarks/head_cost.py "${toy_cost[@]}" ;;
    first-task)
      compare first-task "${resnet[@]}" --tasks amazon:webcam --methods tcpl source-only cdan mcc --steps 1200 --compile off ;;
    photos)
      tcpl train "${pair[@]}" "${resnet[@]}" --out "$out/photos" --resume "${flags[@]}" &&
        tcpl predict "$out/photos" "$office31/dslr" --out "$out/photos.csv" &&
        tcpl explain "$out/photos" "$office31/dslr/mug" --out "$out/photos-why" ;;
    precision-*)
      compare "$1" "${resnet[@]}" --tasks amazon:webcam --seeds "${1#*-}" --steps 1000 \
        --methods tcpl tcpl+compile=off+precision=fp32 ;;
    lora)
      compare lora "${transformer[@]}" --crop-fraction 1 --tune lora \
        --tasks amazon:webcam --methods tcpl source-only --steps 1000 --compile off ;;
    *) compare "$1" "${resnet[@]}" --tasks "${1/-/:}" --methods tcpl mcc --compile off ;;
  esac
}

# `timeout` needs a program, so each stage runs in this script again.
if [[ ${IN_STAGE:-} ]]; then
  trap : TERM  # wait for a run that is stopped to write its checkpoint
  run_stage "${stages[0]}"
  exit
fi

[[ ${#stages[@]} -gt 0 ]] || stages=("${all[@]}")
for stage in "${stages[@]}"; do
  [[ " ${all[*]} " == *" $stage "* ]] || { echo "There is no stage '$stage'. These are: ${all[*]}" >&2 && exit 2; }
done
[[ ${REHEARSAL:-} ]] || python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "There is no CUDA device.")' || exit
mkdir -p "$out"
failed=()
trap 'kill $!; wait; exit 130' INT TERM
for stage in "${stages[@]}"; do
  echo "## $stage" && SECONDS=0
  IN_STAGE=1 timeout --kill-after 10 "${LIMIT:-470}" bash "$script" "$office31" "$out" "$stage" "$@" \
    >"$out/$stage.md" 2>"$out/$stage.log" &
  wait $! || { failed+=("$stage") && tail -n 20 "$out/$stage.log"; }
  cat "$out/$stage.md" && echo "($SECONDS s)"
done
[[ ${#failed[@]} -eq 0 ]] || { echo "Failed or out of time: ${failed[*]}" >&2 && exit 1; }
