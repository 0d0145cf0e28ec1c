package safetensors

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/dscc-dev/dscc/ir"
)

// WriteRows writes the file that [Write] would, for tensors that arrive a few rows at a time: fill
// calls add with the next rows of every tensor. All but the file's first tensor wait in temporary files.
func WriteRows(w io.Writer, types map[string]ir.Type, fill func(add func(rows map[string]*ir.Tensor) error) error) error {
	names, err := writeHeader(w, types, nil)
	if err != nil {
		return err
	}
	writers, written := []io.Writer{w}, make([]int, len(names))
	var waiting []*os.File
	for len(writers) < len(names) {
		file, err := os.CreateTemp("", "dscc-rows-")
		if err != nil {
			return err
		}
		defer file.Close()
		if err := os.Remove(file.Name()); err != nil {
			return err
		}
		writers, waiting = append(writers, file), append(waiting, file)
	}
	err = fill(func(rows map[string]*ir.Tensor) error {
		for i, name := range names {
			if _, err := writers[i].Write(rows[name].Data); err != nil {
				return err
			}
			written[i] += len(rows[name].Data)
		}
		return nil
	})
	if err != nil {
		return err
	}
	for i, name := range names {
		if written[i] != types[name].Bytes() {
			return fmt.Errorf("tensor %q: %d bytes are not a %v", name, written[i], types[name])
		}
	}
	for _, file := range waiting {
		_, seekErr := file.Seek(0, io.SeekStart)
		if _, err := io.Copy(w, file); err != nil || seekErr != nil {
			return errors.Join(seekErr, err)
		}
	}
	return nil
}
