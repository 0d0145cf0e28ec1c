package main

import (
	"strings"
	"testing"
)

func TestDoctorKeepsTheHomeFolderToItself(t *testing.T) {
	home, c := t.TempDir(), command(t, "doctor")
	c.Env = append(c.Env, "HOME="+home+"/", "DSCC_CACHE="+home+"/code")
	if report := expect(t, c, exitOK); strings.Contains(report, home) || !strings.Contains(report, " ~/code\n") || !strings.HasPrefix(report, "dscc ") {
		t.Errorf("the report is:\n%s", report)
	}
}

func TestDoctorComparesAModelOnlyOnAGPU(t *testing.T) {
	expect(t, command(t, "doctor", "../../testdata/models/mlp.onnx"), exitBadInput, "without CUDA")
	expect(t, command(t, "doctor", "--ranks", "2"), exitBadInput, "takes one MODEL")
}
