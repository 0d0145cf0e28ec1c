package launched

import (
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"testing"
)

var seconds = regexp.MustCompile(`"seconds":[^,]*`)

func TestSameBitsAsLocalRanks(t *testing.T) {
	needLaunchers(t)
	for name, c := range map[string]struct {
		ranks    int
		settings string
	}{
		"ZeRO-3 in bf16":   {3, "zero_optimization.stage=3 zero_optimization.stage3_param_persistence_threshold=0 bf16.enabled=true"},
		"pipeline in fp16": {4, "pipeline.stages=2 zero_optimization.stage=1 fp16.enabled=true fp16.initial_scale_power=8"},
		"hybrid shards":    {4, "dscc.sharding_strategy=HYBRID_SHARD dscc.nprocs_per_node=2"},
		"gossip":           {4, "dscc.ddp_backend=slow_mo dscc.slowmo_algorithm=SGP dscc.nprocs_per_node=1"},
		"FP8":              {3, "bf16.enabled=true msamp.enabled=true msamp.opt_level=O2"},
		"reproducible":     {3, "dscc.reproducible=true zero_optimization.stage=2"},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			train := func(as string) string {
				return fmt.Sprintf("%s train %s --steps 4 --set %s --save %s/%s --log %[4]s/%[5]s.log",
					binary, gpt2, strings.ReplaceAll(c.settings, " ", " --set "), dir, as)
			}
			succeed(t, words(train("local"), fmt.Sprint("--ranks ", c.ranks))...)
			eachLibrary(t, func(t *testing.T, mpirun string) {
				r := succeed(t, words(mpirun, fmt.Sprint("-n ", c.ranks), train(mpirun))...)
				wantOnce(t, r.stdout, "trained 4 steps")
				wantOnce(t, r.stderr, "step 4/4")
				wantSameFile(t, dir+"/local", dir+"/"+mpirun)
				if got, want := contents(dir, mpirun+".log"), contents(dir, "local.log"); seconds.ReplaceAllString(got, "") != seconds.ReplaceAllString(want, "") {
					t.Errorf("the log is\n%s\nand that of local ranks is\n%s", got, want)
				}
			})
		})
	}
}

func TestEval(t *testing.T) {
	needLaunchers(t)
	want := succeed(t, words(binary, "eval --json --ranks 2", gpt2)...).stdout
	eachLibrary(t, func(t *testing.T, mpirun string) {
		if got := succeed(t, words(mpirun, "-n 2", binary, "eval --json", gpt2)...).stdout; got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	})
}

func TestP11AnotherJobIsRefusedBeforeStep1(t *testing.T) {
	needLaunchers(t)
	eachLibrary(t, func(t *testing.T, mpirun string) {
		for other, message := range map[string]string{
			strings.Replace(gpt2, "gpt2.onnx", "llama.onnx", 1):       `rank 1: this is not rank 0's job: the hash of the compiled model is \w+ there and \w+ here`,
			strings.Replace(gpt2, "clipping=1", "clipping=2", 1):      "rank 1: this is not rank 0's job: gradient_clipping is 1 there and 2 here;",
			strings.Replace(gpt2, "opticks.", "opticks-ragged.", 1):   `rank 1: this is not rank 0's job: the data is \d+ bytes`,
			strings.Replace(gpt2, "opticks.", "not-on-this-host.", 1): "rank 1: .*not-on-this-host",
			gpt2 + " --ranks 3": "rank 1: the world size of .* is 3, and that of .* is 2",
		} {
			r := run(t, words(mpirun, "-n 1", binary, "train --steps 2", gpt2, ": -n 1", binary, "train --steps 2", other)...)
			if wantOnce(t, r.stderr, "dscc: "+message); r.status != 2 || strings.Contains(r.stderr, "step 1/") {
				t.Errorf("got %+v", r)
			}
		}
	})
}

func TestAHostWithoutLLVMIsRefused(t *testing.T) {
	needLaunchers(t)
	const train = "train " + mlp + " --steps 1"
	r := run(t, words("mpirun.mpich -n 1", binary, train, ": -n 1 env PATH=/nowhere", binary, train)...)
	if wantOnce(t, r.stderr, "dscc: rank 1: .*LLVM is present there and missing here"); r.status != 2 || strings.Contains(r.stderr, "step 1/") {
		t.Errorf("got %+v", r)
	}
}

func TestACheckpointFolderThatIsNotSharedIsRefusedBeforeStep1(t *testing.T) {
	needLaunchers(t)
	train := "train " + mlp + " --steps 2 --checkpoint-dir " // each rank has a folder, but not the same one
	r := run(t, words("mpirun.openmpi -n 1", binary, train+t.TempDir(), ": -n 1", binary, train+t.TempDir())...)
	if wantOnce(t, r.stderr, "some ranks cannot see"); r.status != 2 || strings.Contains(r.stderr, "step 1/") {
		t.Errorf("got %+v", r)
	}
}

func TestDivergenceEndsEveryRankOnce(t *testing.T) {
	needLaunchers(t)
	dir := t.TempDir()
	train := words("mpirun.openmpi -n 2", binary, "train", gpt2, "--set optimizer.type=SGD --set zero_optimization.stage=2",
		"--checkpoint-every 1 --resume --checkpoint-dir", dir, "--save", dir+"/weights")
	succeed(t, append(train, words("--steps 2 --set optimizer.params.lr=0.1")...)...)
	good := contents(dir, "weights")
	r := run(t, append(train, words("--steps 9 --set optimizer.params.lr=1e4 --allow-change schedule")...)...)
	if wantOnce(t, r.stderr, "training diverged.*step-00000002"); r.status != 1 || contents(dir, "weights") != good {
		t.Errorf("got %+v", r)
	}
}

func TestP11ARankThatNeverComesEndsTheOthers(t *testing.T) {
	needLaunchers(t)
	eachLibrary(t, func(t *testing.T, mpirun string) {
		r := run(t, words(mpirun, "-n 1", binary, "train", mlp, "--set dscc.collective_timeout=1 : -n 1 sleep 100")...)
		if wantOnce(t, r.stderr, "rank 0 is still in MPI_Init.*collective_timeout"); r.status == 0 {
			t.Errorf("got %+v", r)
		}
	})
}

func TestEveryRanksMistakeIsReportedOnce(t *testing.T) {
	needLaunchers(t)
	eachLibrary(t, func(t *testing.T, mpirun string) {
		for flags, message := range map[string]string{"--stpes 3": "unknown flag", "--backend local": "each would train alone"} {
			r := run(t, words(mpirun, "-n 3", binary, "train", mlp, flags)...)
			if wantOnce(t, r.stderr, message); r.status != 2 {
				t.Errorf("got %+v", r)
			}
		}
	})
}

func TestTheOtherLibraryTrainsNothing(t *testing.T) {
	needLaunchers(t)
	t.Setenv("DSCC_MPI_LIBRARY", "libmpich.so.12")
	if r := run(t, words("mpirun.openmpi -n 2", binary, "train", mlp)...); r.status != 2 || !strings.Contains(r.stderr, "they are not of one MPI") {
		t.Errorf("got %+v", r)
	}
}

func TestASignalToOneRankStopsAllAtOneStep(t *testing.T) {
	needLaunchers(t)
	eachLibrary(t, func(t *testing.T, mpirun string) {
		dir := t.TempDir()
		j := startEndless(t, words(mpirun), "--save "+dir+"/stopped")
		j.signal(2, syscall.SIGTERM)
		j.wantFailed(0, 1, 2, 3)
		steps := strings.Count(contents(j.dir, "log"), "\n")
		wantOnce(t, j.stderr(0, 1, 2, 3), fmt.Sprintf("interrupted: trained %d steps", steps))
		succeed(t, words(binary, "train --ranks 4", gpt2, fmt.Sprint("--steps ", steps), "--save", dir+"/whole")...)
		wantSameFile(t, dir+"/stopped", dir+"/whole")
	})
}

const timedOut = `collective_timeout\): rank \d is in step \d+, .*waiting for all_(reduce|max)`

func TestP11ADeadOrStoppedRankEndsTheOthers(t *testing.T) {
	needLaunchers(t)
	eachLibrary(t, func(t *testing.T, mpirun string) {
		t.Run("rank 2 is stopped", func(t *testing.T) {
			j := startEndless(t, words(mpirun), "")
			j.signal(2, syscall.SIGSTOP)
			j.wantFailed(0, 1, 3)
			wantOnce(t, j.stderr(0, 1, 3), timedOut+`.*; ranks \[2\] do not answer`)
		})
		t.Run("rank 0 is killed", func(t *testing.T) {
			j := startEndless(t, words(mpirun), "")
			j.signal(0, syscall.SIGKILL)
			j.wantFailed(1, 2, 3)
			wantOnce(t, j.stderr(1, 2, 3), timedOut+`.*; ranks \[0\] do not answer`)
		})
	})
}

// Over TCP, MPI may notice before the timeout does.
func TestADeadRankEndsTheOthersOverTCP(t *testing.T) {
	needLaunchers(t)
	t.Setenv("UCX_TLS", "tcp,self")
	t.Setenv("MPIR_CVAR_NOLOCAL", "1")
	j := startEndless(t, words("mpirun.mpich"), "")
	j.signal(0, syscall.SIGKILL)
	j.wantFailed(1, 2, 3)
}

// Without a pause before MPI_Finalize, up to half of these runs hang in it.
func TestMPICHEndsOverTCP(t *testing.T) {
	needLaunchers(t)
	t.Setenv("UCX_TLS", "tcp,self")
	t.Setenv("MPIR_CVAR_NOLOCAL", "1")
	folder := t.TempDir() + "/compiled" // or sixty processes would each compile it
	succeed(t, words(binary, "compile", gpt2, "--ranks 4 --set dscc.collective_timeout=60 -o", folder)...)
	for range 15 {
		succeed(t, words("mpirun.mpich -n 4", binary, "train", folder, "--data testdata/data/opticks.safetensors --steps 1")...)
	}
}

func TestUCXLeavesTheCLibraryAloneAndKeepsItsCache(t *testing.T) {
	needLaunchers(t)
	t.Setenv("UCX_MEM_LOG_LEVEL", "debug")
	t.Setenv("UCX_LOG_LEVEL", "debug")
	for _, mpirun := range []string{"mpirun.mpich", "mpirun.openmpi --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any"} {
		r := succeed(t, words(mpirun, "-n 2", binary, "train", mlp, "--steps 1")...)
		if said := r.stdout + r.stderr; !strings.Contains(said, "created ucp context") {
			t.Errorf("%s did not use UCX:\n%s", mpirun, said)
		} else if line := regexp.MustCompile(`.*(installing \w+ hook|could not create.*registration cache).*`).FindString(said); line != "" {
			t.Errorf("under %s UCX says: %s", mpirun, line)
		}
	}
}

// Such a read fails if the other rank has just died, and UCX then aborts the reader.
func TestNoRankReadsAnothersMemory(t *testing.T) {
	needLaunchers(t)
	eachLibrary(t, func(t *testing.T, mpirun string) {
		trace := t.TempDir() + "/trace"
		succeed(t, words("strace -f -e trace=execve,process_vm_readv -o", trace, mpirun, "-n 2", binary, "train", gpt2, "--steps 2")...)
		if calls := contents(trace); !strings.Contains(calls, `execve("`+binary) || strings.Contains(calls, "process_vm_readv(") {
			t.Errorf("the job made these calls:\n%s", calls)
		}
	})
}

func TestEachProcessWritesItsOwnTrace(t *testing.T) {
	needLaunchers(t)
	trace := t.TempDir() + "/trace"
	r := succeed(t, words("mpirun.openmpi -n 2", binary, "train", gpt2, "--steps 1 --set pipeline.stages=2 --profile", trace)...)
	wantOnce(t, r.stderr, "Peaks of one thread")
	for rank, suffix := range []string{"", ".rank1"} {
		if text := contents(trace + suffix); !strings.Contains(text, "matmul") || !strings.Contains(text, fmt.Sprint("rank ", rank)) {
			t.Errorf("rank %d's trace is %.300s", rank, text)
		}
	}
}
