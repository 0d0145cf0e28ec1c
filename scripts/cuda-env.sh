#!/usr/bin/env bash
# Runs a command, such as `go build -tags cuda`, with cgo set up for CUDA's headers. It needs no GPU and no driver.
#
#   scripts/cuda-env.sh COMMAND...
#
# The headers are those in CUDA_HOME, if it is set. Otherwise they are those of CUDA_VERSION (12.9 unless set),
# installed into .tools/ if need be.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

if [[ -z ${CUDA_HOME:-} ]]; then
	export CUDA_VERSION=${CUDA_VERSION:-12.9}
	"$root/scripts/install.sh" cuda-headers
	CUDA_HOME=$root/.tools/cuda-$CUDA_VERSION
fi
for prefix in "$CUDA_HOME/targets/"* "$CUDA_HOME"; do
	[[ -f $prefix/include/cuda.h ]] && break
done
if [[ ! -f $prefix/include/cuda.h ]]; then
	echo "There is no cuda.h in CUDA_HOME ($CUDA_HOME); unset it, and the headers are installed into .tools/" >&2
	exit 1
fi

export CGO_ENABLED=1
export CGO_CFLAGS="-O2 -Wno-deprecated-declarations '-I$root/internal/device/cuda/include' '-I$prefix/include' ${CGO_CFLAGS:-}"
# Binding is lazy, so that a driver need not have every function that the headers do.
export CGO_LDFLAGS="-Wl,-z,lazy '-L$prefix/lib/stubs' '-L$prefix/lib64/stubs' ${CGO_LDFLAGS:-}"
exec "$@"
