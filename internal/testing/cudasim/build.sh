#!/usr/bin/env bash
# Builds cudasim and its two libraries into .tools/cudasim. Run it through scripts/cuda-env.sh.
set -euo pipefail
cd "$(dirname "$0")/../../.."
readonly out=.tools/cudasim sources=internal/testing/cudasim/lib

scripts/install.sh nccl-header
go build -tags cuda -o $out/cudasim ./internal/testing/cudasim
eval "flags=(-Wall -Werror -shared -fPIC -I$sources $CGO_CFLAGS)"
"${CC:-cc}" "${flags[@]}" -o $out/libcuda.so.1 -Wl,-soname,libcuda.so.1 $sources/cuda.c
"${CC:-cc}" "${flags[@]}" -o $out/libnccl.so.2 -Wl,-soname,libnccl.so.2 -I.tools/nccl/include $sources/nccl.c $out/libcuda.so.1
