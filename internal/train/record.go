package train

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/runtime/data"
)

// recordKey is the note of a checkpoint that holds a record, as JSON. The first release wrote none.
const recordKey = "dscc.run"

// record is what a checkpoint says of the run that wrote it, beside its position in the data.
type record struct {
	Model   *driver.Fingerprint `json:"model,omitempty"`
	Loss    string              `json:"loss"`
	Output  string              `json:"output,omitempty"`
	Axis    int                 `json:"class_axis,omitempty"`
	Samples string              `json:"samples"` // a checksum of the first few as the model gets them, which data options can change

	// Settings is the config's keys for the optimizer and the schedule, but for the schedule's length.
	Settings   map[string]string `json:"settings"`
	TotalSteps int               `json:"total_steps,omitempty"`
	FollowsRun bool              `json:"follows_run,omitempty"` // the schedule is as long as the run, and may grow with it

	Batch  int     `json:"batch"`
	Health *health `json:"health,omitempty"`
}

func newRecord(p *driver.Program, t *trainer) (r record, err error) {
	total := t.settings.Schedule.TotalSteps
	r = record{
		Loss: cmp.Or(string(p.Job().Loss), "absent"), Output: p.Job().Output, Axis: p.Job().ClassAxis, Batch: t.settings.GlobalBatch(),
		TotalSteps: total, FollowsRun: total > 0 && (total == t.lastStep(0) || total == p.Job().TotalSteps),
		Settings: map[string]string{"scheduler.type": "absent", "dscc.param_groups": "absent"},
	}
	config := p.Config()
	config.Schedule.TotalSteps = 0
	keys, err := driver.ConfigKeys(config)
	if err != nil {
		return r, err
	}
	maps.Copy(r.Settings, keys)
	maps.DeleteFunc(r.Settings, func(key, _ string) bool { return changeOf(key) == "" })
	if model, err := p.Fingerprint(); err != nil {
		return r, err
	} else if model != nil {
		r.Model = new(*model)
		r.Model.Constants = nil
	}
	return r, watchData(t.source).Read(func() error {
		r.Samples, err = firstSamples(t.set, p.Inputs())
		return err
	})
}

func firstSamples(set *data.Set, inputs []program.Tensor) (string, error) {
	const samples = 16
	loader, err := set.Loader(program.Settings{Ranks: 1, MicroBatch: 1, Accumulation: 1}, 0, data.Order{})
	if err != nil {
		return "", err
	}
	rows, sums := make([][]byte, len(inputs)), make([]uint32, len(inputs))
	for i, in := range inputs {
		rows[i] = make([]byte, in.Bytes()/in.Shape[0])
	}
	for range min(samples, set.Len()) {
		if _, err := loader.Fill(inputs, rows); err != nil {
			return "", err
		}
		for i, row := range rows {
			sums[i] = crc32.Update(sums[i], crc32.IEEETable, row)
		}
	}
	slices.Sort(sums) // a pipeline may order the inputs otherwise
	return fmt.Sprintf("%08x", sums), nil
}
