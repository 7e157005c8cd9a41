#!/usr/bin/env bash
# Cross-compile Sluice for ARM64 in build/arm, and run pytest there under QEMU with the given arguments.
# This needs micromamba and Debian's g++-aarch64-linux-gnu and qemu-user. `make test-arm` calls it.
set -euo pipefail
cd "$(dirname "$0")/../.."
arm=$PWD/build/arm
version=3.12

if [ ! -e "$arm/run" ]; then
  [ -e "$arm/python/bin/python" ] || micromamba create --quiet --yes --prefix "$arm/python" --platform linux-aarch64 --channel conda-forge "python=$version"
  fetch() {
    pip install --quiet --no-compile --upgrade --target "$arm/site" --python-version $version --only-binary :all: \
      --platform=manylinux{2014,_2_28,_2_31,_2_34}_aarch64 "$@"
  }
  # From 2.11 on, PyPI's torch for ARM needs several GB of CUDA libraries.
  fetch --no-deps torch==2.10.0
  python - <<'PYTHON' | fetch sympy networkx nanobind pytest pytest-timeout --requirement /dev/stdin
import tomllib
needed = tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]
print(*(each for each in needed if not each.startswith(("torch", "cuda"))), sep="\n")
PYTHON
  cat >"$arm/run" <<RUN
#!/bin/sh
export PYTHONPATH="$arm/sluice:$arm/site" OMP_NUM_THREADS=1
exec qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu "\${QEMU_CPU:-max,sve=off,pauth=off}" "$arm/python/bin/python" "\$@"
RUN
  chmod +x "$arm/run"
fi

cmake -S . -B "$arm/objects" -G Ninja -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DPython_EXECUTABLE="$arm/run" \
  -DPython_INCLUDE_DIR="$arm/python/include/python$version"
cmake --build "$arm/objects"
rm -rf "$arm/sluice" && mkdir "$arm/sluice" && cp -rp src/sluice "$arm/sluice"
cmake --install "$arm/objects" --prefix "$arm/sluice"
exec "$arm/run" -m pytest "$@"
