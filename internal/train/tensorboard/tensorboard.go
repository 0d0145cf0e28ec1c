// Package tensorboard writes scalars as TensorBoard's event files: Event messages in TFRecord framing.
package tensorboard

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"math"
	"math/bits"
	"os"
	"path/filepath"
	"strings"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
)

// The fields of tensorflow.Event, and of the messages inside it.
const (
	eventTime       = 1
	eventStep       = 2
	eventVersion    = 3
	eventSummary    = 5
	eventSessionLog = 7

	summaryValue  = 1
	valueTag      = 1
	valueScalar   = 2
	sessionStatus = 1
	statusStart   = 1
)

// Scalar is one point of the curve that Tag names.
type Scalar struct {
	Tag   string
	Value float64
}

// Writer appends to one event file. It keeps no buffer, so TensorBoard sees each step at once.
type Writer struct {
	file    *os.File
	started bool
}

// Files lists the event files of the run in a folder.
func Files(dir string) (paths []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if !entry.IsDir() && strings.HasPrefix(entry.Name(), "events.out.tfevents.") {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	return paths
}

// SetAside moves a folder's event files to a new folder inside it, and returns that, or "" if there are none.
// TensorBoard then shows them as a run of their own, where a new start beside them would have erased their curves.
func SetAside(dir string) (aside string, err error) {
	paths := Files(dir)
	if paths == nil {
		return "", nil
	}
	for n := 1; aside == "" || errors.Is(err, fs.ErrExist); n++ {
		aside = filepath.Join(dir, fmt.Sprint("earlier-", n))
		err = os.Mkdir(aside, 0o777)
	}
	for _, path := range paths {
		if err == nil {
			err = os.Rename(path, filepath.Join(aside, filepath.Base(path)))
		}
	}
	if err != nil {
		return "", err
	}
	return aside, nil
}

// Create adds an event file to a run's folder, which it makes if need be.
func Create(dir string) (*Writer, error) {
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return nil, err
	}
	// TensorBoard reads a run's files in the order of their names.
	now := time.Now()
	name := fmt.Sprintf("%s/events.out.tfevents.%010d.%09d.dscc", dir, now.Unix(), now.Nanosecond())
	file, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return nil, err
	}
	w := &Writer{file: file}
	if err := w.event(0, eventVersion, []byte("brain.Event:2")); err != nil {
		_ = file.Close()
		return nil, err
	}
	return w, nil
}

// Write records some scalars. The first call also marks a new start, at which TensorBoard forgets
// what earlier files hold for this step and later ones.
func (w *Writer) Write(step int, scalars ...Scalar) error {
	if !w.started {
		w.started = true
		if err := w.event(step, eventSessionLog, appendInt(nil, sessionStatus, statusStart)); err != nil {
			return err
		}
	}
	var summary []byte
	for _, s := range scalars {
		value := protowire.AppendTag(appendBytes(nil, valueTag, []byte(s.Tag)), valueScalar, protowire.Fixed32Type)
		summary = appendBytes(summary, summaryValue, protowire.AppendFixed32(value, math.Float32bits(float32(s.Value))))
	}
	return w.event(step, eventSummary, summary)
}

// Close closes the file.
func (w *Writer) Close() error { return w.file.Close() }

func (w *Writer) event(step int, field protowire.Number, content []byte) error {
	seconds := float64(time.Now().UnixMicro()) / 1e6
	event := protowire.AppendFixed64(protowire.AppendTag(nil, eventTime, protowire.Fixed64Type), math.Float64bits(seconds))
	event = appendBytes(appendInt(event, eventStep, step), field, content)
	_, err := w.file.Write(append(checked(binary.LittleEndian.AppendUint64(nil, uint64(len(event)))), checked(event)...))
	return err
}

func appendInt(b []byte, field protowire.Number, n int) []byte {
	return protowire.AppendVarint(protowire.AppendTag(b, field, protowire.VarintType), uint64(n))
}

func appendBytes(b []byte, field protowire.Number, content []byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(b, field, protowire.BytesType), content)
}

// checked appends TFRecord's masked CRC-32C.
func checked(b []byte) []byte {
	sum := crc32.Checksum(b, crc32.MakeTable(crc32.Castagnoli))
	return binary.LittleEndian.AppendUint32(b, bits.RotateLeft32(sum, -15)+0xa282ead8)
}
