package main

import (
	"path/filepath"
	"strings"
	"testing"
)

func TestTheSearchWritesAConfigAndSparesItsInput(t *testing.T) {
	const text = `{"train_batch_size": 2048}`
	config, best := tempFile(t, "ds.json", text), filepath.Join(t.TempDir(), "best.json")
	job := words("--loss", "cross_entropy", "--ranks", "2", "--memory-limit", "1MB")
	expect(t, command(t, "plan", mlp, job, "--config", config, "--search", "-o", config), exitBadInput, "-o", "--config")
	expect(t, command(t, "plan", mlp, job, "--config", config, "-o", best), exitBadInput, "--search")
	expect(t, command(t, "plan", mlp, job, "--config", config, "--search", "-o", best), exitOK, "does not fit")
	if out := expect(t, command(t, "plan", mlp, job, "--config", best), exitOK); !strings.Contains(out, "2048 = ") || string(readFile(t, config)) != text {
		t.Errorf("the plan of the winner is:\n%s", out)
	}
}
