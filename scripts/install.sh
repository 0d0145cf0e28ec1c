#!/usr/bin/env bash
# Installs each named tool unless a usable one is found, and says what it does.
#
#   scripts/install.sh [llvm] [llvm-ptx] [ptxas] [qemu] [golangci-lint] [cuda-headers] [nccl-header] [mpi] [slurm] [chromium]
#
# Only the system's package manager writes outside .tools/, and DSCC_SYSTEM_INSTALL=0 forbids that.
set -euo pipefail

readonly oldest_llvm=14 newest_llvm=22
readonly cuda_version=12.9
readonly golangci_lint_version=2.12.2

cd "$(dirname "$0")/.."
readonly tools=$PWD/.tools
export PATH=$tools/bin:$PATH CGO_ENABLED=0

say() { printf 'install: %s\n' "$*" >&2; }
die() { say "$@"; exit 1; }
have() { command -v "$1" >/dev/null; }

# expose PATH puts a program that was installed under .tools/ into .tools/bin.
expose() { [[ -x $tools/$1 ]] && ln -sf "../$1" "$tools/bin/"; }

# The ways to install. Each fails, having changed nothing, on a machine that does not offer it.

may_install() {
	[[ ${DSCC_SYSTEM_INSTALL:-1} != 0 ]] || return 1
	((EUID == 0)) && return
	have sudo || return 1
	sudo -n true 2>/dev/null && return
	[[ -t 0 ]] && say "sudo is needed to install system packages (DSCC_SYSTEM_INSTALL=0 keeps everything in .tools/)" && sudo -v
}

as_root() {
	if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

apt_ready() {
	have apt-get && may_install || return 1
	# A source that cannot be reached fails the update, though the others may serve.
	[[ ${apt_updated:-} ]] || as_root apt-get update -qq || true
	apt_updated=yes
}

apt_offers() { apt-get install --simulate --no-install-recommends "$@" >/dev/null 2>&1; }

system_install() {
	local command
	if have apt-get; then
		apt_ready && apt_offers "$@" || return 1
		command=(env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends)
	elif have dnf; then
		command=(dnf install -y)
	elif have zypper; then
		command=(zypper --non-interactive install)
	elif have pacman; then
		command=(pacman -S --needed --noconfirm)
	else
		return 1
	fi
	may_install || return 1
	say "installing the system's packages: $*"
	as_root "${command[@]}" "$@"
}

# conda_install FOLDER PACKAGE... makes an environment in .tools/FOLDER.
conda_install() {
	local folder=$1 conda
	shift
	for conda in micromamba mamba conda; do
		have "$conda" || continue
		say "installing from conda-forge into .tools/$folder: $*"
		rm -rf "${tools:?}/$folder"
		"$conda" create -y -q -p "$tools/$folder" --override-channels -c conda-forge "$@"
		return
	done
	return 1
}

llvm_from_system() {
	if ! have apt-get; then
		system_install llvm lld
		return
	fi
	apt_ready || return 1
	local v
	for ((v = newest_llvm; v >= oldest_llvm; v--)); do
		if apt_offers "llvm-$v" "lld-$v"; then
			system_install "llvm-$v" "lld-$v"
			return
		fi
	done
	return 1
}

llvm_from_conda() {
	conda_install llvm "llvm-tools>=$oldest_llvm,<$((newest_llvm + 1))" lld &&
		expose llvm/bin/llc && expose llvm/bin/ld.lld
}

ptxas_from_conda() {
	conda_install cuda "cuda-version=$cuda_version" cuda-nvcc-tools && expose cuda/bin/ptxas
}

ptxas_from_pip() {
	python3 -m pip --version >/dev/null 2>&1 || system_install python3-pip || return 1
	local wheel="nvidia-cuda-nvcc-cu${cuda_version%.*}==$cuda_version.*"
	say "installing NVIDIA's wheel into .tools/cuda: $wheel"
	rm -rf "$tools/cuda"
	PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --disable-pip-version-check --no-deps --target "$tools/cuda" "$wheel" &&
		expose cuda/nvidia/cuda_nvcc/bin/ptxas
}

ptxas_from_apt() { have apt-get && system_install nvidia-cuda-toolkit; }

# found TOOL succeeds, and says which it is, if dscc finds the tool.
found() {
	local answer status=0
	answer=$("$tools/findtool" "$1") || status=$?
	((status < 2)) || die "$answer"
	((status == 0)) && say "$1: using $answer"
}

# ensure TOOL ADVICE WAY... tries the ways in turn until the tool is found.
ensure() {
	local tool=$1 advice=$2 way
	shift 2
	go build -o "$tools/findtool" ./scripts/findtool
	found "$tool" && return
	say "$tool: none that is usable was found"
	for way; do
		"$way" && found "$tool" && return
	done
	die "could not install $tool. $advice"
}

# Only the check of arm64 code needs these, under Debian's names.
ensure_qemu() {
	have qemu-aarch64 && have aarch64-linux-gnu-ld && [[ -e /usr/aarch64-linux-gnu/lib/libc.so.6 ]] && return
	system_install qemu-user binutils-aarch64-linux-gnu libc6-arm64-cross || die "could not install qemu, with a linker and a C library for arm64."
}

# ensure_packages PACKAGE... is for checks that need Debian's own builds.
ensure_packages() {
	(($(dpkg-query -W -f '${db:Status-Status}\n' "$@" 2>/dev/null | grep -cx installed) >= $#)) && return
	system_install "$@" >&2 || die "could not install Debian's $*."
}

ensure_golangci_lint() {
	local folder=golangci-lint-$golangci_lint_version
	expose "$folder/bin/golangci-lint" && return
	if ! conda_install "$folder" "golangci-lint=$golangci_lint_version"; then
		say "building golangci-lint $golangci_lint_version into .tools/$folder"
		GOBIN=$tools/$folder/bin go install "github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$golangci_lint_version"
	fi
	expose "$folder/bin/golangci-lint"
}

ensure_c_compiler() {
	have "${CC:-cc}" || { have apt-get && system_install gcc libc6-dev; } || system_install gcc || die "could not install a C compiler. Install gcc."
}

# The driver's header, the stub of its library that a build links with, and NVTX, which is only headers.
ensure_cuda_headers() {
	local version=${CUDA_VERSION:-$cuda_version}
	ensure_c_compiler
	compgen -G "$tools/cuda-$version/targets/*/include/nvtx3" >/dev/null && return
	conda_install "cuda-$version" "cuda-version=$version" cuda-driver-dev cuda-cudart-dev cuda-nvtx-dev >&2 ||
		die "could not install the headers of CUDA $version. Set CUDA_HOME to a CUDA toolkit, or put micromamba or conda on PATH and try again."
}

# Only tests need NCCL, to check dscc's own declarations against its header and its library.
ensure_nccl_header() {
	[[ -f $tools/nccl/include/nccl.h ]] && return
	conda_install nccl "nccl>=2.19" >&2 || die "could not install NCCL. Put micromamba or conda on PATH and try again."
}

have go || die "Go is not on PATH; install it first"
mkdir -p "$tools/bin"
for tool; do
	case $tool in
	llvm | llvm-ptx)
		ensure "$tool" "Install llc (LLVM $oldest_llvm to $newest_llvm) and lld, or put micromamba or conda on PATH and try again." \
			llvm_from_system llvm_from_conda
		;;
	ptxas)
		ensure ptxas "Set DSCC_PTXAS to one, or put micromamba, conda or Python's pip on PATH and try again." \
			ptxas_from_conda ptxas_from_pip ptxas_from_apt
		;;
	qemu) ensure_qemu ;;
	golangci-lint) ensure_golangci_lint ;;
	cuda-headers) ensure_cuda_headers ;;
	nccl-header) ensure_nccl_header ;;
	mpi) ensure_packages openmpi-bin mpich iproute2 strace ;;
	slurm) ensure_packages slurmctld slurmd slurm-client munge libpmix-dev ;; # Slurm loads PMIx by its development name
	chromium) have chromium || ensure_packages chromium fonts-dejavu-core ;;
	*) die "unknown tool $tool; the top of $0 lists them" ;;
	esac
done
