package launched

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

const slurmConf = `ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=DIR/munge.socket,cred_expire=10
StateSaveLocation=DIR/state
SlurmdSpoolDir=DIR/spool
SlurmctldPidFile=DIR/slurmctld.pid
SlurmdPidFile=DIR/slurmd.pid
SlurmctldLogFile=DIR/slurmctld.log
SlurmdLogFile=DIR/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=pmix
SchedulerParameters=sched_interval=1
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=localhost Default=YES
`

// startSlurm runs a cluster of one node in a network namespace, and returns what to put before a command to run it there.
func startSlurm(t *testing.T) (inside string) {
	dir := must(os.MkdirTemp("", "slurm")) // t.TempDir is too long for a socket's path
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(contents(dir, "slurmctld.log"), contents(dir, "slurmd.log"))
		}
		check(os.RemoveAll(dir))
	})
	n := &network{t: t, prefix: fmt.Sprintf("dscc%d-", os.Getpid())}
	n.add("slurm")
	// getaddrinfo gives no IPv4 address on a host that has only the loopback's.
	n.ip("slurm", "link add net type bridge", "addr add 10.77.0.1/24 dev net", "link set net up")
	for name, text := range map[string]string{
		"slurm.conf": strings.ReplaceAll(slurmConf, "DIR", dir), "cgroup.conf": "CgroupPlugin=cgroup/v1\n", "munge.key": rand.Text() + rand.Text(),
	} {
		check(os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	t.Setenv("SLURM_CONF", dir+"/slurm.conf")
	t.Setenv("PATH", filepath.Dir(binary)+":"+os.Getenv("PATH"))
	inside = "ip netns exec " + n.prefix + "slurm"
	munged := "munged --force --key-file DIR/munge.key --socket DIR/munge.socket --pid-file DIR/munge.pid --log-file DIR/munge.log --seed-file DIR/munge.seed"
	for _, daemon := range []string{strings.ReplaceAll(munged, "DIR", dir), "slurmctld", "slurmd -N localhost"} {
		succeed(t, words(inside, daemon)...)
	}
	await(t, "an idle node", func() bool { return run(t, words(inside, "sinfo -h -o %t")...).stdout == "idle\n" })
	return inside
}

func TestSlurm(t *testing.T) {
	needLaunchers(t)
	inside, dir := startSlurm(t), t.TempDir()
	check(os.Symlink(must(filepath.Abs("testdata")), dir+"/testdata"))
	script := regexp.MustCompile("(?s)```bash\n(.*?)```").FindStringSubmatch(contents("docs/hosts.md"))[1]
	check(os.WriteFile(dir+"/train.sbatch", []byte(script), 0o666))
	t.Chdir(dir)

	t.Run("srun", func(t *testing.T) {
		train := "dscc train --steps 3 " + gpt2
		succeed(t, words(train, "--ranks 2 --save local")...)
		for i, flag := range []string{"", "--mpi=pmi2"} {
			succeed(t, words(inside, "srun -n 2", flag, train, fmt.Sprint("--save srun", i))...)
			wantSameFile(t, "local", fmt.Sprint("srun", i))
		}
		if r := run(t, words(inside, "srun -n 2 --mpi=none", train)...); r.status != 2 || !strings.Contains(r.stderr, "give srun --mpi=pmix") {
			t.Errorf("got %+v", r)
		}
	})

	t.Run("the documented script resumes after each requeue", func(t *testing.T) {
		const job = gpt2 + " --steps 600"
		id := strings.TrimSpace(succeed(t, words(inside, "sbatch --parsable --nodes=1 --ntasks-per-node=2 --output=out train.sbatch", job)...).stdout)
		t.Cleanup(func() { t.Log(contents(dir, "out")) }) // shown if it fails
		logged := 0
		for _, stop := range []string{"scancel --batch --signal=USR1", "scontrol requeue"} { // the time limit, and pre-emption
			await(t, "more steps", func() bool { return strings.Count(contents("log.jsonl"), "\n") > logged+3 })
			succeed(t, words(inside, stop, id)...)
			await(t, "the requeue", func() bool { return succeed(t, words(inside, "squeue -h -o %T -j", id)...).stdout == "PENDING\n" })
			logged = strings.Count(contents("log.jsonl"), "\n")
		}
		succeed(t, words("dscc train --ranks 2 --save unbroken", job)...)
		await(t, "the job's end", func() bool {
			return succeed(t, words(inside, "squeue -h -t all -o %T -j", id)...).stdout == "COMPLETED\n"
		})
		wantSameFile(t, "final.safetensors", "unbroken")
		if n := strings.Count(contents("out"), "resuming"); n != 2 {
			t.Errorf("it resumed %d times", n)
		}
	})
}
