package nccl

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
)

func TestNCCLIsFoundAmongAPythonsPackages(t *testing.T) {
	dir := t.TempDir()
	python, library := filepath.Join(dir, "python"), filepath.Join(dir, "site packages/nvidia/nccl/lib/libnccl.so.2")
	script := fmt.Sprintf("#!/bin/sh\necho '%s/lib'; echo '%[1]s/site packages'\n", dir)
	if err := errors.Join(os.MkdirAll(filepath.Dir(library), 0o777), os.WriteFile(library, nil, 0o666), os.WriteFile(python, []byte(script), 0o777)); err != nil {
		t.Fatal(err)
	}
	for python, want := range map[string]string{python: library, python + "-absent": "", "": ""} {
		if got := Beside(python); got != want {
			t.Errorf("beside %q is %q, want %q", python, got, want)
		}
	}
}
