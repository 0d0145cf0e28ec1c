package launched

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
)

// network is four hosts and a switch, each a network namespace. None of it touches the machine's own network.
type network struct {
	t      *testing.T
	prefix string
	agent  string
}

// agent stands in for ssh. It gives the command the host's network, and a name of its own.
const agent = `#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
number=${1##*.}; shift
exec ip netns exec %s"$number" unshare --uts sh -c "hostname host$number; $*"`

func newNetwork(t *testing.T) *network {
	n := &network{t, fmt.Sprintf("dscc%d-", os.Getpid()), filepath.Join(t.TempDir(), "agent")}
	check(os.WriteFile(n.agent, fmt.Appendf(nil, agent, n.prefix), 0o777))
	n.add("switch")
	n.ip("switch", "link add net type bridge", "addr add 10.77.0.254/24 dev net", "link set net up")
	for host := 1; host <= 4; host++ {
		name := strconv.Itoa(host)
		n.add(name)
		n.ip("switch", fmt.Sprintf("link add port%d type veth peer name net netns %s", host, n.prefix+name), "link set port"+name+" master net up")
		n.ip(name, "addr add 10.77.0."+name+"/24 dev net", "link set net up")
	}
	for _, variable := range words("OMPI_MCA_oob_tcp_if_include OMPI_MCA_btl_tcp_if_include HYDRA_IFACE UCX_NET_DEVICES") {
		t.Setenv(variable, "net")
	}
	t.Setenv("UCX_TLS", "tcp,self") // or it would notice that the hosts share their memory
	return n
}

func (n *network) add(name string) {
	succeed(n.t, "ip", "netns", "add", n.prefix+name)
	n.t.Cleanup(func() {
		for _, pid := range words(succeed(n.t, "ip", "netns", "pids", n.prefix+name).stdout) { // a launcher cannot reach a host that is cut off
			_ = syscall.Kill(must(strconv.Atoi(pid)), syscall.SIGKILL)
		}
		succeed(n.t, "ip", "netns", "delete", n.prefix+name)
	})
	n.ip(name, "link set lo up")
}

func (n *network) ip(name string, commands ...string) {
	for _, c := range commands {
		succeed(n.t, words("ip -n", n.prefix+name, c)...)
	}
}

func (n *network) sent(host string) int {
	counter := succeed(n.t, words("ip netns exec", n.prefix+host, "cat /sys/class/net/net/statistics/tx_bytes")...)
	return must(strconv.Atoi(strings.TrimSpace(counter.stdout)))
}

// launcher is an mpirun on the switch, which starts a rank on each host.
func (n *network) launcher(mpirun string) []string {
	const hosts = "10.77.0.1,10.77.0.2,10.77.0.3,10.77.0.4"
	flags := "-launcher ssh -launcher-exec " + n.agent + " -localhost 10.77.0.254 -hosts " + hosts
	if mpirun == "mpirun.openmpi" {
		flags = "--mca plm_rsh_agent " + n.agent + " --mca plm_rsh_no_tree_spawn 1 --mca routed direct --bind-to none --host " + hosts
	}
	return words("ip netns exec", n.prefix+"switch", mpirun, flags)
}

func TestFourHostsAndThenOneIsCutOff(t *testing.T) {
	needLaunchers(t)
	eachLibrary(t, func(t *testing.T, mpirun string) {
		const steps, gradientBytes = 6, 500_000
		n, dir := newNetwork(t), t.TempDir()
		train := fmt.Sprintf("%s train %s --set zero_optimization.stage=2 --steps %d --save %s/", binary, gpt2, steps, dir)
		succeed(t, words(train+"local --ranks 4")...)
		succeed(t, slices.Concat(n.launcher(mpirun), words("-n 4", train+"hosts"))...)
		wantSameFile(t, dir+"/local", dir+"/hosts")
		if sent := n.sent("3"); sent < steps*gradientBytes {
			t.Errorf("a host sent only %d bytes, so the gradients went some other way", sent)
		}

		j := startEndless(t, n.launcher(mpirun), "")
		n.ip("switch", "link set port3 nomaster") // its cable stays live, and its packets vanish
		j.wantFailed(0, 1, 2, 3)
		wantOnce(t, j.stderr(0, 1, 3), timedOut+`.*; ranks \[2\] do not answer`)
		wantOnce(t, j.stderr(2), timedOut+`.*; ranks \[0 1 3\] do not answer`)
	})
}
