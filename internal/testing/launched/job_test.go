package launched

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

var enabled = flag.Bool("launchers", false, "run the tests, which need MPI, Slurm and root")

// binary is the command under test. Every job runs in the repository's root.
var binary string

func TestMain(m *testing.M) {
	if flag.Parse(); *embedded {
		os.Exit(embeddingProgram())
	} else if !*enabled {
		os.Exit(m.Run()) // each test skips itself
	}
	dir := must(os.MkdirTemp("", "dscc-launched"))
	defer os.RemoveAll(dir)
	check(os.Chdir("../../.."))
	binary = filepath.Join(dir, "dscc")
	if out, err := exec.Command("go", "build", "-o", binary, "./cmd/dscc").CombinedOutput(); err != nil {
		panic(string(out))
	}
	for _, setting := range strings.Fields(`OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
		OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_btl_tcp_if_include=lo HYDRA_IFACE=lo UCX_NET_DEVICES=lo`) {
		name, value, _ := strings.Cut(setting, "=")
		check(os.Setenv(name, value))
	}
	m.Run()
}

func needLaunchers(t testing.TB) {
	t.Helper()
	if !*enabled {
		t.Skip("this needs MPI, Slurm and root; .ci/checks/mpi installs them and runs it")
	}
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// words splits each string at spaces.
func words(texts ...string) []string { return strings.Fields(strings.Join(texts, " ")) }

// gpt2 is the small GPT-2, its data and a config that suits any world size.
const gpt2 = `testdata/models/gpt2.onnx --loss causal_lm --data testdata/data/opticks.safetensors
	--set train_micro_batch_size_per_gpu=2 --set gradient_accumulation_steps=2 --set gradient_clipping=1`

// mlp takes a fifth as long to compile, on each rank. It is for the tests that any model would serve.
const mlp = "testdata/models/mlp.onnx --loss cross_entropy --data testdata/data/digits.safetensors"

var libraries = []string{"openmpi", "mpich"}

func eachLibrary(t *testing.T, test func(t *testing.T, mpirun string)) {
	for _, library := range libraries {
		t.Run(library, func(t *testing.T) { test(t, "mpirun."+library) })
	}
}

// longestWait is for what takes a few seconds on an idle machine.
const longestWait = 3 * time.Minute

func command(t testing.TB, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(context.Background(), longestWait)
	t.Cleanup(cancel)
	if !slices.Contains(args, "--save") { // so that no job leaves its weights in the repository
		args = slices.Clone(args)
		for i, arg := range slices.Backward(args) {
			if arg == "train" {
				args = slices.Insert(args, i+1, "--no-save")
			}
		}
	}
	c := exec.CommandContext(ctx, args[0], args[1:]...)
	c.Cancel, c.WaitDelay = func() error { return c.Process.Signal(syscall.SIGTERM) }, 2*time.Second
	return c
}

type result struct {
	status         int
	stdout, stderr string
}

func run(t testing.TB, args ...string) result {
	t.Helper()
	var stdout, stderr strings.Builder
	c := command(t, args...)
	c.Stdout, c.Stderr = &stdout, &stderr
	if err := c.Run(); err != nil && !errors.As(err, new(*exec.ExitError)) {
		t.Fatal(err)
	}
	return result{c.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

func succeed(t testing.TB, args ...string) result {
	t.Helper()
	r := run(t, args...)
	if r.status != 0 {
		t.Fatalf("%q gave %+v", args, r)
	}
	return r
}

func wantOnce(t *testing.T, text, pattern string) {
	t.Helper()
	if n := len(regexp.MustCompile(pattern).FindAllString(text, -1)); n != 1 {
		t.Errorf("%q is there %d times in:\n%s", pattern, n, text)
	}
}

func wantSameFile(t *testing.T, a, b string) {
	t.Helper()
	if !bytes.Equal(must(os.ReadFile(a)), must(os.ReadFile(b))) {
		t.Errorf("%s and %s differ", a, b)
	}
}

// contents is empty for a file that is not there yet.
func contents(path ...string) string {
	text, _ := os.ReadFile(filepath.Join(path...))
	return string(text)
}

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	for start := time.Now(); !done(); time.Sleep(20 * time.Millisecond) {
		if time.Since(start) > longestWait {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// endless is a job of four ranks that trains until something is done to it.
type endless struct {
	t   *testing.T
	dir string
}

// keeper runs one rank, and outlives it. So the launcher sees no process end, and kills none: whatever ends a rank is dscc's doing.
const keeper = `dir=$1 rank=${OMPI_COMM_WORLD_RANK:-$PMI_RANK}; shift
"$@" 2>"$dir/stderr.$rank" &
echo $! >"$dir/pid.$rank"
wait $!
echo $? >"$dir/status.$rank"
while [ -e "$dir/hold" ]; do sleep 0.1; done`

const timeout = 5 * time.Second

// startEndless returns once the job has taken some steps.
func startEndless(t *testing.T, mpirun []string, flags string) *endless {
	j := &endless{t, t.TempDir()}
	hold, script := filepath.Join(j.dir, "hold"), filepath.Join(j.dir, "keeper")
	check(errors.Join(os.WriteFile(hold, nil, 0o666), os.WriteFile(script, []byte(keeper), 0o666)))
	args := words("train", gpt2, flags, "--steps 1000000 --log", j.dir+"/log", fmt.Sprint("--set dscc.collective_timeout=", timeout.Seconds()))
	succeed(t, slices.Concat([]string{binary}, args, words("--ranks 4 --steps 1 --log /dev/null --set dscc.collective_timeout=0"))...) // compiles
	var said bytes.Buffer
	c := command(t, slices.Concat(mpirun, words("-n 4 sh", script, j.dir, binary), args)...)
	c.Stdout, c.Stderr = &said, &said
	check(c.Start())
	t.Cleanup(func() {
		for rank := range 4 {
			if j.file("pid", rank) != "" && j.file("status", rank) == "" {
				j.signal(rank, syscall.SIGKILL)
			}
		}
		check(os.Remove(hold))
		defer time.AfterFunc(3*time.Second, func() { _ = c.Process.Kill() }).Stop() // it would wait for a host that is cut off
		if _ = c.Wait(); t.Failed() {
			t.Logf("the launcher said:\n%s\nand the ranks:\n%s", &said, j.stderr(0, 1, 2, 3))
		}
	})
	await(t, "three steps", func() bool { return strings.Count(contents(j.dir, "log"), "\n") >= 3 || j.file("status", 0) != "" })
	return j
}

func (j *endless) file(name string, rank int) string {
	return strings.TrimSpace(contents(j.dir, fmt.Sprint(name, ".", rank)))
}

func (j *endless) stderr(ranks ...int) (text string) {
	for _, rank := range ranks {
		text += j.file("stderr", rank) + "\n"
	}
	return text
}

func (j *endless) signal(rank int, s syscall.Signal) {
	_ = syscall.Kill(must(strconv.Atoi(j.file("pid", rank))), s)
}

// wantFailed waits for some ranks to end with status 1.
func (j *endless) wantFailed(ranks ...int) {
	j.t.Helper()
	start := time.Now()
	for _, rank := range ranks {
		await(j.t, fmt.Sprint("the end of rank ", rank), func() bool { return j.file("status", rank) != "" })
		if status := j.file("status", rank); status != "1" {
			j.t.Errorf("rank %d ended with status %s", rank, status)
		}
	}
	j.t.Logf("after %v:\n%s", time.Since(start).Round(100*time.Millisecond), j.stderr(ranks...))
}
