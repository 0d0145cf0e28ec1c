package main

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/internal/overlap"
	"github.com/dscc-dev/dscc/internal/store/checkpoint"
)

// tinyRun is a compiled model with dropout, in fp16 and sharded over two ranks, and data that fills ten and a half batches.
// Its loss scale is high enough to overflow, and doubles often.
type tinyRun struct {
	*testing.T
	args []string
	dir  string
}

const (
	tinyModel = formats + "model.ir"
	tinyData  = formats + "data.safetensors"
)

var compilingTiny sync.Mutex // so that all but the first find the code in the cache

func newTinyRun(t *testing.T) tinyRun {
	t.Parallel()
	compilingTiny.Lock()
	defer compilingTiny.Unlock()
	folder := filepath.Join(t.TempDir(), "compiled")
	expect(t, command(t, "compile", tinyModel, "--loss", "mse", "--ranks", "2", "-o", folder, "--config", tempFile(t, "ds.json", `{
		"train_batch_size": 4, "zero_optimization": {"stage": 2}, "fp16": {"enabled": true, "initial_scale_power": 17, "loss_scale_window": 3},
		"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 15}}}`)), exitOK)
	return tinyRun{t, words("train", folder, "--threads", "1", "--data", tinyData), filepath.Join(t.TempDir(), "checkpoints")}
}

// outputs is the flags that write a log and the weights under a name.
func (r tinyRun) outputs(name string) []string {
	return words("--log", r.dir+name+".log", "--save", r.dir+name+".weights")
}

func (r tinyRun) resume(args ...any) *exec.Cmd {
	return command(r.T, r.args, "--checkpoint-dir", r.dir, "--resume", r.outputs("resumed"), words(args...))
}

// wantUnbroken compares the resumed run's weights and log with those of one that never stopped.
func (r tinyRun) wantUnbroken(steps int, flags ...string) []loggedStep {
	r.Helper()
	expect(r.T, command(r.T, r.args, r.outputs("unbroken"), "--steps", strconv.Itoa(steps), flags), exitOK)
	if !bytes.Equal(readFile(r.T, r.dir+"resumed.weights"), readFile(r.T, r.dir+"unbroken.weights")) {
		r.Errorf("the weights are not those of %d unbroken steps", steps)
	}
	want, timeless := readLog(r.T, r.dir+"unbroken.log"), cmp.FilterPath(func(p cmp.Path) bool { return p.String() == "Seconds" }, cmp.Ignore())
	if diff := cmp.Diff(want, readLog(r.T, r.dir+"resumed.log"), timeless); diff != "" {
		r.Errorf("the log (-unbroken +resumed):\n%.2000s", diff)
	}
	return want
}

func (r tinyRun) wantFolder(want ...string) {
	r.Helper()
	entries, err := os.ReadDir(r.dir)
	check(r.T, err)
	var got []string
	for _, entry := range entries {
		got = append(got, strings.TrimLeft(strings.TrimPrefix(entry.Name(), "step-"), "0"))
	}
	if !slices.Equal(got, want) {
		r.Errorf("the folder holds the steps %q, want %q", got, want)
	}
}

func (r tinyRun) file(step int, name string) string {
	return filepath.Join(r.dir, fmt.Sprintf("step-%08d", step), name)
}

// started returns a running command, and the rest of its standard error, once it has said something.
func (r tinyRun) started(c *exec.Cmd, phrase string) io.Reader {
	pipe, err := c.StderrPipe()
	check(r.T, err)
	check(r.T, c.Start())
	for stderr, said := bufio.NewReader(pipe), ""; ; {
		line, err := stderr.ReadString('\n')
		if said += line; err != nil || strings.Contains(line, "damaged") {
			r.Fatalf("dscc never said %q: %s", phrase, said)
		} else if strings.Contains(line, phrase) {
			return stderr
		}
	}
}

func TestP14ResumingIsExact(t *testing.T) {
	r := newTinyRun(t)
	expect(t, r.resume("--steps", "7", "--seed", "5"), exitOK, "no checkpoint yet")
	out := expect(t, r.resume("--steps", "20"), exitOK, "after step 7", "the seed is the checkpoint's, 5")
	if !strings.Contains(out, "trained 13 steps") {
		t.Errorf("the result is %q", out)
	}
	log := r.wantUnbroken(20, "--seed", "5")
	if skipped := func(s loggedStep) bool { return s.Skipped }; !slices.ContainsFunc(log[:7], skipped) || !slices.ContainsFunc(log[7:], skipped) {
		t.Error("the loss scale should move on both sides of the checkpoint")
	}

	check(t, os.Remove(r.dir+"resumed.weights"))
	if out := expect(t, r.resume("--steps", "20"), exitOK); !strings.Contains(out, "already at step 20") {
		t.Errorf("the result of a finished run is %q", out)
	}
	r.wantUnbroken(20, "--seed", "5")
}

func TestKilledFiftyTimes(t *testing.T) {
	r, random, inside := newTinyRun(t), rand.New(rand.NewPCG(8, 50)), 0
	unfinished := func(pattern string) bool {
		paths, _ := filepath.Glob(filepath.Join(r.dir, ".unfinished-*", pattern))
		return len(paths) > 0
	}
	newest := func() (step int) {
		if paths, _ := checkpoint.List(r.dir); len(paths) > 0 {
			step, _ = strconv.Atoi(strings.TrimPrefix(filepath.Base(paths[0]), "step-"))
		}
		return step
	}
	// A save is caught with its folder just made, with one part whole or both, or about to be renamed or deleted.
	stages := []string{"", "part-00000*", "part-00001*", "manifest.json"}
	for kill := range 50 {
		c := r.resume("--steps", "1000000000", "--checkpoint-every", strconv.Itoa(1+random.IntN(3)), "--checkpoint-keep", "2")
		if kill%10 == 9 { // as it starts, or resumes
			check(t, c.Start())
			time.Sleep(time.Duration(random.IntN(20000)) * time.Microsecond)
		} else {
			leftovers, _ := filepath.Glob(filepath.Join(r.dir, ".unfinished-*"))
			before := newest()
			r.started(c, "dscc: ")
			// Every other run must finish a save. The rest need only have cleared away the last one's.
			for advance := kill%2 == 0; slices.ContainsFunc(leftovers, exists) || advance && newest() == before; {
				time.Sleep(time.Millisecond)
			}
			time.Sleep(time.Duration(random.IntN(5000)) * time.Microsecond)
		}
		if stage := stages[random.IntN(len(stages))]; kill%10 < 7 {
			freezeWhen(t, c.Process, func() bool { return unfinished(stage) })
		}
		check(t, c.Process.Kill())
		if _ = c.Wait(); c.ProcessState.Exited() {
			t.Fatalf("run %d ended by itself: %v", kill, c.ProcessState)
		} else if kill%10 < 9 && unfinished("") {
			inside++
		}
	}
	steps := newest() + 10
	t.Logf("%d kills fell inside a save, over %d steps", inside, newest())
	if inside < 25 {
		t.Errorf("only %d kills fell inside a save", inside)
	}
	expect(t, r.resume("--steps", strconv.Itoa(steps), "--checkpoint-keep", "1"), exitOK)
	r.wantUnbroken(steps)
	r.wantFolder(strconv.Itoa(steps))
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// freezeWhen stops and continues a child until it is stopped at a moment when something holds.
func freezeWhen(t *testing.T, child *os.Process, holds func() bool) {
	for {
		var status syscall.WaitStatus
		check(t, child.Signal(syscall.SIGSTOP))
		if _, err := syscall.Wait4(child.Pid, &status, syscall.WUNTRACED, nil); err != nil || !status.Stopped() {
			t.Fatalf("the child did not stop: %v, status %v", err, status)
		} else if holds() {
			return
		}
		check(t, child.Signal(syscall.SIGCONT))
		time.Sleep(100 * time.Microsecond)
	}
}

func TestSignalsLeaveACheckpoint(t *testing.T) {
	r := newTinyRun(t)
	signals := []os.Signal{syscall.SIGTERM, os.Interrupt}
	if !signal.Ignored(syscall.SIGHUP) { // under nohup, the command ignores it too
		signals = append(signals, syscall.SIGHUP)
	}
	for _, signal := range signals {
		c := r.resume("--steps", "1000000000")
		stderr := r.started(c, "dscc: ")
		for before := len(readIfThere(r.dir + "resumed.log")); len(readIfThere(r.dir+"resumed.log")) < before+2000; {
			time.Sleep(time.Millisecond)
		}
		expect(t, r.resume(), exitBadInput, "another run is writing")
		check(t, c.Process.Signal(signal))
		said, _ := io.ReadAll(stderr)
		last := r.file(len(readLog(t, r.dir+"resumed.log")), "")
		if _ = c.Wait(); c.ProcessState.ExitCode() != exitFailed || !bytes.Contains(said, []byte("the checkpoint is "+last)) {
			t.Fatalf("%v, and no word of %s:\n%s", c.ProcessState, last, said)
		}
	}
	r.wantUnbroken(len(readLog(t, r.dir+"resumed.log")))
}

func readIfThere(path string) []byte {
	content, _ := os.ReadFile(path)
	return content
}

func TestDamageAndAFullDiskLoseNothingOlder(t *testing.T) {
	r := newTinyRun(t)
	expect(t, r.resume("--steps", "10", "--checkpoint-every", "2", "--checkpoint-keep", "4"), exitOK)
	r.wantFolder("4", "6", "8", "10")

	// The limit has room for a part, but not for a manifest. Nor has it for machine code, so this run interprets.
	full := withoutLLVM(t, command(t, "train", tinyModel, "--loss", "mse", "--ranks", "2", "--data", tinyData,
		"--steps", "99", "--checkpoint-dir", r.dir, "--resume", "--allow-change", "schedule", "--checkpoint-every", "2", "--checkpoint-keep", "1"))
	full.Path, full.Args = "/bin/sh", words("sh", "-c", `ulimit -f 2 && exec "$@"`, "sh", full.Args)
	expect(t, full, exitFailed, "no checkpoint was saved of step 12", "too large", "stops if the next one fails", "of step 14", "the newest is still")
	r.wantFolder("4", "6", "8", "10")

	part := readFile(t, r.file(10, "part-00001.safetensors"))
	part[len(part)-1] ^= 1
	check(t, os.WriteFile(r.file(10, "part-00001.safetensors"), part, 0o666))
	check(t, os.Truncate(r.file(8, "manifest.json"), 100))
	check(t, os.Remove(r.file(6, "part-00000.safetensors")))
	expect(t, r.resume("--steps", "12", "--checkpoint-every", "5"), exitOK,
		"part-00001.safetensors does not match its checksum", "step-00000008 is damaged", "part-00000.safetensors is missing", "falling back", "after step 4")
	r.wantUnbroken(12)
	r.wantFolder("5", "6.damaged", "8.damaged", "10", "10.damaged", "12")
}

func TestCheckpointRefusals(t *testing.T) {
	r := newTinyRun(t)
	expect(t, r.resume("--steps", "5"), exitOK)
	expect(t, command(t, r.args, "--checkpoint-dir", r.dir), exitBadInput, "step-00000005", "--resume")
	expect(t, command(t, r.args, "--resume"), exitBadInput, "--checkpoint-dir")
	expect(t, r.resume("--checkpoint-dir", r.file(5, "")), exitBadInput, "itself a checkpoint")
	expect(t, r.resume("--checkpoint-dir", r.dir+"resumed.log"), exitBadInput, "not a directory")
	expect(t, command(t, "train", mlp, mlpJob, "--data", digits, "--checkpoint-dir", r.dir, "--resume", r.outputs("resumed")), exitBadInput,
		"another model", `"layers.0.weight" is not in the checkpoint`, `"w" is only in the checkpoint`)
	expect(t, r.resume("--save", r.file(5, "manifest.json")), exitBadInput, "would overwrite the checkpoint's")
	expect(t, r.resume("--log", r.file(5, "part-00001.safetensors")), exitBadInput, "would overwrite the checkpoint's")
	expect(t, r.resume("--checkpoint-dir", r.dir+"new", "--save", r.dir+"new"), exitBadInput, "--save: ", "it is a folder")
	manifest := string(readFile(t, r.file(5, "manifest.json")))
	check(t, os.WriteFile(r.file(5, "manifest.json"), []byte(strings.Replace(manifest, fmt.Sprint(`"version": `, checkpoint.Version), `"version": 99`, 1)), 0o666))
	expect(t, r.resume(), exitBadInput, "version 99", "newer dscc")
	check(t, os.Truncate(r.file(5, "manifest.json"), 0))
	expect(t, r.resume(), exitBadInput, "damaged", "no checkpoint in")
	r.wantFolder("5")
	r.wantUnbroken(5)
}

func TestResumingKeepsALogWithANoteAndNoticesOtherData(t *testing.T) {
	r := newTinyRun(t)
	log := filepath.Join(r.dir, "log") // in a folder that is not there yet
	expect(t, r.resume("--steps", "5", "--log", log), exitOK)
	before := append([]byte("# first try\n"), readFile(t, log)...)
	check(t, os.WriteFile(log, before, 0o666))
	other := readFile(t, tinyData)
	other[len(other)-4] ^= 1
	expect(t, r.resume("--steps", "7", "--log", log, "--data", tempFile(t, "other.safetensors", string(other)), "--allow-change", "data"), exitOK, "the data is not the checkpoint's")
	if after := readFile(t, log); !bytes.HasPrefix(after, before) || bytes.Count(after, []byte("\n")) != 8 {
		t.Errorf("the log is\n%s", after)
	}
}

func TestAnotherBatchSizeKeepsThePlaceInTheData(t *testing.T) {
	r := newTinyRun(t)
	expect(t, r.resume("--steps", "16"), exitOK) // an epoch of 11 steps, and 20 samples
	r.args = words("train", tinyModel, "--loss", "mse", "--set", "train_batch_size=6", "--data", tinyData)
	expect(t, r.resume("--epochs", "2", "--allow-change", "schedule"), exitOK, "stopped at sample 20 of epoch 2", "goes on at sample 18 of epoch 2", "schedule is not the checkpoint's")
	r.wantFolder("16", "20")
}

func TestReproducibleRunsPrintTheHashOfTheirWeights(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	train := words("train", tinyModel, "--loss", "mse", "--data", tinyData, "--set", "train_batch_size=12", "--set", "dscc.reproducible=true", "--steps")
	expect(t, command(t, train, "9", "--save", dir+"/weights"), exitOK)
	expect(t, command(t, train, "3", "--ranks", "3", "--set", "zero_optimization.stage=2", "--checkpoint-dir", dir+"/c"), exitOK)
	out := expect(t, command(t, train, "9", "--checkpoint-dir", dir+"/c", "--resume"), exitOK)
	if want := fmt.Sprintf("SHA-256 is %x", sha256.Sum256(readFile(t, dir+"/weights"))); !strings.Contains(out, want) {
		t.Errorf("%q lacks %q", out, want)
	}
}

func TestResumingFromTheWrongFolderKeepsTheLog(t *testing.T) {
	r := newTinyRun(t)
	expect(t, r.resume("--steps", "7"), exitOK)
	for n, steps := range []int{7, 6} {
		kept := fmt.Sprint(r.dir, "resumed.log.", n+1)
		expect(t, r.resume("--steps", "6", "--checkpoint-dir", fmt.Sprint(r.dir, n)), exitOK, "log is now "+kept)
		if text, err := os.ReadFile(kept); err != nil || strings.Count(string(text), "\n") != steps {
			t.Errorf("%s should have %d steps: %s, %v", kept, steps, text, err)
		}
	}
}

func TestALinkedLogIsKeptUnderANameThatNothingOverwrites(t *testing.T) {
	dir := t.TempDir() + "/"
	check(t, errors.Join(os.WriteFile(dir+"real", []byte("earlier"), 0o666), os.Symlink("real", dir+"link")))
	var outputs overlap.Files
	check(t, outputs.Write("--save", dir+"real.1"))
	if name, err := (&stepLog{path: dir + "link"}).setAside(&outputs); name != dir+"real.2" || err != nil {
		t.Errorf("got %q, %v", name, err)
	}
}
