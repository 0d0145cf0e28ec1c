package driver

import (
	"errors"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/runtime"
)

// watch puts a rank's device and group under o.Profile. If it fails, it closes the device.
func (p *Program) watch(o RunOptions, device runtime.Device, group collective.Group) (runtime.Device, collective.Group, error) {
	threads, _ := p.threads(o) // the device was opened with as many
	if p.library == nil || p.Target().IsGPU() {
		return nil, nil, errors.Join(badinput.Errorf("%v times generated code on a CPU; for a GPU, use Nsight Systems", option.Profile), device.Close())
	}
	watched, group, err := o.Profile.Watch(p.final, p.library, threads, device.(runtime.HostDevice), group)
	if err != nil {
		return nil, nil, errors.Join(err, device.Close())
	}
	return watched, group, nil
}
