#!/usr/bin/env bash
# The doctor, the GPU tests and the benchmarks, on a machine that has PyTorch and no network.
#
#   gpu_check.sh fetch WHEELS [PYTHON_VERSION]   with a network: download what such machines usually lack
#   gpu_check.sh run WHEELS RESULTS [PART ...]   there: install it for now, and run "tests", "speed" and "training"
#
# The machine needs torch, transformers, accelerate, peft, pyarrow, pandas, scipy, matplotlib, psutil, xxhash, pytest,
# pytest-xdist and hypothesis. Without a GPU, `run` rehearses on tiny models, and the tests use a simulated
# device. Each part ends within ten minutes.
set -uo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
python=${PYTHON:-python3}

if [ "${1:-}" = fetch ] && [ $# -ge 2 ]; then
    exec "$python" -m pip download --quiet --no-deps --only-binary=:all: --python-version "${3:-3.12}" --dest "$2" \
        --platform manylinux_2_28_x86_64 --platform manylinux_2_17_x86_64 --platform manylinux2014_x86_64 \
        datasets==4.8.5 dill==0.4.1 multiprocess==0.70.19 evaluate==0.4.6 faiss-cpu \
        bm25s py3langid PyStemmer selectolax sentencex openpyxl et_xmlfile \
        chardet ironcalc markdown-it-py mdurl markdownify beautifulsoup4 soupsieve six loky cloudpickle
fi
if [ "${1:-}" != run ] || [ $# -lt 3 ]; then
    sed -n '2,9s/^# \{0,1\}//p' "$0" >&2
    exit 2
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$python" -m pip install --quiet --no-index --no-deps --no-build-isolation --target "$work/site" "$2"/*.whl "$root" || exit
mkdir -p "$3" && results=$(cd "$3" && pwd) && cd "$root" || exit
export PYTHONPATH="$work/site" PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 HF_HUB_DISABLE_PROGRESS_BARS=1

stage() { # name, seconds allowed, arguments of python
    timeout "$2" "$python" "${@:3}" >"$work/$1.log" 2>&1 || echo "$1" >>"$work/failed"
    cat "$work/$1.log" >>"$results/${1%%-*}.log"
}
speed() { # shape, questions per step, further flags
    local models="$work/$1"
    stage "speed-$1-$2" 90 examples/benchmarks/speed.py --retriever "$models/retriever" --reader "$models/reader" \
        --passages "$models/passages.jsonl" --questions "$models/questions.jsonl" \
        --top-k 50 --batch-size "$2" --precision "$precision" --loop --turns "$turns" "${@:3}"
    echo "Shape: $1"
    grep -v 'K = [0-9]*, ' "$work/speed-$1-$2.log"
}

training() { # the recipe's settings to leave out, further flags
    local name="training-$((++runs))"
    grep -vE "^($1):" examples/recipes/nq.yaml >"$work/$name.yaml"
    stage "$name" 150 examples/benchmarks/training_run.py --config "$work/$name.yaml" --no-shared-towers \
        --retriever "$work/full/retriever" --reader "$work/full/reader" --passages "$work/full/passages.jsonl" \
        --train-questions "$work/full/questions.jsonl" --max-steps 3 --output-dir "$work/$name" "${@:2}"
    echo "nq.yaml without $1 ${*:2}"
    grep -E '^(Memory|The run would|A step|The peak)' "$work/$name.log"
}
wanted() { [[ " $parts " == *" $1 "* ]]; }

parts=${*:4} runs=0
parts=${parts:-tests speed training}
small=small paper=paper released=released turns=5 precision=bf16 tests=--gpu rehearsal=()
if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    small=tiny paper=tiny released=tiny turns=1 precision=fp32 tests=--gpu-rehearsal rehearsal=(--batch-size 2 --top-k 4)
fi
rm -f "$results"/{doctor,tests,models,speed,training}.log
# Nothing is timed yet, so these share the machine.
if wanted tests; then
    stage doctor 200 -m emdr2_hf doctor &
    stage tests 500 -m pytest -q $tests tests/gpu -n auto --maxprocesses 10 -p no:cacheprovider --tb=short --disable-warnings &
fi
wanted speed && for shape in $(printf '%s\n' $small $paper $released | uniq); do
    stage "models-$shape" 200 examples/benchmarks/random_models.py "$shape" "$work/$shape" &
done
# These passages fill the reader's 512 tokens, as the paper's do with their neighbours.
if wanted training; then
    stage models-full 200 examples/benchmarks/random_models.py $paper "$work/full" --tokens 490 490 &
fi
wait
if wanted tests; then
    cat "$work/doctor.log"
    grep -E '^(FAILED|ERROR)| in [0-9.]+s' "$work/tests.log"
fi
if wanted speed; then
    speed $small 8 --no-peers
    speed $paper 1 --no-peers
    speed $paper 4
    speed $released 4 --no-peers
fi
if wanted training; then
    training model "${rehearsal[@]}"
    training 'model|micro_batch_size|low_memory' "${rehearsal[@]}"
fi

echo "Took $SECONDS s."
if [ -e "$work/failed" ]; then
    echo "Failed: $(xargs <"$work/failed"). The logs are in $results."
    exit 1
fi
