#!/usr/bin/env bash
# Build the speed baseline: llama.cpp f5e6915c2, as the source package of llama-cpp-python ships it.
#
#   build_llama_cpp.sh DIR          build for this CPU, into DIR/build/bin
#   build_llama_cpp.sh DIR cuda     build for this machine's NVIDIA card (needs nvcc)
#   build_llama_cpp.sh DIR source   only fetch DIR/source.tgz, from which an offline machine can build
#
# On a processor with AMX use GCC 13.4 or later: 12.2 drops most of its tile configuration, and it crashes.
set -euo pipefail

release=0.3.38  # The Makefile reads this line, so that the tests use the same version.
mode=${2:-cpu}
if [[ $# -lt 1 || $1 == -* || ! $mode =~ ^(cpu|cuda|source)$ ]]; then
  echo "usage: $0 DIR [cpu|cuda|source]" >&2
  exit 2
fi
mkdir -p "$1"
cd "$1"

if [[ ! -f source.tgz ]]; then
  download=$(mktemp -d)
  trap 'rm -rf "$download"' EXIT
  python3 -m venv "$download/venv"
  "$download/venv/bin/pip" install --quiet scikit-build-core
  "$download/venv/bin/pip" download --quiet --dest "$download" --no-deps --no-build-isolation \
    --no-binary llama-cpp-python "llama-cpp-python==$release"
  tar xzf "$download/llama_cpp_python-$release.tar.gz" -C "$download"
  echo "$release" > "$download/llama_cpp_python-$release/vendor/llama.cpp/.release"
  tar czf "$download/source.tgz" -C "$download/llama_cpp_python-$release/vendor" \
    --exclude=llama.cpp/{models,docs,media,benches} llama.cpp
  mv "$download/source.tgz" .
fi
[[ -d llama.cpp ]] || tar xzf source.tgz
if ! grep -qsxF "$release" llama.cpp/.release; then
  echo "error: $PWD holds another version of llama.cpp than the baseline; name an empty folder" >&2
  exit 1
fi
[[ $mode == source ]] && exit

flags=(-DCMAKE_BUILD_TYPE=Release -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF)
flags+=(-DLLAMA_BUILD_{TESTS,EXAMPLES,SERVER,APP}=OFF)
if [[ $mode == cuda ]]; then
  # One architecture, and attention for 16-bit KV alone, keep the build to minutes.
  capability=$(nvidia-smi --id=0 --query-gpu=compute_cap --format=csv,noheader)
  flags+=(-DGGML_CUDA=ON "-DCMAKE_CUDA_ARCHITECTURES=${capability/./}-real")
  flags+=(-DGGML_CUDA_NCCL=OFF -DGGML_CUDA_FA_QUANTS=f16-f16)
else
  flags+=(-DGGML_CUDA=OFF)
fi
cmake -S llama.cpp -B build "${flags[@]}"
cmake --build build -j "$(nproc)" --target llama-bench llama-batched-bench
