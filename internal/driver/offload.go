package driver

import (
	"fmt"
	"io"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/store/folder"
	"github.com/dscc-dev/dscc/internal/target"
)

// hostCode is the CPU's side of a GPU program that offloads.
type hostCode struct {
	units codegen.Units
	code  []byte // a shared object
}

func hostUnitFile(i int) string { return fmt.Sprintf("host-%d.ll", i) }

func (p *Program) offloads() bool { return p.layout.HostTarget.Arch != "" }

// loadHost loads the built kernels of the host, if there are any. The caller holds mu.
func (p *Program) loadHost() (err error) {
	if !p.offloads() {
		return nil
	}
	if err := p.layout.HostTarget.RunsOn(target.Host()); err != nil {
		return badinput.Errorf("%s offloads to the CPU, and %w; compile the model on this machine", p.source, err)
	}
	p.library, err = cpu.Load(p.host.code)
	return err
}

// addHostFiles adds the host's side to the files of p's folder.
func (p *Program) addHostFiles(files map[string]func(io.Writer) error, text func(string) func(io.Writer) error) {
	if p.offloads() {
		files[codeFile(p.layout.HostTarget)] = text(string(p.host.code))
	}
	for i, unit := range p.host.units.Text() {
		files[hostUnitFile(i)] = text(unit)
	}
}

func (p *Program) readHostFiles(dir string, m *folder.Manifest) (err error) {
	if p.host.units, err = readUnits(dir, m, hostUnitFile); err == nil && p.offloads() {
		p.host.code, err = m.Read(dir, codeFile(p.layout.HostTarget))
	}
	return err
}
