# Each target does its own set-up. docs/install.md says what may be installed, and where.

export CGO_ENABLED := 0
export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: dscc cuda gpu-check dist demo test bench lint tools clean

dscc:
	go build -o dscc ./cmd/dscc

cuda:
	scripts/cuda-env.sh go build -tags cuda -o dscc-cuda ./cmd/dscc

dist:
	scripts/dist.sh

GPU_CHECK := out/gpu-check

gpu-check:
	@scripts/install.sh llvm llvm-ptx
	rm -f $(GPU_CHECK)/gpu-check
	go build -ldflags=-s -o $(GPU_CHECK)/gpu-check ./internal/testing/gpucheck
	scripts/cuda-env.sh go build -tags cuda -ldflags=-s -o $(GPU_CHECK)/checks ./internal/testing/gpucheck/checks
	go run ./internal/testing/gpucheck/checks -pack $(GPU_CHECK) $(GPU_CHECK_FLAGS)

demo:
	@scripts/install.sh llvm
	go run ./examples/gpt

# go test hides skips, and all of internal/testing/launched is skipped here. SKIP is a pattern of more tests to leave out.
test: tools
	go test -skip "$$SKIP" ./...
	@echo "Left to .ci/checks/mpi, since they need MPI, Slurm and root:"
	@go test -v ./internal/testing/launched | grep -e '^--- SKIP'

# WORKLOADS picks among those in bench/workloads.py.
bench: dscc
	@scripts/install.sh llvm
	go test ./bench -run '^$$' -bench . -benchtime 0.3s -timeout 0
	bash -ec 'source .ci/python.sh; python bench/steps.py ./dscc $(WORKLOADS)'

lint:
	@scripts/install.sh golangci-lint
	@unformatted=$$(find . -name '.?*' -prune -o -name '*.go' -exec gofmt -l {} +) && test -z "$$unformatted" || \
		{ echo "Run gofmt -w on:" $$unformatted >&2; exit 1; }
	go vet ./...
	.tools/bin/golangci-lint run

tools:
	@scripts/install.sh llvm llvm-ptx ptxas

clean:
	rm -rf dscc dscc-cuda .tools dist
