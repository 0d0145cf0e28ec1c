package mapfile

import (
	"bytes"
	"errors"
	"os"
	"testing"
	"time"
)

func TestARegionThatWasReadLastsAsLongAsItsBytes(t *testing.T) {
	t.Chdir(t.TempDir())
	content := bytes.Repeat([]byte("1234567"), blockSize)
	write := func(second int64) {
		if err := errors.Join(os.WriteFile("input", content, 0o666), os.Chtimes("input", time.Time{}, time.Unix(second, 0))); err != nil {
			t.Fatal(err)
		}
	}
	write(1)
	f, err := Open("input")
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	const start, end = 9, 3*blockSize + 5
	region, unread, got := f.Bytes[start:end], f.Bytes[end:], make([]byte, 2*blockSize)
	if err := Confirm(region); err != nil {
		t.Fatal(err)
	}
	content[start-1], content[end] = 0, 0
	write(2)
	if err := Copy(got, region, 3); err != nil || !bytes.Equal(got, content[start+3:][:len(got)]) || Gone(region) {
		t.Errorf("a change on each side of the region gave other bytes, or %v", err)
	}
	if err := Copy(got, unread, 0); !errors.Is(err, ErrChanged) {
		t.Errorf("a region that was never read gave %v", err)
	}
	content[end-1] = 0
	write(3)
	if err := Confirm(region); !errors.Is(err, ErrChanged) || !Gone(region) {
		t.Errorf("a change to its last byte gave %v", err)
	}
}
