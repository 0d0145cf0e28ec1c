#!/usr/bin/env bash
# Builds dist/dscc-VERSION-linux-ARCH.tar.gz for each architecture, and their checksums.
# The same commit and the same Go give the same bytes.
set -euo pipefail
cd "$(dirname "$0")/.."
export CGO_ENABLED=0

version=${VERSION:-$(git describe --tags --always --dirty)}
time=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct)}
out=${DIST:-$PWD/dist}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

mkdir -p "$out" "$work/common/"{completions,licenses}
cp -r README.md docs "$work/common/"
install -D -m 644 python/dscc_export.py "$work/common/python/dscc_export.py"
go build -trimpath -o "$work/dscc" ./cmd/dscc
for shell in bash zsh fish; do
	"$work/dscc" completion $shell >"$work/common/completions/dscc.$shell"
done
{
	echo "go $(go env GOROOT)"
	go list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Dir}}{{end}}{{end}}' ./cmd/dscc | sort -u
} | while read -r module dir; do
	find "$dir/" -maxdepth 1 -type f -iregex '.*/\(un\)?\(licen[cs]e\|copying\|notice\)[^/]*' -print0 | sort -z |
		xargs -0 -r cat >"$work/common/licenses/${module//\//_}.txt"
done

archives=()
for arch in amd64 arm64; do
	name=dscc-$version-linux-$arch
	cp -r "$work/common" "$work/$name"
	GOOS=linux GOARCH=$arch go build -trimpath -ldflags "-s -w -X main.release=$version" -o "$work/$name/dscc" ./cmd/dscc
	tar -C "$work" --sort=name --mtime="@$time" --owner=0 --group=0 --numeric-owner --mode=u+w,go+rX,go-w -cf - "$name" | gzip -9n >"$out/$name.tar.gz"
	archives+=("$name.tar.gz")
	echo "$out/$name.tar.gz"
done
(cd "$out" && sha256sum "${archives[@]}" >SHA256SUMS)
