package train

import (
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/runtime/data"
)

func watchData(source *data.Source) mapfile.Watch { return mapfile.WatchFiles(source.Files()...) }

// bind binds a source to p's inputs by one of its methods, which reads all of it.
func bind(p *driver.Program, source *data.Source, method func([]program.Tensor) (*data.Set, error)) (set *data.Set, err error) {
	err = watchData(source).Read(func() error {
		set, err = method(p.Inputs())
		return err
	})
	return set, err
}

// digestOf is empty if the data has been cut short, which reading the next batch reports.
func digestOf(source *data.Source) (digest string) {
	_ = mapfile.Guard(func() error {
		digest = source.Digest()
		return nil
	})
	return digest
}
